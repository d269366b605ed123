"""Where a tile's rows go, and the kernel that merges the segments of split sequences."""

import triton
import triton.language as tl

from truetile.ops.attention import softmax
from truetile.ops.attention.arguments import Extras, Results, Scale, Sizes, revealed, row_pointers
from truetile.ops.attention.items import Places
from truetile.ops.attention.softmax import HIDDEN, Row
from truetile.ops.attention.work import MERGE
from truetile.runtime.primitives import await_inputs


@triton.jit
def store_finished(
    total: Row,
    sequence: tl.tensor,
    rows: Places,
    columns: tl.tensor,
    results: Results,
    extras: Extras,
    scale: Scale,
    sizes: Sizes,
    TRAITS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """`columns` is a 1 x width row of indices, in the layout that the store should have."""
    token, head, live = rows
    if extras.sinks is not None:  # one more key, whose value is zero
        sink = tl.load(extras.sinks + head, live, 0.0).to(tl.float32)
        total = softmax.merge(total, Row(sink, tl.zeros_like(sink) + 1.0, tl.zeros_like(total.weighted)), scale, ALIGN)
    out, lse = softmax.finish(total, scale, ALIGN)
    if extras.v_scale is not None:
        out *= tl.load(extras.v_scale)
    batch = sequence * 0 if TRAITS.ragged_queries else sequence
    pointers = ALIGN(row_pointers(results, batch, token, head, TRAITS)[:, None], columns)
    tl.store(
        pointers + columns.to(tl.int64) * results.column,
        ALIGN(out.to(results.base.dtype.element_ty), columns),
        ALIGN(live[:, None], columns) & (columns < TRAITS.value_size),
    )
    if results.lse is not None:
        offset = batch.to(tl.int64) * sizes.lse_batch + head.to(tl.int64) * sizes.lse_head
        tl.store(results.lse + offset + token.to(tl.int64) * sizes.lse_token, lse, live)


@triton.jit
def store_partial(
    part: Row,
    rows: Places,
    columns: tl.tensor,
    results: Results,
    sizes: Sizes,
    TRAITS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Here a row's token is its slot."""
    slot, head, live = rows
    row = slot.to(tl.int64) * (sizes.kv_heads * sizes.group) + head
    tl.store(results.partial_softmax + 2 * row, part.top, live)
    tl.store(results.partial_softmax + 2 * row + 1, part.weight, live)
    pointers = results.partial_values + ALIGN(row[:, None], columns) * TRAITS.value_size + columns
    tl.store(pointers, ALIGN(part.weighted, columns), ALIGN(live[:, None], columns) & (columns < TRAITS.value_size))


@triton.jit
def merge_segments(
    work: tl.tensor,
    merges: tl.tensor,
    results: Results,
    extras: Extras,
    scale: Scale,
    disguised: Sizes,
    TRAITS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program finishes one head of a split query at a time, merging its segments from left to right."""
    await_inputs(BRIEF=PLAN.early)
    WIDTH: tl.constexpr = TRAITS.value_width
    AT_ONCE: tl.constexpr = PLAN.segments
    sizes = revealed(disguised)
    heads, one, columns = sizes.kv_heads * sizes.group, tl.arange(0, 1), tl.arange(0, WIDTH)[None, :]
    for index in range(tl.program_id(0), tl.load(work + 1) * heads, tl.num_programs(0)):
        head = index % heads + one
        sequence, token, slot, slot_step, segments = [
            tl.load(merges + index // heads * MERGE + field) for field in (0, 1, 2, 3, 4)
        ]
        # Scalars, because Triton would carry a tensor in two layouts and so work out every factor twice.
        top, weight, weighted = (
            tl.full((), HIDDEN, tl.float32),
            tl.full((), 0.0, tl.float32),
            tl.zeros((1, WIDTH), tl.float32),
        )
        for first in range(0, segments, AT_ONCE):
            # The merges form a chain and the loads do not, so ask for many before the first is needed.
            row = (slot + first * slot_step).to(tl.int64) * heads + index % heads
            softmaxes = results.partial_softmax + 2 * row
            values = results.partial_values + row * TRAITS.value_size + columns
            parts: tl.tuple = ()
            for ahead in tl.static_range(AT_ONCE):
                live, rows_on = first + ahead < segments, (ahead * slot_step * heads).to(tl.int64)
                part_top = tl.load(softmaxes + 2 * rows_on, live, HIDDEN)
                part_weight = tl.load(softmaxes + 2 * rows_on + 1, live, 0.0)
                part = tl.load(values + rows_on * TRAITS.value_size, live & (columns < TRAITS.value_size), 0.0)
                parts = parts + ((part_top, part_weight, part),)
            total = _one_row(top, weight, weighted)
            for ahead in tl.static_range(AT_ONCE):
                total = softmax.merge(total, _one_row(*parts[ahead]), scale, softmax.as_is)
            top, weight, weighted = tl.sum(total.top, 0), tl.sum(total.weight, 0), total.weighted
        total = _one_row(top, weight, weighted)
        rows = Places(token + one, head, one == 0)
        store_finished(total, sequence, rows, columns, results, extras, scale, sizes, TRAITS, softmax.as_is)


@triton.jit
def _one_row(top: tl.tensor, weight: tl.tensor, weighted: tl.tensor) -> Row:
    return Row(tl.broadcast_to(top, (1,)), tl.broadcast_to(weight, (1,)), weighted)
