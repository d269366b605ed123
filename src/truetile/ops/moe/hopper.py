"""The experts' products on Hopper, for packed weights: the streamed matmul over gathered rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.formats.dense import Strided
from truetile.ops.linear.hopper.epilogue import stored_layout
from truetile.ops.linear.hopper.streamed import ask_ahead, input_rows_layout, stream
from truetile.ops.linear.rounding import combine
from truetile.ops.linear.tiles import PACKED_STEP
from truetile.runtime.primitives import await_inputs

_SLAB = gl.constexpr(PACKED_STEP)


@gluon.jit(do_not_specialize=["parts"])
def expert_matmul_streamed(
    x: Strided,
    order: gl.tensor,
    tile_list: gl.tensor,
    weight: gl.tuple,
    up: gl.tuple,
    out: gl.tensor,
    parts: int,
    experts: int,
    pitch: int,
    columns: int,
    depth: int,
    PAIRS_A_ROW: gl.constexpr,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program owns what one of `expert_matmul` does. Without a pair, `up` repeats `weight`."""
    STORED: gl.constexpr = stored_layout(PLAN.column_tile)
    across = gl.cdiv(columns, PLAN.column_tile)
    tile, column = gl.program_id(0) // across, gl.program_id(0) % across * PLAN.column_tile
    await_inputs()
    if order is None:
        expert, first, end = gl.load(tile_list + tile), tile, tile + 1
        live = (expert >= 0) & (expert < experts)
    else:
        entry = tile_list + (tile // parts).to(gl.int64) * 4
        expert, first, end = gl.load(entry), gl.load(entry + 1) + tile % parts * PLAN.row_tile, gl.load(entry + 2)
        live = first < end
    if live:
        top = expert.to(gl.int64) * pitch
        span = (top + column, top + columns, gl.to_tensor(0), depth // _SLAB)
        ask_ahead(weight, up, span, span[2], PLAN.lookahead, DECODER, UP_DECODER, FORM, PLAN)
        pairs = _pairs(order, first, end, PLAN.row_tile, input_rows_layout(PLAN.warps))
        picked = gl.where(pairs >= 0, pairs // PAIRS_A_ROW, -1)
        total, up_total = stream(x, picked, weight, up, span, DECODER, UP_DECODER, FORM, PLAN)
        rows = _pairs(order, first, end, PLAN.row_tile, gl.SliceLayout(0, STORED)).to(gl.int64)[None, :]
        result = gl.convert_layout(combine(total, up_total, out.dtype.element_ty, FORM), STORED)
        written = column + gl.arange(0, PLAN.column_tile, gl.SliceLayout(1, STORED))[:, None]
        gl.store(out + rows * columns + written, result, (rows >= 0) & (written < columns))


@gluon.jit
def _pairs(order: gl.tensor, first: gl.tensor, end: gl.tensor, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    listed = first + gl.arange(0, ROWS, LAYOUT)
    return gl.where(listed < end, listed, -1) if order is None else gl.load(order + listed, listed < end, -1)
