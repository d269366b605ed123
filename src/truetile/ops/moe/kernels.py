"""The experts' products: the matmul's own chain and roundings, over gathered rows and one expert's columns."""

import triton
import triton.language as tl

from truetile.formats.dense import Strided
from truetile.formats.packed import Slabs
from truetile.ops.linear.kernels import Sizes, Source, chain
from truetile.ops.linear.rounding import combine
from truetile.ops.linear.tiles import MatmulPlan
from truetile.runtime.primitives import await_inputs


@triton.constexpr_function
def _heights(plan: MatmulPlan) -> int:
    return getattr(plan, "heights", 1)


@triton.constexpr_function
def _is_stacked(plan: MatmulPlan) -> bool:
    return hasattr(plan, "halves")


@triton.constexpr_function
def _resized(plan: MatmulPlan, rows: int, columns: int) -> MatmulPlan:
    return plan.resized(rows, columns)


@triton.jit(do_not_specialize=["input_rows", "parts"])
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
    await_inputs()
    if order is None:
        expert, first = tl.load(tile_list + tile), tile
        count = ((expert >= 0) & (expert < experts)).to(tl.int32)
    else:
        entry = tile_list + (tile // parts).to(tl.int64) * 4
        expert, first = tl.load(entry), tl.load(entry + 1) + tile % parts * PLAN.row_tile
        count = tl.minimum(tl.load(entry + 2) - first, PLAN.row_tile)
    top = expert.to(tl.int64) * pitch
    if weight_tiles is not None:  # a copy engine takes 32-bit coordinates
        top = top.to(tl.int32)
    sources = (Source(x, None), Source(weight, weight_tiles), Source(up, up_tiles))
    sizes = Sizes(input_rows, input_rows, top + columns, depth)
    for level in tl.static_range(_heights(PLAN)):
        fewer = PLAN.row_tile >> (level + 1) if level + 1 < _heights(PLAN) else 0
        if (count > fewer) & (count <= PLAN.row_tile >> level):
            _multiply(
                sources, out, order, (first, count, top + column, column, columns), sizes, PAIRS_A_ROW, DECODER,
                UP_DECODER, FORM, _resized(PLAN, PLAN.row_tile >> level, PLAN.column_tile),
            )  # fmt: skip


@triton.jit
def _multiply(
    sources: tl.tuple,
    out: tl.tensor,
    order: tl.tensor,
    place: tl.tuple,
    sizes: Sizes,
    PAIRS_A_ROW: tl.constexpr,
    DECODER: tl.constexpr,
    UP_DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The place is (first pair, how many, first row of the weights, first column of the output, and its columns)."""
    first, count, start, column, columns = place
    lanes = tl.arange(0, PLAN.row_tile)
    if order is None:
        pairs = tl.where(lanes == 0, first, -1)
    else:
        pairs = tl.load(order + first + lanes, lanes < count, -1)
    picked = tl.where(pairs >= 0, pairs // PAIRS_A_ROW, -1)
    if _is_stacked(PLAN):
        total, up_total = _stacked_chains(start, picked, sources, sizes, DECODER, FORM, PLAN)
    else:
        total, up_total = chain(0, start, picked, sources, sizes, DECODER, UP_DECODER, FORM, PLAN)
    result = combine(total, up_total, out.dtype.element_ty, FORM)
    written = column + tl.arange(0, PLAN.column_tile)[None, :]
    inside = (pairs >= 0)[:, None] & (written < columns)
    tl.store(out + pairs.to(tl.int64)[:, None] * columns + written, result.T, inside)


@triton.jit
def _stacked_chains(
    start: tl.tensor,
    picked: tl.tensor,
    sources: tl.tuple,
    sizes: Sizes,
    DECODER: tl.constexpr,
    FORM: tl.constexpr,
    PLAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gate's band and the up band, read as one matrix of two bands that lie as far apart as the weights do."""
    gate, up = sources[1].stored, sources[2].stored
    apart = (up.words.to(tl.int64) - gate.words.to(tl.int64)) // 16 * 4  # in words, and known to be aligned
    both = Source(Slabs(gate.words + (start >> 4) * gate.band_stride, apart), None)
    WIDE: tl.constexpr = _resized(PLAN, PLAN.row_tile, 2 * PLAN.column_tile)
    SINGLE: tl.constexpr = FORM.unpaired
    own = Sizes(sizes.rows, sizes.input_rows, tl.full((), WIDE.column_tile, tl.int32), sizes.depth)
    origin = tl.full((), 0, tl.int32)
    totals, _ = chain(0, origin, picked, (sources[0], both, both), own, DECODER, DECODER, SINGLE, WIDE)
    return tl.split(tl.permute(tl.reshape(totals, (2, PLAN.column_tile, PLAN.row_tile)), (1, 2, 0)))
