"""RMSNorm over the last axis."""

import math
from numbers import Real

import torch

from truetile.errors import InputError
from truetile.ops.norm import reference
from truetile.runtime.checks import FLOATS, expect, expect_apart, expect_writable, is_same_view
from truetile.runtime.device import arch_of
from truetile.runtime.tracing import delivered, is_tracing


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last axis, in float32 and rounded once. `out` may be `x`."""
    _check(x, weight, eps)
    if out is not None:
        expect("out", out, x.shape, x.dtype, x.device)
        expect_writable("out", out)
        expect_apart("out", out, x=None if is_same_view(out, x) else x, weight=weight)
    if is_tracing():
        from truetile.ops.norm import custom

        return delivered(custom.rms_norm(x, weight, eps), out)
    arch = arch_of(x.device)
    if arch is None:
        normed = reference.rms_norm(x, weight, eps)
    else:
        from truetile.ops.norm import kernels

        # The kernel writes a matrix of rows, which not every view with more axes is.
        normed = out if out is not None and (out.ndim <= 2 or out.is_contiguous()) else x.new_empty(x.shape)
        kernels.run(arch, x, None, weight, eps, normed, None)
    return normed if out is None or out is normed else out.copy_(normed)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """`(rms_norm(x + residual), x + residual)` in one launch. The sum is rounded to the type of `x` first."""
    _check(x, weight, eps)
    expect("residual", residual, x.shape, x.dtype, x.device)
    if is_tracing():
        from truetile.ops.norm import custom

        return custom.add_rms_norm(x, residual, weight, eps)
    arch = arch_of(x.device)
    if arch is None:
        return reference.add_rms_norm(x, residual, weight, eps)
    from truetile.ops.norm import kernels

    normed, total = x.new_empty(x.shape), x.new_empty(x.shape)
    kernels.run(arch, x, residual, weight, eps, normed, total)
    return normed, total


def check_eps(eps: float) -> None:
    if not isinstance(eps, Real) or not 0 <= eps < math.inf:
        raise InputError(f"eps must be a finite number of at least 0, and is {eps!r}")


def _check(x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    expect("x", x, None, FLOATS)
    if x.ndim == 0:
        raise InputError("x must have an axis to normalise, and is a scalar")
    expect("weight", weight, x.shape[-1:], FLOATS, x.device)
    check_eps(eps)
