"""The matmul kernel and its three hooks: a weight decoder, a row map and an epilogue.

Weights are the matrix instruction's A operand, so an accumulator is [columns, rows] and few rows are padded.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.formats.dense import Strided
from truetile.formats.language import tile_pointers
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

    With `up`, `weight` is the gate. What a call does not use is None: the row map, `up`, the bias, the residual and the
    descriptors, which are separate arguments because a launch cannot nest them in tuples.
    """
    sizes = Sizes(rows, input_rows, columns, depth)
    if PLAN.prefetch_mib > 0 and overlaps_launches():
        first = _corner(tl.program_id(0), sizes, PLAN)[1].to(tl.int64)
        if DECODER.prefetch is not None:
            DECODER.prefetch(weight, first, columns, prefetch_depth, PLAN.column_tile, DECODER)
        if up is not None:
            if UP_DECODER.prefetch is not None:
                UP_DECODER.prefetch(up, first, columns, prefetch_depth, PLAN.column_tile, UP_DECODER)
    await_inputs()
    sources = (Source(x, x_tiles), Source(weight, weight_tiles), Source(up, up_tiles))
    epilogue = Epilogue(Source(out, out_tiles), bias, residual)
    if PLAN.persistent:
        tiles = tl.cdiv(rows, PLAN.row_tile) * tl.cdiv(columns, PLAN.column_tile)
        # The epilogue counts tiles for itself: sharing the loads' counter would stop the two from overlapping.
        behind = tl.program_id(0)
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            total, up_total = _chain(tile, sources, row_map, sizes, DECODER, UP_DECODER, FORM, PLAN)
            _finish(behind, total, up_total, epilogue, sizes, FORM, PLAN)
            behind += tl.num_programs(0)
    else:
        total, up_total = _chain(tl.program_id(0), sources, row_map, sizes, DECODER, UP_DECODER, FORM, PLAN)
        _finish(tl.program_id(0), total, up_total, epilogue, sizes, FORM, PLAN)


@triton.jit
def _corner(tile: tl.tensor, sizes: Sizes, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Tiles run down a band of rows and then across, so neighbours share both in L2."""
    band_tiles = PLAN.band * tl.cdiv(sizes.columns, PLAN.column_tile)
    top, within = tile // band_tiles * PLAN.band, tile % band_tiles
    height = tl.minimum(tl.cdiv(sizes.rows, PLAN.row_tile) - top, PLAN.band)
    return (top + within % height) * PLAN.row_tile, within // height * PLAN.column_tile


@triton.jit
def _chain(
    tile: tl.tensor,
    sources: tl.tuple,
    row_map: tl.tensor,
    sizes: Sizes,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One ascending fp32 chain over the depth for each weight. With one weight the second total stays zero."""
    row, column = _corner(tile, sizes, PLAN)
    if row_map is None:
        picked = None
    else:
        listed = row + tl.arange(0, PLAN.row_tile)
        picked = tl.load(row_map + listed, listed < sizes.rows, -1)
    total = tl.full((PLAN.column_tile, PLAN.row_tile), 0.0, tl.float32)
    up_total = tl.full((PLAN.column_tile, PLAN.row_tile), 0.0, tl.float32)
    # If the loop could be skipped, ptxas would copy the totals after it, and so wait for each wgmma in turn.
    steps = tl.maximum(tl.cdiv(sizes.depth, PLAN.depth_tile), 1)
    tl.assume(steps > 0)
    for step in range(steps):
        start = step * PLAN.depth_tile
        inputs = _input_tile(sources[0], row, picked, start, sizes, FORM, PLAN).T
        weights = _weight_tile(sources[1], column, start, sizes, DECODER, FORM, PLAN)
        if FORM.activation is not None:
            up_weights = _weight_tile(sources[2], column, start, sizes, UP_DECODER, FORM, PLAN)
            up_total = tl.dot(up_weights, inputs, up_total, input_precision="ieee")
        total = tl.dot(weights, inputs, total, input_precision="ieee")
    return total, up_total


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
    row, column = _corner(tile, sizes, PLAN)
    dtype: tl.constexpr = epilogue.out.stored.base.dtype.element_ty
    total = _settle(total)
    if epilogue.bias is not None:
        pointers = tile_pointers(epilogue.bias, column, 0, PLAN.column_tile, 1, FORM.far)
        total += tl.load(pointers, (tl.arange(0, PLAN.column_tile) < sizes.columns - column)[:, None]).to(tl.float32)
    if FORM.activation is not None:
        gate = _activate(_rounded(total, dtype), FORM)
        total = _rounded(gate, dtype) * _rounded(_settle(up_total), dtype)
    result = total.to(dtype)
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


@triton.jit
def _settle(total: tl.tensor) -> tl.tensor:
    """Make a total that underflowed to -0 into +0, as a padded depth step does under some plans only.

    It is an FMA because Triton would fold this sum, or the bias after it, into the dot.
    """
    return tl.fma(total, 1.0, 0.0)


@triton.jit
def _rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def _activate(gate: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.activation == "gelu":
        result = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif FORM.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2 u
        result = gate / (1.0 + tl.exp(-1.5957691216057308 * gate * tl.fma(gate * gate, 0.044715, 1.0)))
    else:
        tl.static_assert(FORM.activation == "silu")
        result = gate / (1.0 + tl.exp(-gate))
    return result
