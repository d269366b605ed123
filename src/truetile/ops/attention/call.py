"""The one form that every attention call is brought to, and the checks of its options."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.runtime.checks import FLOATS, expect, expect_apart, is_same_view

LARGEST_HEAD = 512
WORKSPACE_BYTES = 256 * 2**20
UNBOUNDED = 2**28  # a window this wide hides nothing, and positions plus windows still fit 32 bits

Causal = bool | str
Window = int | tuple[int | None, int | None] | None


class WorkLists:
    """Lets the layers of one step share their work list, so that it is built once.

    Make a new one for each step, and in a graph make it inside the capture. A list is rebuilt after torch changes its
    lengths in place, but a change to an inference tensor, or by a custom kernel or a graph's replay, cannot be seen.
    """

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}


@dataclass(frozen=True)
class Mask:
    """A query at position p sees the keys from p - left to p + right. None is no limit.

    The last query's position is the last key's, unless `top_left` puts the first query at the first key.
    """

    left: int | None = None
    right: int | None = None
    top_left: bool = False


@dataclass(slots=True, kw_only=True)
class Call:
    """Tensors are views of (batch, tokens, heads, size). A ragged batch is 1, and a cache's is its pages."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None = None  # (batch, tokens, heads)
    query_starts: torch.Tensor | None = None
    query_lengths: torch.Tensor | None = None
    key_starts: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    page_table: torch.Tensor | None = None
    max_queries: int | None = None
    mask: Mask = Mask()
    scale: float
    soft_cap: float | None = None
    bias: torch.Tensor | None = None  # (batch, heads, queries, keys)
    alibi_slopes: torch.Tensor | None = None  # (sequences, heads)
    sinks: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    work: WorkLists | None = None
    workspace_bytes: int = WORKSPACE_BYTES

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.query_starts is None else self.query_starts.shape[0] - 1

    @property
    def most_keys(self) -> int:
        """How many keys the tensors can hold for one sequence."""
        return self.k.shape[1] * (1 if self.page_table is None else math.prod(self.page_table.shape[1:]))


def mask_of(causal: Causal, window: Window) -> Mask:
    if not isinstance(causal, Integral | str) or causal not in (False, True, "bottom_right", "top_left"):
        raise InputError(f"causal must be False, True, 'bottom_right' or 'top_left', and is {causal!r}")
    left: int | None = None
    right: int | None = None
    if isinstance(window, Integral) and int(window) >= 1:
        left = right = int(window) - 1
    elif isinstance(window, tuple | list) and len(window) == 2 and all(map(_is_reach, window)):
        left, right = window
    elif window is not None:
        raise InputError(
            f"window must be a positive int, or (left, right) with each None or at least 0, not {window!r}"
        )
    left, right = (None if side is None or side >= UNBOUNDED else int(side) for side in (left, 0 if causal else right))
    return Mask(left, right, causal == "top_left")


def _is_reach(side: object) -> bool:
    return side is None or (isinstance(side, Integral) and int(side) >= 0)


def is_float32(value: object) -> bool:
    """Whether it is a number that stays finite as a kernel's argument."""
    return isinstance(value, Real) and abs(float(value)) <= torch.finfo(torch.float32).max


def check_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, key_name: str = "k") -> None:
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if kv_heads == 0 or heads % kv_heads:
        raise InputError(f"q has {heads} heads, which must be a multiple of the {kv_heads} heads of {key_name}")
    for name, size in (("q", q.shape[-1]), ("v", v.shape[-1])):
        if not 1 <= size <= LARGEST_HEAD:
            raise UnsupportedError(f"{name} has a head size of {size}: use 1 to {LARGEST_HEAD}")


def expect_own_memory(out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """`out` may be `q` itself."""
    expect_apart("out", out, k=k, v=v, q=None if is_same_view(out, q) else q)


def scoring(
    q: torch.Tensor,
    sequences: int,
    scale: float | None,
    soft_cap: float | None,
    alibi_slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> dict[str, Any]:
    """Check the options that turn products into logits, and give them as `Call` holds them."""
    heads = q.shape[-2]
    if scale is None:
        scale = q.shape[-1] ** -0.5
    elif not is_float32(scale):
        raise InputError(f"scale must be a finite number, and is {scale!r}")
    if soft_cap is not None and not (is_float32(soft_cap) and soft_cap > 1e-30):
        raise InputError(f"soft_cap must be a finite positive number or None, and is {soft_cap!r}")
    if alibi_slopes is not None:
        shape = (sequences, heads) if getattr(alibi_slopes, "ndim", 1) == 2 else (heads,)
        expect("alibi_slopes", alibi_slopes, shape, FLOATS, q.device)
        alibi_slopes = alibi_slopes.contiguous().expand(sequences, heads)
    if sinks is not None:
        expect("sinks", sinks, (heads,), FLOATS, q.device)
        sinks = sinks.contiguous()
    return {
        "scale": float(scale),
        "soft_cap": soft_cap and float(soft_cap),
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
    }
