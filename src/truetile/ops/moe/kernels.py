"""The experts' products: the matmul's own chain and roundings, over gathered rows and one expert's columns."""

import triton
import triton.language as tl

from truetile.formats.dense import Strided
from truetile.ops.linear.kernels import Sizes, Source, chain
from truetile.ops.linear.rounding import combine
from truetile.runtime.primitives import await_inputs, overlaps_launches, peek


@triton.jit(do_not_specialize=["input_rows", "parts", "prefetch_depth"])
def expert_matmul(
    x: Strided,
    order: tl.tensor,
    tile_list: tl.tensor,
    weight: tl.tuple,
    up: tl.tuple,
    out: tl.tensor,
    weight_tiles: tl.tensor_descriptor,
    up_tiles: tl.tensor_descriptor,
    input_rows: int,
    parts: int,
    experts: int,
    pitch: int,
    columns: int,
    depth: int,
    prefetch_depth: int,
    PAIRS_A_ROW: tl.constexpr,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns one column tile of one of the `parts` of a listed tile. Pair p gets row p of the output.

    With no `order` each pair is a tile, and `tile_list` holds its expert. An expert's tiles run close together, so
    they share its weights in L2.
    """
    across = tl.cdiv(columns, PLAN.column_tile)
    tile, column = tl.program_id(0) // across, tl.program_id(0) % across * PLAN.column_tile
    lanes = tl.arange(0, PLAN.row_tile)
    if PLAN.prefetch_mib > 0 and overlaps_launches():  # the product before this one has waited for the routing
        likely = peek(tile_list + tile)
        if (likely >= 0) & (likely < experts):
            start = likely.to(tl.int64) * pitch
            DECODER.prefetch(weight, start + column, start + columns, 0, prefetch_depth, PLAN.column_tile, DECODER)
    await_inputs()
    if order is None:
        expert = tl.load(tile_list + tile)
        live = (expert >= 0) & (expert < experts)
        pairs = tl.where(lanes == 0, tile, -1)
    else:
        entry = tile_list + (tile // parts).to(tl.int64) * 4
        expert, first, end = tl.load(entry), tl.load(entry + 1) + tile % parts * PLAN.row_tile, tl.load(entry + 2)
        live = first < end
        pairs = tl.load(order + first + lanes, first + lanes < end, -1)
    if live:
        top = expert.to(tl.int64) * pitch
        if weight_tiles is not None:  # a copy engine takes 32-bit coordinates
            top = top.to(tl.int32)
        sources = (Source(x, None), Source(weight, weight_tiles), Source(up, up_tiles))
        picked = tl.where(pairs >= 0, pairs // PAIRS_A_ROW, -1)
        sizes = Sizes(input_rows, input_rows, top + columns, depth)
        total, up_total = chain(0, top + column, picked, sources, sizes, DECODER, UP_DECODER, FORM, PLAN)
        result = combine(total, up_total, out.dtype.element_ty, FORM)
        written = column + tl.arange(0, PLAN.column_tile)[None, :]
        tl.store(
            out + pairs.to(tl.int64)[:, None] * columns + written, result.T, (pairs >= 0)[:, None] & (written < columns)
        )
