"""Which tiles, and how much of their depth, each of a launch's resident programs takes.

Whole tiles leave the chip partly idle in the last round. A plan that relays cuts the last two rounds into one equal
stretch for each program. A tile that two stretches share is begun by one program, as the first thing in its stretch,
and ended by the next, as the last thing in its own. The float32 total passes between them, so no sum changes its order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.linear.kernels import Sizes, corner, tile_count
from truetile.ops.linear.tiles import PACKED_STEP

SLAB = tl.constexpr(PACKED_STEP)


class Share(NamedTuple):
    """What a program does in one go: the tile from a row and a column, over a range of slabs."""

    row: Any
    column: Any
    begin: Any
    end: Any


class Course(NamedTuple):
    """A program's shares. After some rounds of whole tiles comes its stretch, from the last tile to the first."""

    shares: Any
    rounds: Any
    last_tile: Any
    hands_over: Any  # the slab at which it stops in the stretch's last tile
    takes_over: Any  # the slab at which it starts in the first


@triton.jit
def course_of(sizes: Sizes, grain: tl.tensor, FORM: tl.constexpr, PLAN: tl.constexpr) -> Course:
    """A relay cuts a tile only at a multiple of `grain` slabs, and with 0 cuts none."""
    tiles, own, programs, slabs = tile_count(sizes, PLAN), tl.program_id(0), tl.num_programs(0), sizes.depth // SLAB
    shares = tl.cdiv(tiles * FORM.segments - own, programs)
    rounds, last, end, begin = shares, own, slabs, own * 0
    if PLAN.relays and grain > 0:  # there are more tiles than programs, so a stretch is at least one tile long
        rounds, grains = tiles // programs - 1, tl.cdiv(slabs, grain)
        rest = (tiles - rounds * programs) * grains
        low, high = own * rest // programs, (own + 1) * rest // programs
        within = (high - 1) // grains
        shares, last = rounds + within - low // grains + 1, rounds * programs + within
        end, begin = tl.minimum((high - within * grains) * grain, slabs), low % grains * grain
    return Course(shares, rounds, last, end, begin)


@triton.jit
def share_of(nth: tl.tensor, course: Course, sizes: Sizes, FORM: tl.constexpr, PLAN: tl.constexpr) -> Share:
    tile, begin, end = tl.program_id(0) + nth * tl.num_programs(0), tl.cast(0, tl.int32), sizes.depth // SLAB
    if PLAN.split:
        SLABS: tl.constexpr = FORM.segment_depth // SLAB
        tile, begin = tile // FORM.segments, tile % FORM.segments * SLABS
        end = tl.minimum(begin + SLABS, end)
    elif PLAN.relays:
        tile = tl.where(nth < course.rounds, tile, course.last_tile + course.rounds - nth)
        begin = tl.where(nth == course.shares - 1, course.takes_over, 0)
        end = tl.where(nth == course.rounds, course.hands_over, end)
    row, column = corner(tile, sizes, PLAN)
    return Share(row, column, begin, end)
