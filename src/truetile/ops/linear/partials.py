"""How the segments of a depth become one total: folded by one program, or left in memory by several."""

from typing import NamedTuple

import triton
import triton.language as tl


class Partials(NamedTuple):
    """A relay has an entry for each warpgroup of each program, in place of each tile's."""

    sums: tl.tensor  # float32 [tiles, segments, weights, row tile, column tile]
    arrivals: tl.tensor  # int32 [tiles], found at zero and left at zero


@triton.jit
def fold(earlier: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Add the next segment. Triton would turn a plain sum into the start of the dot's chain.

    The total starts at +0 and so is never -0, which makes an empty segment an exact no-op.
    """
    return tl.fma(part, 1.0, earlier)


@triton.jit
def leave_partials(
    partials: Partials,
    tile: tl.tensor,
    segment: tl.tensor,
    total: tl.tensor,
    up_total: tl.tensor,
    live: tl.tensor,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Store one segment's totals, and say whether all the tile's other segments are there already."""
    tl.store(_places(partials, tile, segment, 0, FORM, PLAN), total, live)
    if FORM.paired:
        tl.store(_places(partials, tile, segment, 1, FORM, PLAN), up_total, live)
    tl.debug_barrier()  # one thread arrives for all
    return tl.atomic_add(partials.arrivals + tile, 1, sem="acq_rel", scope="gpu") == FORM.segments - 1


@triton.jit
def add_partials(
    partials: Partials, tile: tl.tensor, live: tl.tensor, FORM: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Fold a tile's segments in order, whichever order they ended in."""
    total = tl.full((PLAN.column_tile, PLAN.row_tile), 0.0, tl.float32)
    up_total = total
    # Unrolled loads wait together, but their registers count against the main loop's occupancy.
    TOGETHER: tl.constexpr = min(FORM.segments, max(128 // PLAN.row_tile // (2 if FORM.paired else 1), 1))
    for segment in tl.range(FORM.segments, loop_unroll_factor=TOGETHER):
        total = fold(total, tl.load(_places(partials, tile, segment, 0, FORM, PLAN), live, 0.0, cache_modifier=".cg"))
        if FORM.paired:
            part = tl.load(_places(partials, tile, segment, 1, FORM, PLAN), live, 0.0, cache_modifier=".cg")
            up_total = fold(up_total, part)
    tl.store(partials.arrivals + tile, 0)
    return total, up_total


@triton.jit
def _places(
    partials: Partials,
    tile: tl.tensor,
    segment: tl.tensor,
    WEIGHT: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """A row's columns are adjacent, so that the rows which are only padding cost no traffic."""
    block = (tile.to(tl.int64) * FORM.segments + segment) * (2 if FORM.paired else 1) + WEIGHT
    within = tl.arange(0, PLAN.column_tile)[:, None] + tl.arange(0, PLAN.row_tile)[None, :] * PLAN.column_tile
    return partials.sums + block * (PLAN.column_tile * PLAN.row_tile) + within
