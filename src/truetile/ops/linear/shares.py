"""Which tiles, and how much of their depth, each of a launch's resident programs takes.

Whole tiles leave the chip partly idle in the last round. A plan that relays cuts the last two rounds into one equal
stretch for each program. A tile that two stretches share is begun by one program, as the first thing in its stretch,
and ended by the next, as the last thing in its own. The float32 total passes between them, so no sum changes its order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.linear.kernels import Sizes, corner
from truetile.ops.linear.tiles import PACKED_STEP

SLAB = tl.constexpr(PACKED_STEP)


class Share(NamedTuple):
    """What a program does in one go: the tile from a row and a column, over a range of slabs."""

    row: Any
    column: Any
    begin: Any
    end: Any


@triton.jit
def share_count(sizes: Sizes, grain: tl.tensor, FORM: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    """This program's shares. A relay cuts a tile only at a multiple of `grain` slabs, and with 0 cuts none."""
    count = tl.cdiv(tile_count(sizes, PLAN) * FORM.segments - tl.program_id(0), tl.num_programs(0))
    if PLAN.relays and grain > 0:
        rounds, grains, low, high = _stretch(sizes, grain, PLAN)
        count = rounds + tl.cdiv(high, grains) - low // grains
    return count


@triton.jit
def share_of(nth: tl.tensor, sizes: Sizes, grain: tl.tensor, FORM: tl.constexpr, PLAN: tl.constexpr) -> Share:
    tile, begin, end = tl.program_id(0) + nth * tl.num_programs(0), tl.cast(0, tl.int32), sizes.depth // SLAB
    if PLAN.split:
        SLABS: tl.constexpr = FORM.segment_depth // SLAB
        tile, begin = tile // FORM.segments, tile % FORM.segments * SLABS
        end = tl.minimum(begin + SLABS, end)
    elif PLAN.relays and grain > 0:
        rounds, grains, low, high = _stretch(sizes, grain, PLAN)
        if nth >= rounds:
            within = (high - 1) // grains - (nth - rounds)
            tile = rounds * tl.num_programs(0) + within
            begin, end = tl.maximum(low - within * grains, 0) * grain, tl.minimum((high - within * grains) * grain, end)
    row, column = corner(tile, sizes, PLAN)
    return Share(row, column, begin, end)


@triton.jit
def _stretch(sizes: Sizes, grain: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The rounds of whole tiles, the grains in a tile, and this program's range among the other tiles' grains.

    There are at least as many tiles as programs, so a stretch is at least one tile long.
    """
    tiles, own, programs = tile_count(sizes, PLAN), tl.program_id(0), tl.num_programs(0)
    rounds, grains = tiles // programs - 1, tl.cdiv(sizes.depth // SLAB, grain)
    rest = (tiles - rounds * programs) * grains
    return rounds, grains, own * rest // programs, (own + 1) * rest // programs


@triton.jit
def tile_count(sizes: Sizes, PLAN: tl.constexpr) -> tl.tensor:
    return tl.cdiv(sizes.rows, PLAN.row_tile) * tl.cdiv(sizes.columns, PLAN.column_tile)
