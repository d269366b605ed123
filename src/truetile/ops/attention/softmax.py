"""Attention's arithmetic. Every kernel, in Triton or Gluon, gets its bits from `step`, `merge` and `finish`.

A row's state is its top score, its sum of weights and its weighted values. An empty row has a top of -inf, and a hidden
key a score of -inf. Stepping over hidden keys, or merging an empty row, changes no bit.

Gluon's tensors have explicit layouts, so each function takes ALIGN, which brings one tensor to another's layout.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.attention.arguments import Scale
from truetile.runtime.primitives import halve_to

HIDDEN = tl.constexpr(float("-inf"))
LN2 = tl.constexpr(0.6931471805599453)


class Row(NamedTuple):
    """The state of each row of a tile, after one or more whole segments."""

    top: Any
    weight: Any
    weighted: Any  # the values, summed by weight


@triton.jit
def as_is(value: tl.tensor, like: tl.tensor) -> tl.tensor:
    """ALIGN for Triton, whose compiler picks the layouts."""
    return value


@triton.jit
def frame(top: tl.tensor, scale: Scale) -> tuple[tl.tensor, tl.tensor]:
    """(slope, offset) such that a score's weight is exp2(score * slope - offset), and the top score's is about 1.

    One FMA gives that exponent, but it leaves the offset's rounding error in every weight. The error cancels in the
    end, unless it is large enough to overflow. So from 2^28 on, where scores one bit apart already differ by more than
    16 and only the top ones count, the slope becomes a power of two, whose product is exact.
    """
    top = tl.where(top == HIDDEN, 0.0, top)
    slope = tl.where(tl.abs(top * scale.exact) < 268435456.0, scale.exact, scale.coarse)
    return slope, top * slope


@triton.jit
def step(
    scores: tl.tensor, top: tl.tensor, lanes: tl.tensor, scale: Scale, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in one key tile. Returns its weights, the factor by which earlier values decay, and the new top and lanes.

    The caller finishes the step with values = dot(weights in V's type, V, values * decay).
    """
    higher = tl.maximum(top, tl.max(scores, 1))
    slope, offset = frame(higher, scale)
    decay = tl.exp2(top * slope - offset)[:, None]
    weights = tl.exp2(tl.fma(scores, slope[:, None], (offset * -1.0)[:, None]))
    return weights, decay, higher, tl.fma(lanes, decay, ALIGN(halve_to(weights, lanes.shape[1]), lanes))


@triton.jit
def close(top: tl.tensor, lanes: tl.tensor, values: tl.tensor, ALIGN: tl.constexpr) -> Row:
    """End a segment by adding up its lanes."""
    return Row(top, ALIGN(tl.sum(halve_to(lanes, 2), 1), top), values)


@triton.jit
def merge(total: Row, part: Row, scale: Scale, ALIGN: tl.constexpr) -> Row:
    """Add the next segment to the total of those before it."""
    top = tl.maximum(total.top, part.top)
    slope, offset = frame(top, scale)
    keep, take = tl.exp2(total.top * slope - offset), tl.exp2(part.top * slope - offset)
    values = tl.fma(
        total.weighted, ALIGN(keep[:, None], part.weighted), part.weighted * ALIGN(take[:, None], part.weighted)
    )
    return Row(top, tl.fma(total.weight, keep, part.weight * take), values)


@triton.jit
def finish(total: Row, scale: Scale, ALIGN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The output and the natural log-sum-exp. A row that saw no key gives zeros and -inf."""
    top, weight, values = total
    slope, offset = frame(top, scale)
    empty = weight == 0.0
    out = values * ALIGN(tl.where(empty, 0.0, 1.0 / weight)[:, None], values)
    beyond_top = tl.log2(weight) - tl.fma(top, slope, offset * -1.0)
    return out, tl.where(empty, HIDDEN, tl.fma(top, scale.exact * LN2, beyond_top * LN2))
