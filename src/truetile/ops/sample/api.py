"""Seeded sampling."""

from numbers import Integral, Real

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.ops.sample import reference
from truetile.ops.sample.plan import LARGEST_VOCABULARY
from truetile.runtime.checks import FLOATS, INDICES, expect, expect_apart, expect_writable
from truetile.runtime.device import arch_of
from truetile.runtime.tracing import delivered, is_tracing

# For each setting: the dtypes of a tensor, and the range of a number.
_SETTINGS = {
    "temperature": ((torch.float32,), 0, torch.finfo(torch.float32).max, "a finite number, 0 or more"),
    "top_k": (INDICES, 0, 2**31 - 1, "a whole number from 0 to 2**31 - 1"),
    "top_p": ((torch.float32,), 0, 1, "a number from 0 to 1"),
    "seeds": ((torch.int64,), -(2**63), 2**63 - 1, "a whole number that fits in int64"),
    "positions": (INDICES, 0, 2**31 - 1, "a whole number from 0 to 2**31 - 1"),
}


def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor | float = 0.0,
    top_k: torch.Tensor | int = 0,
    top_p: torch.Tensor | float = 1.0,
    seeds: torch.Tensor | int = 0,
    positions: torch.Tensor | int = 0,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Draw one token from each row of `logits` [rows, vocabulary], and return the ids as int32.

    Each setting is a number, or a tensor with one value a row. A row's token depends on its own logits and settings
    alone: it is the argmax of `logit + temperature * noise`, where the Gumbel noise is a function of (seed, position,
    token). So give each step of a sequence its own position. Temperature 0 is greedy, and ties go to the lowest id.

    `top_k` (0 is off) keeps a token if fewer than k logits are greater. Of those, `top_p` (1 is off) keeps a token if
    the greater ones hold less than that share of the probability. So logits that tie at a cut are all kept, and the
    greatest always is. NaN counts as -inf, and a row with nothing above -inf gives token 0.

    A number out of range is refused. Tensors are not read on the host, so in one a negative or NaN temperature is
    greedy, a negative `top_k` is off, and a `top_p` that is NaN or above 1 is off.
    """
    expect("logits", logits, ("rows", "vocabulary"), FLOATS)
    rows, vocabulary = logits.shape
    if rows and not vocabulary:
        raise InputError("logits has no columns, so there is no token to draw: pass at least one")
    if vocabulary > LARGEST_VOCABULARY:
        raise UnsupportedError(f"logits has {vocabulary} columns: sample takes at most {LARGEST_VOCABULARY}")
    given = (temperature, top_k, top_p, seeds, positions)
    settings = [_per_row(name, value, logits) for name, value in zip(_SETTINGS, given, strict=True)]
    if out is not None:
        expect("out", out, (rows,), INDICES, logits.device)
        expect_writable("out", out)
        expect_apart("out", out, logits=logits, **dict(zip(_SETTINGS, settings, strict=True)))
    never_cut = isinstance(top_k, Real) and isinstance(top_p, Real) and (top_k, top_p) == (0, 1)
    if is_tracing():
        from truetile.ops.sample import custom

        return delivered(custom.sample(logits, *settings, not never_cut), out)
    arch = arch_of(logits.device)
    if arch is None and rows:
        return delivered(reference.sample(logits, *settings), out)
    if out is None:
        out = torch.empty(rows, dtype=torch.int32, device=logits.device)
    if arch is not None and rows:
        from truetile.ops.sample import kernels

        kernels.sample(logits, settings, out, arch, cuts=not never_cut)
    return out


def _per_row(name: str, value: torch.Tensor | float, logits: torch.Tensor) -> torch.Tensor:
    dtypes, least, most, wanted = _SETTINGS[name]
    if isinstance(value, torch.Tensor):
        expect(name, value, logits.shape[:1], dtypes, logits.device)
        return value.contiguous()
    if not isinstance(value, Real if dtypes[0].is_floating_point else Integral) or not least <= value <= most:
        raise InputError(f"{name} must be {wanted}, or a tensor with one a row, and is {value!r:.40}")
    return torch.full(logits.shape[:1], value, dtype=dtypes[0], device=logits.device)
