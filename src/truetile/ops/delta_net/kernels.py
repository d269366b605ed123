"""The portable recurrence, and the gated RMSNorm that follows it."""

import triton
import triton.language as tl

from truetile.ops.delta_net.records import (
    DECAY,
    FACTORS,
    OVERLAP,
    STEP_INDICES,
    STEP_INTEGERS,
    STRENGTH,
    Mixed,
    Norm,
    Rows,
    below,
    clamped,
    key_head_of,
    span_of,
)
from truetile.ops.delta_net.rule import (
    RUN,
    STRANDS,
    Tile,
    advance,
    chains,
    first_row,
    load_state,
    norm_factors,
    normed,
    store_state,
)
from truetile.runtime.device import triton_version
from truetile.runtime.primitives import await_inputs

# Of the axes that are not contiguous, which one the compiler gives to warps. A wrong guess costs only time.
_WARPS_TAKE_THE_FIRST_AXIS = tl.constexpr((triton_version() or ()) >= (3, 7))


@triton.jit(do_not_specialize=STEP_INTEGERS, do_not_specialize_on_alignment=STEP_INDICES)
def recur(
    table: Rows,
    mixed: Mixed,
    recalled: tl.tensor | None,
    norm: Norm | None,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    query_starts: tl.tensor | None,
    tokens: tl.tensor,
    slots: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program holds some columns of one head's state in registers, through all of one sequence's tokens.

    The warps have an axis of their own, so that the compiler gives each whole columns and no sum crosses them.
    """
    PARTS: tl.constexpr = triton.cdiv(LAYER.value_size, PLAN.columns)
    program = tl.program_id(0)
    sequence, head = program // (PARTS * LAYER.value_heads), program // PARTS % LAYER.value_heads
    two = tl.arange(0, 2)
    strands = 4 * two[:, None, None] + 2 * two[None, :, None] + two[None, None, :]
    tl.static_assert(strands.numel == STRANDS)
    columns = tl.arange(0, PLAN.warps)[:, None] * PLAN.warp_columns + tl.arange(0, PLAN.warp_columns)[None, :]
    columns += program % PARTS * PLAN.columns
    if _WARPS_TAKE_THE_FIRST_AXIS:
        strands, columns = strands[None, :, :, :, None], columns[:, None, None, None, :]
    else:
        strands, columns = strands[:, :, :, None, None], columns[None, None, None, :, :]
    tile = Tile(head, strands, columns, below(columns, LAYER.value_size, PLAN.columns))
    await_inputs()
    start, end = span_of(query_starts, sequence, tokens)
    if start < end:
        state = load_state(table, tl.load(read_slots + sequence), slots, tile, LAYER)
        if norm is not None:
            row, flat = start.to(tl.int64), tl.arange(0, PLAN.columns)[None, :]
            inside = flat < LAYER.value_size
            factors, slot = norm_factors(norm, row, head, flat, inside, LAYER), tl.load(write_slots + row)
            state, result = _advance(state, mixed, row, tile, LAYER)
            store_state(table, slot, slots, tile, state, LAYER)
            result = normed(tl.reshape(tl.where(tile.inside, result, 0.0), flat.shape), factors, norm, LAYER)
            tl.store(norm.out + row * norm.out_stride + (head * LAYER.value_size + flat), result, inside)
        else:
            for token in range(start, end):
                row = tl.cast(token, tl.int64)
                slot = tl.load(write_slots + row)
                state, result = _advance(state, mixed, row, tile, LAYER)
                tl.store(recalled + (row * LAYER.value_heads + head) * LAYER.value_size + columns, result, tile.inside)
                store_state(table, slot, slots, tile, state, LAYER)


@triton.jit
def _advance(
    state: tl.tuple, mixed: Mixed, row: tl.tensor, tile: Tile, LAYER: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    pair = mixed.pairs + (row * LAYER.key_heads + key_head_of(tile.head, LAYER)) * (2 * LAYER.key_width)
    pair += tile.strands * RUN
    query: tl.tuple = ()
    key: tl.tuple = ()
    for link in tl.static_range(len(state)):
        query += (tl.load(pair + first_row(link)),)
        key += (tl.load(pair + (LAYER.key_width + first_row(link))),)
    place = row * LAYER.value_heads + tile.head
    value = tl.load(mixed.value + place * LAYER.value_size + tile.columns, tile.inside, 0.0)
    factors = mixed.factors + place * FACTORS
    decay, strength, overlap = tl.load(factors + DECAY), tl.load(factors + STRENGTH), tl.load(factors + OVERLAP)
    return advance(state, query, key, chains(state, key), value, decay, strength, overlap)


@triton.jit(do_not_specialize=STEP_INTEGERS, do_not_specialize_on_alignment=STEP_INDICES)
def gate_and_norm(
    recalled: tl.tensor,
    norm: Norm,
    query_starts: tl.tensor | None,
    tokens: tl.tensor,
    sequences: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program owns some tokens of one head. Those outside every sequence get zeros."""
    tile, head = tl.program_id(0) // LAYER.value_heads, tl.program_id(0) % LAYER.value_heads
    rows = tile.to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    columns = tl.arange(0, LAYER.value_width)[None, :]
    inside = (rows < tokens) & below(columns, LAYER.value_size, LAYER.value_width)
    await_inputs()
    wanted = inside
    if query_starts is not None:
        wanted &= (rows >= tl.load(query_starts)) & (rows < clamped(tl.load(query_starts + sequences), tokens))
    heads = tl.load(recalled + (rows * LAYER.value_heads + head) * LAYER.value_size + columns, wanted, 0.0)
    result = normed(heads, norm_factors(norm, rows, head, columns, wanted, LAYER), norm, LAYER)
    target = norm.out + rows * norm.out_stride + (head * LAYER.value_size + columns)
    tl.store(target, tl.where(wanted, result, 0.0), inside)
