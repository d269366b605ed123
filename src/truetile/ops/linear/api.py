"""`linear` and `gate_up`: their checks, and the choice between the kernel and the reference."""

import math

import torch

from truetile.arch import Arch
from truetile.errors import InputError, UnsupportedError
from truetile.formats.dense import as_weight
from truetile.formats.labels import likeness
from truetile.formats.weight import Weight
from truetile.ops.linear import reference
from truetile.ops.linear.segments import by_launch, side_by_side
from truetile.runtime.checks import FLOATS, dtype_name, expect, expect_apart, expect_writable, is_same_view
from truetile.runtime.device import arch_of
from truetile.runtime.memory import unwritten
from truetile.runtime.repeats import repeated
from truetile.runtime.tracing import delivered, is_tracing

__all__ = ["gate_up", "linear", "side_by_side"]

_LONGEST_SIDE = 2**31 - 2**16  # a row, column or depth index is 32-bit, and a last tile reaches past the end


def linear(
    x: torch.Tensor,
    weight: torch.Tensor | Weight | tuple[torch.Tensor | Weight, ...],
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x[..., K] times the transpose of weight[N, K], plus bias[N], plus residual[..., N].

    The product and the bias are summed in float32 and rounded once to `out_dtype`, which is the type of x or float32,
    and defaults to that of `out` or else of x. The residual is added after that rounding, so the result has the bytes
    of `linear(x, weight, bias) + residual`. `out` may be the residual itself.

    An activation, which is one of `gate_up`'s, is applied to the rounded sum and rounded again before the residual.
    A tuple of weights, in any formats, stands for their rows one after another. Each keeps the bits that it has alone.
    """
    arguments = x, weight, bias, activation, residual, out, out_dtype
    if out is not None:  # whether it overlaps an input depends on more than its alignment
        return _linear(*arguments)
    stored, kind = likeness(weight)
    return repeated(_linear, arguments, (x, stored, bias, residual), (kind, activation, out_dtype))


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor | Weight | tuple[torch.Tensor | Weight, ...],
    bias: torch.Tensor | None,
    activation: str | None,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    parts = [_check_product(x, "weight", part) for part in (weight if isinstance(weight, tuple) else (weight,))]
    if not parts:
        raise InputError("weight is an empty tuple: pass at least one matrix")
    if activation is not None:
        _check_activation(activation)
    shape, out_dtypes = (*x.shape[:-1], sum(part.shape[0] for part in parts)), dict.fromkeys((x.dtype, torch.float32))
    if out_dtype is not None and out_dtype not in (x.dtype, torch.float32):
        raise InputError(f"out_dtype must be {' or '.join(map(dtype_name, out_dtypes))}, and is {out_dtype}")
    if bias is not None:
        expect("bias", bias, shape[-1:], x.dtype, x.device)
    if out is not None:
        expect("out", out, shape, out_dtype or out_dtypes, x.device)
        out_dtype = out.dtype
    out_dtype = out_dtype or x.dtype
    if residual is not None:
        expect("residual", residual, shape, dict.fromkeys((x.dtype, out_dtype)), x.device)
    if out is not None:
        in_place = residual is not None and is_same_view(out, residual)
        expect_writable("out", out)
        expect_apart("out", out, x=x, bias=bias, residual=None if in_place else residual)
        for part in parts:
            expect_apart("out", out, weight=part.plain)
    if len(parts) == 1:
        return _project(x, parts[0], out, out_dtype, bias, residual, activation)
    if is_tracing() and out is not None:  # an overlap with x cannot be seen, so every part reads before any writes
        return out.copy_(_linear(x, weight, bias, activation, residual, None, out_dtype))
    if out is None:
        out = torch.empty(shape, dtype=out_dtype, device=x.device)
    arch, end = None if is_tracing() else arch_of(x.device), 0
    for run in by_launch(parts, math.prod(x.shape[:-1]), arch):
        start, end = end, end + sum(part.shape[0] for part in run)
        own_out, own_bias, own_residual = (None if t is None else t[..., start:end] for t in (out, bias, residual))
        if arch is None:
            _project(x, run[0], own_out, out_dtype, own_bias, own_residual, activation)
        else:
            _launch(arch, x, run, own_out, out_dtype, own_bias, own_residual, activation, abreast=len(run) == 2)
    return out


def gate_up(
    x: torch.Tensor,
    gate_weight: torch.Tensor | Weight,
    up_weight: torch.Tensor | Weight,
    *,
    activation: str = "silu",
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`activation(linear(x, gate_weight)) * linear(x, up_weight)` in one launch, with the same roundings.

    The activation is "silu", "gelu", "gelu_tanh" or "relu2", which is the square of ReLU. The two weights have one
    shape, and may differ in format.
    """
    gate, up = _check_product(x, "gate_weight", gate_weight), _check_product(x, "up_weight", up_weight)
    if gate.shape != up.shape:
        raise InputError(f"up_weight must have the shape of gate_weight, {gate.shape}, and has {up.shape}")
    _check_activation(activation)
    if out is not None:
        expect("out", out, (*x.shape[:-1], gate.shape[0]), x.dtype, x.device)
        expect_writable("out", out)
        expect_apart("out", out, x=x, gate_weight=gate.plain, up_weight=up.plain)
    if is_tracing():
        from truetile.ops.linear import custom

        return delivered(custom.gate_up(x, gate, up, activation), out)
    if (arch := arch_of(x.device)) is None:
        return delivered(reference.gate_up(x, gate.decode(), up.decode(), activation), out)
    return _launch(arch, x, (gate, up), out, x.dtype, activation=activation)


def _check_product(x: torch.Tensor, name: str, weight: torch.Tensor | Weight) -> Weight:
    expect("x", x, None, FLOATS)
    weight = as_weight(name, weight, x.dtype, x.device)
    if x.shape[-1:] != weight.shape[1:]:
        raise InputError(
            f"x must have shape (..., {weight.shape[1]}) to match {name} of shape {weight.shape}, "
            f"and has {tuple(x.shape)}: a weight is (outputs, inputs)"
        )
    return weight


def _check_activation(activation: str) -> None:
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        raise UnsupportedError(f"activation {activation!r} is not supported: use {', '.join(reference.ACTIVATIONS)}")


def _project(
    x: torch.Tensor,
    weight: Weight,
    out: torch.Tensor | None,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    activation: str | None,
) -> torch.Tensor:
    if is_tracing():
        from truetile.ops.linear import custom

        return delivered(custom.linear(x, weight, out_dtype, bias, residual, activation), out)
    if (arch := arch_of(x.device)) is None:
        return delivered(reference.linear(x, weight.decode(), bias, residual, out_dtype, activation), out)
    return _launch(arch, x, (weight,), out, out_dtype, bias, residual, activation)


def _launch(
    arch: Arch,
    x: torch.Tensor,
    weights: tuple[Weight, ...],
    out: torch.Tensor | None,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
    abreast: bool = False,
) -> torch.Tensor:
    """Fold the leading axes into rows, and run the kernel."""
    from truetile.ops.linear.launcher import multiply

    rows, (columns, depth) = math.prod(x.shape[:-1]), weights[0].shape
    if abreast:
        columns += weights[1].shape[0]
    if max(rows, columns, depth) > _LONGEST_SIDE:
        raise UnsupportedError(f"a product of {rows} x {depth} by {columns} is too long: keep each side under 2^31")
    if out is None:
        out = unwritten((*x.shape[:-1], columns), out_dtype, x.device)
    matrix = out.reshape(rows, columns)
    if residual is not None:
        residual = residual.reshape(rows, columns)
    x = x.reshape(rows, depth)
    multiply(arch, x, weights, matrix, bias=bias, residual=residual, activation=activation, abreast=abreast)
    if matrix.data_ptr() != out.data_ptr():  # its leading axes do not fold into one stride
        out.copy_(matrix.view(out.shape))
    return out
