"""Where the Gluon matmuls leave a split tile's partial sums, and how those are folded.

A tile has a block for each of its parts, and for each weight within that. In a block, two rows of a column are
adjacent, as in a thread's registers, and the pairs of rows that are only padding cost no traffic.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.ops.linear.hopper.epilogue import Results, finish
from truetile.ops.linear.hopper.ring import COLUMNS
from truetile.ops.linear.kernels import Sizes
from truetile.ops.linear.partials import fold
from truetile.runtime.layouts import accumulator
from truetile.runtime.primitives import await_inputs


@gluon.jit
def places_of(start: gl.tensor, rows: gl.tensor, like: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The addresses of totals `like` these in the block at `start`, and which of them lie within so many rows."""
    own = gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    across = gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    # The terms are kept apart so that a thread holds one address, and the rest are constants.
    threads = start + ((own // 2 & 3) * (2 * like.shape[0]) + 2 * (across & -9))
    return threads + (own // 8 * (8 * like.shape[0]) + 2 * (across & 8) + own % 2), own // 2 * 2 < rows


@gluon.jit
def leave(
    sums: gl.tensor, part: gl.tensor, rows: gl.tensor, total: gl.tensor, up_total: gl.tensor, PAIRED: gl.constexpr
) -> None:
    """Store one part, counted over all tiles."""
    BLOCK: gl.constexpr = total.shape[0] * total.shape[1]
    places, live = places_of(sums + part.to(gl.int64) * (2 * BLOCK if PAIRED else BLOCK), rows, total)
    gl.store(places, total, live)
    if PAIRED:
        gl.store(places + BLOCK, up_total, live)


@gluon.jit
def fold_all(places: gl.tensor, live: gl.tensor, PITCH: gl.constexpr, PARTS: gl.constexpr) -> gl.tensor:
    total = gl.full_like(places, 0.0, dtype=gl.float32)
    # Loads that are unrolled wait together, but their registers count against the main loop's occupancy.
    TOGETHER: gl.constexpr = min(PARTS, 128 // places.shape[1])
    for first in range(0, PARTS, TOGETHER):
        for nth in gl.static_range(TOGETHER):
            present = live & (first + nth < PARTS)
            total = fold(total, gl.load(places + (first + nth) * PITCH, present, 0.0, cache_modifier=".cg"))
    return total


@gluon.jit(do_not_specialize=["rows", "columns", "last_top", "out_stride", "residual_stride", "bias_stride"])
def fold_partials(
    sums: gl.tensor,
    out: gl.tensor,
    out_stride: int,
    residual: gl.tensor,
    residual_stride: int,
    bias: gl.tensor,
    bias_stride: int,
    rows: int,
    columns: int,
    last_top: int,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program finishes a strip of one warpgroup's rows. Tiles run down, then across, and none past `last_top`."""
    await_inputs(BRIEF=True)
    BLOCK: gl.constexpr = COLUMNS * PLAN.row_tile
    PITCH: gl.constexpr = 2 * BLOCK if FORM.paired else BLOCK
    STRIPS: gl.constexpr = PLAN.row_tile // PLAN.strip
    tile, within = gl.program_id(0) // STRIPS, gl.program_id(0) % STRIPS * PLAN.strip
    down = gl.cdiv(rows, PLAN.row_tile)
    row, column = gl.minimum(tile % down * PLAN.row_tile, last_top) + within, tile // down * COLUMNS
    TOTALS: gl.constexpr = accumulator(PLAN.strip)
    up_total = gl.full((COLUMNS, PLAN.strip), 0.0, gl.float32, TOTALS)
    start = sums + tile.to(gl.int64) * (FORM.segments * PITCH) + within * COLUMNS
    places, live = places_of(start, rows - row, up_total)
    total = fold_all(places, live, PITCH, FORM.segments)
    if FORM.paired:
        up_total = fold_all(places + BLOCK, live, PITCH, FORM.segments)
    results = Results(out, out_stride, residual, residual_stride, bias, bias_stride)
    finish(total, up_total, row, column, results, Sizes(rows, rows, columns, 0), FORM)
