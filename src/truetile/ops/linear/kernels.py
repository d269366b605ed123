"""The matmul kernel and its three hooks: a weight decoder, a row map and an epilogue.

Weights are the matrix instruction's A operand, so an accumulator is [columns, rows] and few rows are padded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.formats.dense import Strided
from truetile.formats.language import nvidia_generation, tile_pointers
from truetile.ops.linear.partials import Partials, add_partials, fold, leave_partials
from truetile.ops.linear.rounding import activated, settle
from truetile.runtime.primitives import await_inputs, overlaps_launches


class Source(NamedTuple):
    """One operand. `tiles` is a tensor descriptor where the copy engine fetches it, and else None."""

    stored: Any
    tiles: Any


class Epilogue(NamedTuple):
    out: Source
    bias: Strided | None
    residual: Strided | None


class Sizes(NamedTuple):
    rows: tl.tensor
    input_rows: tl.tensor
    columns: tl.tensor
    depth: tl.tensor
    last_top: tl.tensor | None = None  # the first row of the last tile, if that may overlap the one before


@triton.jit(do_not_specialize=["rows", "input_rows", "prefetch_depth"])
def matmul(
    x: Strided,
    row_map: tl.tensor,
    weight: tl.tuple,
    up: tl.tuple,
    bias: Strided,
    residual: Strided,
    out: Strided,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    up_tiles: tl.tensor_descriptor,
    out_tiles: tl.tensor_descriptor,
    partials: Partials,
    rows: int,
    input_rows: int,
    columns: int,
    depth: int,
    prefetch_depth: int,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns one tile of the output, over the whole depth. A persistent one owns every `programs`th tile.

    Under a split plan it owns one segment of a tile's depth, and the last program of a tile to end finishes it.
    With `up`, `weight` is the gate. What a call does not use is None: the row map, `up`, the bias, the residual, the
    partials and the descriptors, which are separate arguments because a launch cannot nest them in tuples.
    """
    OVERLAPS: tl.constexpr = x_tiles is not None and residual is None  # a residual may be the output itself
    sizes = Sizes(rows, input_rows, columns, depth, tl.maximum(rows - PLAN.row_tile, 0) if OVERLAPS else None)
    own, segment = tl.program_id(0), 0
    if PLAN.split:
        own, segment = own // FORM.segments, own % FORM.segments
    if PLAN.prefetch_mib > 0 and overlaps_launches():
        first, start = corner(own, sizes, PLAN)[1].to(tl.int64), segment * FORM.segment_depth
        if PLAN.split:
            prefetch_depth = tl.minimum(prefetch_depth, depth - start)
        if DECODER.prefetch is not None:
            DECODER.prefetch(weight, first, columns, start, prefetch_depth, PLAN.column_tile, DECODER)
        if up is not None:
            if UP_DECODER.prefetch is not None:
                UP_DECODER.prefetch(up, first, columns, start, prefetch_depth, PLAN.column_tile, UP_DECODER)
    await_inputs()
    sources = (Source(x, x_tiles), Source(weight, weight_tiles), Source(up, up_tiles))
    epilogue = Epilogue(Source(out, out_tiles), bias, residual)
    if PLAN.persistent:
        tiles = tile_count(sizes, PLAN)
        # The epilogue counts tiles for itself: sharing the loads' counter would stop the two from overlapping.
        behind = tl.program_id(0)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            total, up_total = _product(tile, None, sources, row_map, sizes, DECODER, UP_DECODER, FORM, PLAN)
            _finish(behind, total, up_total, epilogue, sizes, FORM, PLAN)
            behind += tl.num_programs(0)
    elif PLAN.split:
        total, up_total = _product(own, segment, sources, row_map, sizes, DECODER, UP_DECODER, FORM, PLAN)
        live = (tl.arange(0, PLAN.row_tile) < rows - corner(own, sizes, PLAN)[0])[None, :]
        if leave_partials(partials, own, segment, total, up_total, live, FORM, PLAN):
            total, up_total = add_partials(partials, own, live, FORM, PLAN)
            _finish(own, total, up_total, epilogue, sizes, FORM, PLAN)
    else:
        total, up_total = _product(own, None, sources, row_map, sizes, DECODER, UP_DECODER, FORM, PLAN)
        _finish(own, total, up_total, epilogue, sizes, FORM, PLAN)


