"""The portable attention kernel: one loop, with addressing, masking and destination as compile-time switches."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.attention import softmax
from truetile.ops.attention.arguments import Extras, Results, Scale, Sizes, View, revealed, row_pointers, stride_of
from truetile.ops.attention.items import WHOLE, Item, Places, hide, item_count, locate, rows_of
from truetile.ops.attention.results import store_finished, store_partial
from truetile.ops.attention.segments import next_bound
from truetile.ops.attention.softmax import HIDDEN, Row, as_is
from truetile.runtime.primitives import await_inputs


class Keys(NamedTuple):
    k: View
    v: View
    page_table: Any


@triton.jit(do_not_specialize_on_alignment=["page_table"])
def attend(
    q: View,
    k: View,
    v: View,
    page_table: tl.tensor,
    work: tl.tensor,
    results: Results,
    extras: Extras,
    scale: Scale,
    disguised: Sizes,
    TRAITS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program takes one item, and more only if a work list is longer than the grid. A spare one returns at once."""
    await_inputs()
    sizes, keys = revealed(disguised), Keys(k, v, page_table)
    for index in tl.range(
        tl.program_id(0), item_count(work, sizes, TRAITS, PLAN), tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        item = locate(index, work, sizes, TRAITS, PLAN)
        rows = rows_of(item, tl.arange(0, PLAN.rows), sizes, PLAN)
        token, head, live = rows
        batch = item.sequence * 0 if TRAITS.ragged_queries else item.sequence
        pointers = row_pointers(q, batch, item.first_query + token, head, TRAITS)
        if PLAN.head_step > 0:
            queries = (pointers, q.column)
        else:
            queries = _load_rows(pointers, q.column, live, TRAITS.head_size, TRAITS.head_width, "", "")

        total = _sweep(queries, rows, item, keys, extras, scale, sizes, TRAITS, PLAN, False)
        # A hidden key has weight 0, and 0 x NaN is NaN. That is rare, so it is mended here and costs the loop nothing.
        if (TRAITS.left or TRAITS.right) or extras.bias is not None:
            if tl.max((total.weighted != total.weighted).to(tl.int32)) > 0:
                total = _sweep(queries, rows, item, keys, extras, scale, sizes, TRAITS, PLAN, True)

        columns = tl.arange(0, TRAITS.value_width)[None, :]
        if item.slot == WHOLE:
            rows = Places(item.first_query + token, head, live)
            store_finished(total, item.sequence, rows, columns, results, extras, scale, sizes, TRAITS, as_is)
        elif PLAN.split:
            store_partial(total, Places(item.slot + token, head, live), columns, results, sizes, TRAITS, as_is)


@triton.jit
def _sweep(
    queries: tl.tensor,
    rows: Places,
    item: Item,
    keys: Keys,
    extras: Extras,
    scale: Scale,
    sizes: Sizes,
    TRAITS: tl.constexpr,
    PLAN: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> Row:
    """Run over the item's keys. CAREFUL confines a value that is not finite to the rows that see it.

    Under a plan with a head step, `queries` is their rows' pointers and the stride of a column.
    """
    TILE: tl.constexpr = TRAITS.numerics.key_tile
    top, lanes, values = _empty(PLAN.rows, TRAITS.numerics.lanes, TRAITS.value_width)
    if TRAITS.segmented:
        total, bound = softmax.close(top, lanes, values, as_is), next_bound(item.begin, TRAITS)
    if PLAN.pipeline == "descriptors":
        k_blocks = _descriptor(keys.k, item, TRAITS.head_size, TRAITS.head_width, TRAITS)
        v_blocks = _descriptor(keys.v, item, TRAITS.value_size, TRAITS.value_width, TRAITS)
    # Every row sees every key from `open_begin` up to `open_end`, so the tiles there need no mask.
    open_begin = item.position + item.queries - 1 - sizes.left if TRAITS.left else 0
    open_end = tl.minimum(item.position + sizes.right + 1, item.end) if TRAITS.right else item.end

    STAGES: tl.constexpr = 1 if CAREFUL else PLAN.stages
    for start in tl.range(
        item.begin // TILE * TILE, item.end, TILE, num_stages=STAGES, disable_licm=PLAN.head_step > 0
    ):
        if TRAITS.segmented:
            if start >= bound:
                total = softmax.merge(total, softmax.close(top, lanes, values, as_is), scale, as_is)
                top, lanes, values = _empty(PLAN.rows, TRAITS.numerics.lanes, TRAITS.value_width)
                bound = next_bound(start, TRAITS)
        if PLAN.head_step > 0:
            scores, v = _score_in_steps(queries, rows.live, keys, item, start, sizes, TRAITS, PLAN, CAREFUL)
        else:
            if PLAN.pipeline == "descriptors":
                k, v = k_blocks.load([start, 0]), v_blocks.load([start, 0])
            else:
                k, v = _load_tile(keys, item, start, sizes, TRAITS, PLAN)
            k, v = _as_type(k, queries.dtype), _as_type(v, queries.dtype)
            scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
            if CAREFUL:
                finite = tl.abs(v.to(tl.float32)) < float("inf")
                scores = tl.where(tl.min(finite.to(tl.int32), 1)[None, :] > 0, scores, float("nan"))
                v = tl.where(finite, v, tl.zeros_like(v))
        if TRAITS.explicit:
            scores = _logits(scores, start, rows, item, extras, sizes, TRAITS)
        if (start < open_begin) | (start + TILE > open_end):
            # Counted from the tile's start, each key is a constant and takes no register.
            positions = item.position + rows.token - start
            scores = hide(scores, tl.arange(0, TILE), positions, item.end - start, sizes, TRAITS)
        weights, decay, top, lanes = softmax.step(scores, top, lanes, scale, as_is)
        values = tl.dot(weights.to(v.dtype), v, values * decay, input_precision="ieee")

    last = softmax.close(top, lanes, values, as_is)
    return softmax.merge(total, last, scale, as_is) if TRAITS.segmented else last


@triton.jit
def _empty(ROWS: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.full((ROWS,), HIDDEN, tl.float32),
        tl.zeros((ROWS, LANES), tl.float32),
        tl.zeros((ROWS, WIDTH), tl.float32),
    )


@triton.jit
def _as_type(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tile.to(tl.float16).to(DTYPE) if tile.dtype.is_fp8() else tile  # fp16 holds both fp8 types exactly


@triton.jit
def _load_rows(
    pointers: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    MODIFIER: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    mask = live[:, None] if SIZE >= WIDTH else live[:, None] & (columns < SIZE)
    pointers = pointers[:, None] + columns.to(tl.int64) * stride
    return tl.load(pointers, mask, 0.0, cache_modifier=MODIFIER, eviction_policy=EVICTION)


@triton.jit
def _load_tile(
    keys: Keys, item: Item, start: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """K and V for one tile."""
    k_rows, v_rows, live = _tile_rows(keys, item, start, sizes, TRAITS, PLAN)
    MODIFIER: tl.constexpr = PLAN.cache_modifier
    EVICTION: tl.constexpr = PLAN.eviction_policy
    return (
        _load_rows(k_rows, keys.k.column, live, TRAITS.head_size, TRAITS.head_width, MODIFIER, EVICTION),
        _load_rows(v_rows, keys.v.column, live, TRAITS.value_size, TRAITS.value_width, MODIFIER, EVICTION),
    )


@triton.jit
def _score_in_steps(
    queries: tl.tuple,
    asking: tl.tensor,
    keys: Keys,
    item: Item,
    start: tl.tensor,
    sizes: Sizes,
    TRAITS: tl.constexpr,
    PLAN: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's scores and V, for heads too wide for the registers. The steps form the same chain as one product."""
    WIDTH: tl.constexpr = TRAITS.head_width
    STEP: tl.constexpr = PLAN.head_step
    MODIFIER: tl.constexpr = PLAN.cache_modifier
    EVICTION: tl.constexpr = PLAN.eviction_policy
    q_rows, q_column = queries
    asking &= start < item.end  # always so, but without it Triton 3.6 hoists the queries out of the loop
    k_rows, v_rows, live = _tile_rows(keys, item, start, sizes, TRAITS, PLAN)
    if CAREFUL:
        finite = _finite_rows(v_rows, keys.v.column, live, TRAITS.value_size, STEP)
        live &= finite
    scores = tl.full((PLAN.rows, TRAITS.numerics.key_tile), 0.0, tl.float32)
    for first in tl.static_range(0, WIDTH, STEP):
        on = tl.full((), first, tl.int64)
        q = _load_rows(q_rows + on * q_column, q_column, asking, TRAITS.head_size - first, STEP, "", "")
        k = _load_rows(
            k_rows + on * keys.k.column, keys.k.column, live, TRAITS.head_size - first, STEP, MODIFIER, EVICTION
        )
        scores = tl.dot(q, tl.trans(_as_type(k, q.dtype)), scores, input_precision="ieee")
    v = _load_rows(v_rows, keys.v.column, live, TRAITS.value_size, TRAITS.value_width, MODIFIER, EVICTION)
    if CAREFUL:
        scores = tl.where(finite[None, :], scores, float("nan"))
    return scores, _as_type(v, q_rows.dtype.element_ty)


@triton.jit
def _finite_rows(
    pointers: tl.tensor, stride: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Which rows hold only finite values. Tested whole, a wide tile would not fit in the registers."""
    spoilt = tl.full((live.shape[0], STEP), 0, tl.int32)
    for first in tl.range(0, SIZE, STEP, num_stages=1):
        columns = first + tl.arange(0, STEP)[None, :]
        part = tl.load(pointers[:, None] + columns.to(tl.int64) * stride, live[:, None] & (columns < SIZE), 0.0)
        spoilt = tl.where(tl.abs(_as_type(part, tl.float32).to(tl.float32)) < float("inf"), spoilt, 1)
    return tl.max(spoilt, 1) == 0


@triton.jit
def _tile_rows(
    keys: Keys, item: Item, start: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr, PLAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows of K and V, and which to read: none outside the item's keys, or in a page that the cache lacks."""
    within = tl.arange(0, TRAITS.numerics.key_tile)
    live = start + within < item.end
    if TRAITS.left:
        live = live & (start + within >= item.begin)
    # A key lies `within` rows past row `first` of a batch entry or page. Only a gather needs 64 bits a key.
    batch, first = item.sequence * 0 if TRAITS.ragged_keys else item.sequence, item.first_key + start
    if TRAITS.paged:
        pages = keys.page_table + item.sequence.to(tl.int64) * sizes.table_row
        if TRAITS.page_size == 0:
            batch = tl.load(pages)
        elif PLAN.page_aligned:
            batch, first = tl.load(pages + first // TRAITS.page_size * sizes.table_column), first % TRAITS.page_size
        else:
            stored = (first + within).to(tl.uint32)
            batch = tl.load(pages + (stored // TRAITS.page_size).to(tl.int32) * sizes.table_column, live, 0)
            first, within = first * 0, (stored % TRAITS.page_size).to(tl.int32)
        live = live & (batch >= 0) & (batch < sizes.pages)
    if TRAITS.far:
        within = within.to(tl.int64)
    k_rows = row_pointers(keys.k, batch, first, item.kv_head, TRAITS) + within * stride_of(keys.k.token, TRAITS)
    v_rows = row_pointers(keys.v, batch, first, item.kv_head, TRAITS) + within * stride_of(keys.v.token, TRAITS)
    return k_rows, v_rows, live


@triton.jit
def _descriptor(view: View, item: Item, SIZE: tl.constexpr, WIDTH: tl.constexpr, TRAITS: tl.constexpr) -> Any:
    """It ends where the item's keys end, so the copy engine fills the rest of a tile with zeros."""
    batch = item.sequence * 0 if TRAITS.ragged_keys else item.sequence
    base = row_pointers(view, batch, item.first_key, item.kv_head, TRAITS)
    shape = [tl.maximum(item.end, 1), SIZE]
    return tl.make_tensor_descriptor(base, shape, [view.token, 1], [TRAITS.numerics.key_tile, WIDTH])


@triton.jit
def _logits(
    scores: tl.tensor, start: tl.tensor, rows: Places, item: Item, extras: Extras, sizes: Sizes, TRAITS: tl.constexpr
) -> tl.tensor:
    """Scale, cap, then add the bias and ALiBi's penalty."""
    token, head, live = rows
    within = tl.arange(0, scores.shape[1])
    logits = scores * (extras.scale if extras.k_scale is None else extras.scale * tl.load(extras.k_scale))
    if TRAITS.soft_cap:
        logits = _tanh(logits * (1.0 / extras.soft_cap)) * extras.soft_cap
    if extras.bias is not None:
        row = item.sequence.to(tl.int64) * sizes.bias_batch + head.to(tl.int64) * sizes.bias_head
        row += (item.first_query + token).to(tl.int64) * sizes.bias_query
        keys = start + within
        pointers = extras.bias + row[:, None] + keys.to(tl.int64)[None, :] * sizes.bias_key
        bias = tl.load(pointers, live[:, None] & (keys < item.end)[None, :], 0.0).to(tl.float32)
        logits = tl.where(bias == HIDDEN, HIDDEN, logits + bias)
    if extras.slopes is not None:
        slopes = tl.load(extras.slopes + item.sequence * sizes.slopes_row + head, live, 0.0).to(tl.float32)
        distance = tl.abs(within[None, :] - (item.position + token - start)[:, None]).to(tl.float32)
        logits = tl.fma(-slopes[:, None], distance, logits)
    return logits


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """It saturates rather than overflows, and a series keeps its precision near zero."""
    square = x * x
    series = tl.fma(tl.fma(tl.fma(square, -17 / 315, 2 / 15), square, -1 / 3) * square, x, x)
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (tl.exp2(x * 2.8853900817779268) + 1.0))