@triton.jit
def tile_count(sizes: Sizes, PLAN: tl.constexpr) -> tl.tensor:
    return tl.cdiv(sizes.rows, PLAN.row_tile) * tl.cdiv(sizes.columns, PLAN.column_tile)


@triton.jit
def corner(tile: tl.tensor, sizes: Sizes, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Tiles run down a band of rows and then across, so neighbours share both in L2.

    The copy engine is slow to fill rows beyond a tensor's end with zeros. So the last tile may move back to end where
    the rows do, and the rows that two tiles share are written twice with the same bits.
    """
    band_tiles = PLAN.band * tl.cdiv(sizes.columns, PLAN.column_tile)
    top, within = tile // band_tiles * PLAN.band, tile % band_tiles
    height = tl.minimum(tl.cdiv(sizes.rows, PLAN.row_tile) - top, PLAN.band)
    row = (top + within % height) * PLAN.row_tile
    if sizes.last_top is not None:
        row = tl.minimum(row, sizes.last_top)
    return row, within // height * PLAN.column_tile


@triton.jit
def _product(
    tile: tl.tensor,
    segment: tl.tensor,
    sources: tl.tuple,
    row_map: tl.tensor,
    sizes: Sizes,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, column = corner(tile, sizes, PLAN)
    if row_map is None:
        picked = None
    else:
        listed = row + tl.arange(0, PLAN.row_tile)
        picked = tl.load(row_map + listed, listed < sizes.rows, -1)
    return chain(row, column, picked, sources, sizes, DECODER, UP_DECODER, FORM, PLAN, segment)


@triton.jit
def chain(
    row: tl.tensor,
    column: tl.tensor,
    picked: tl.tensor,
    sources: tl.tuple,
    sizes: Sizes,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
    segment: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Each weight's fp32 total over one segment, or over all of them. With one weight the second total stays zero."""
    FOLDS: tl.constexpr = FORM.segment_depth > 0 and not PLAN.split
    UP_FOLDS: tl.constexpr = FORM.up_segment_depth > 0 and not PLAN.split
    DECODES: tl.constexpr = FORM.packed and PLAN.column_tile >= 64
    total = tl.full((PLAN.column_tile, PLAN.row_tile), 0.0, tl.float32)
    up_total = tl.full((PLAN.column_tile, PLAN.row_tile), 0.0, tl.float32)
    earlier, up_earlier = total, up_total
    begin, length = 0, sizes.depth
    if PLAN.split:
        begin = segment * FORM.segment_depth
        length = tl.minimum(sizes.depth - begin, FORM.segment_depth)
    # If the loop could be skipped, ptxas would copy the totals after it, and so wait for each wgmma in turn.
    steps = tl.maximum(tl.cdiv(length, PLAN.depth_tile), 1)
    tl.assume(steps > 0)
    for step in range(steps):  # a loop for each segment would drain the pipeline at its end
        start = begin + step * PLAN.depth_tile
        inputs = _input_tile(sources[0], row, picked, start, sizes, FORM, PLAN).T
        weights = _weight_tile(sources[1], column, start, sizes, DECODER, FORM, PLAN)
        if FORM.paired:
            up_weights = _weight_tile(sources[2], column, start, sizes, UP_DECODER, FORM, PLAN)
            up_total = tl.dot(up_weights, inputs, up_total, input_precision="ieee")
        total = tl.dot(weights, inputs, total, input_precision="ieee")
        if DECODES and nvidia_generation() == 90:
            total = _awaited(total)
            if FORM.paired:
                up_total = _awaited(up_total)
        if FOLDS:
            if (step + 1) % (FORM.segment_depth // PLAN.depth_tile) == 0:
                earlier, total = fold(earlier, total), tl.full(total.shape, 0.0, tl.float32)
        if UP_FOLDS:
            if (step + 1) % (FORM.up_segment_depth // PLAN.depth_tile) == 0:
                up_earlier, up_total = fold(up_earlier, up_total), tl.full(total.shape, 0.0, tl.float32)
    if FOLDS:
        total = fold(earlier, total)
    if UP_FOLDS:
        up_total = fold(up_earlier, up_total)
    return total, up_total


@triton.jit
def _awaited(total: tl.tensor) -> tl.tensor:
    """Triton would leave a wgmma running while the next step decodes into the registers that it reads."""
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)


@triton.jit
def _input_tile(
    x: Source,
    row: tl.tensor,
    picked: tl.tensor,
    start: tl.tensor,
    sizes: Sizes,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """The row map: the rows from `row` on, or those in `picked`. A row outside the input is zeros."""
    if x.tiles is not None:
        values = x.tiles.load([row, start])
    else:
        if picked is None:
            pointers = tile_pointers(x.stored, row, start, PLAN.row_tile, PLAN.depth_tile, FORM.far)
            inside = (tl.arange(0, PLAN.row_tile) < sizes.rows - row)[:, None]
        else:
            pointers = tile_pointers(x.stored, 0, start, 1, PLAN.depth_tile, FORM.far)
            pointers += picked.to(tl.int64)[:, None] * x.stored.row_stride
            inside = ((picked >= 0) & (picked < sizes.input_rows))[:, None]
        if FORM.ragged:
            inside &= (tl.arange(0, PLAN.depth_tile) < sizes.depth - start)[None, :]
        values = tl.load(pointers, inside, 0.0)
    return values


@triton.jit
def _weight_tile(
    weight: Source,
    column: tl.tensor,
    start: tl.tensor,
    sizes: Sizes,
    DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    if weight.tiles is not None:
        values = weight.tiles.load([column, start])
    else:
        first = column.to(tl.int64)
        values = DECODER.tile(
            weight.stored,
            first,
            sizes.columns,
            start,
            sizes.depth,
            PLAN.column_tile,
            PLAN.depth_tile,
            FORM.ragged,
            DECODER,
        )
    return values


@triton.jit
def _finish(
    tile: tl.tensor,
    total: tl.tensor,
    up_total: tl.tensor,
    epilogue: Epilogue,
    sizes: Sizes,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The epilogue. It rounds wherever separate launches would, and so gives their bytes."""
    row, column = corner(tile, sizes, PLAN)
    total = settle(total)
    if epilogue.bias is not None:
        own = tl.arange(0, PLAN.column_tile)
        pointers = epilogue.bias.base + (tl.cast(column, tl.int64) + own) * epilogue.bias.row_stride
        bias = tl.load(pointers, own < sizes.columns - column)
        total += bias.to(tl.float32)[:, None]  # loaded as a column, Triton 3.6 would read it again for every row
    result = activated(total, up_total, epilogue.out.stored.base.dtype.element_ty, FORM)
    if PLAN.store_parts == 1:
        _store(result.T, row, column, epilogue, sizes, FORM)
    else:
        upper, lower = tl.split(tl.permute(tl.reshape(result, (PLAN.column_tile, 2, PLAN.row_tile // 2)), (0, 2, 1)))
        _store(upper.T, row, column, epilogue, sizes, FORM)
        _store(lower.T, row + PLAN.row_tile // 2, column, epilogue, sizes, FORM)


@triton.jit
def _store(
    result: tl.tensor, row: tl.tensor, column: tl.tensor, epilogue: Epilogue, sizes: Sizes, FORM: tl.constexpr
) -> None:
    ROWS: tl.constexpr = result.shape[0]
    COLUMNS: tl.constexpr = result.shape[1]
    inside = (tl.arange(0, ROWS) < sizes.rows - row)[:, None] & (tl.arange(0, COLUMNS) < sizes.columns - column)[
        None, :
    ]
    if epilogue.residual is not None:
        residual = tl.load(tile_pointers(epilogue.residual, row, column, ROWS, COLUMNS, FORM.far), inside)
        result = (result.to(tl.float32) + residual.to(tl.float32)).to(result.dtype)
    if epilogue.out.tiles is not None:
        epilogue.out.tiles.store([row, column], result)
    else:
        tl.store(tile_pointers(epilogue.out.stored, row, column, ROWS, COLUMNS, FORM.far), result, inside)
