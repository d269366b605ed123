"""All that comes before the recurrence and is parallel over tokens: the convolution, the unit vectors and the gates."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from truetile.numerics import DELTA_KEY_EPS
from truetile.ops.delta_net.convolution import Inputs, keep_history, opened, slid
from truetile.ops.delta_net.records import (
    DECAY,
    FACTORS,
    OVERLAP,
    STEP_INDICES,
    STEP_INTEGERS,
    STRENGTH,
    Mixed,
    Rows,
    below,
    clamped,
    is_slot,
    span_of,
)
from truetile.ops.delta_net.rule import sigmoid
from truetile.runtime.primitives import await_inputs, overlaps_launches, sum_neighbours

_KEY_EPS = tl.constexpr(DELTA_KEY_EPS)
_SEARCHED = tl.constexpr(256)  # the sequences that are looked through at once


class Gates(NamedTuple):
    step: tl.tensor
    step_stride: tl.tensor
    strength: tl.tensor
    strength_stride: tl.tensor
    decay: tl.tensor
    step_bias: tl.tensor


@triton.jit(do_not_specialize=STEP_INTEGERS, do_not_specialize_on_alignment=STEP_INDICES)
def mix_tokens(
    qkv: Rows,
    history: Rows,
    convolution: tl.tensor,
    gates: Gates,
    mixed: Mixed,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    query_starts: tl.tensor | None,
    tokens: tl.tensor,
    sequences: tl.tensor,
    slots: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program owns a tile of one sequence's tokens, and either a key head's query and key or a value head.

    The program of a sequence's first tile is the only one to read those channels of its history, so it also writes
    them.
    """
    HEADS: tl.constexpr = LAYER.key_heads + LAYER.value_heads
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if query_starts is None:
        await_inputs()
        sequence = tile
    else:
        # The recurrence does not start early. Its few long programs would crowd onto the first units to come free.
        if overlaps_launches():
            gdc_wait()
        sequence = _owner(query_starts, tile, tokens, sequences, PLAN.tokens)
    start, end = span_of(query_starts, sequence, tokens)
    first = start if query_starts is None else start + (tile - start // PLAN.tokens - sequence) * PLAN.tokens
    if (first >= start) & (first < end):
        slot = tl.load(read_slots + sequence)
        last = first + 1 if query_starts is None else tl.minimum(first + PLAN.tokens, end)
        inputs = Inputs(qkv.base, qkv.stride, history.base, history.stride, start, slot, is_slot(slot, slots))
        if head < LAYER.key_heads:
            _mix_pair(inputs, convolution, gates, mixed, first, last, head, LAYER, PLAN)
            both = tl.arange(0, 2 * LAYER.key_width)[None, :]
            within = both % LAYER.key_width
            paired = (both // LAYER.key_width * LAYER.key_heads + head) * LAYER.key_size + within
            if LAYER.width > 1 and first == start:
                real = below(within, LAYER.key_size, LAYER.key_width)
                keep_history(inputs, write_slots, end, slots, paired, real, LAYER, query_starts is None)
        else:
            columns = tl.arange(0, LAYER.value_width)[None, :]
            place = (head - LAYER.key_heads) * LAYER.value_size + columns
            channels = 2 * LAYER.key_heads * LAYER.key_size + place
            inside = below(columns, LAYER.value_size, LAYER.value_width)
            taps, window = opened(inputs, convolution, first, channels, inside, LAYER)
            for token in tl.range(first, last, num_stages=PLAN.stages):
                row = tl.cast(token, tl.int64)
                window, value = slid(inputs, taps, window, row, channels, inside)
                tl.store(mixed.value + row * (LAYER.value_heads * LAYER.value_size) + place, value, inside)
            if LAYER.width > 1 and first == start:
                keep_history(inputs, write_slots, end, slots, channels, inside, LAYER, query_starts is None)


@triton.jit
def _owner(
    query_starts: tl.tensor, tile: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The sequence that a tile may belong to. Sequence i's tiles are numbered from `start // TILE + i`."""
    owner = 0
    for first in range(1, sequences, _SEARCHED):
        later = first + tl.arange(0, _SEARCHED)
        starts = clamped(tl.load(query_starts + later, later < sequences), tokens)
        owner += tl.sum(((later < sequences) & (starts // TILE + later <= tile)).to(tl.int32))
    return owner


@triton.jit
def _mix_pair(
    inputs: Inputs,
    convolution: tl.tensor,
    gates: Gates,
    mixed: Mixed,
    first: tl.tensor,
    last: tl.tensor,
    head: tl.tensor,
    LAYER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Store a key head's queries and keys, and the factors of its value heads."""
    members = tl.arange(0, triton.next_power_of_2(LAYER.group))[None, :]
    heads = members * LAYER.key_heads + head if LAYER.tiled_heads else head * LAYER.group + members
    rows, is_member = first.to(tl.int64) + tl.arange(0, PLAN.tokens)[:, None], members < LAYER.group
    wanted = (rows < last) & is_member
    step = tl.load(gates.step + rows * gates.step_stride + heads, wanted).to(tl.float32)
    strength = tl.load(gates.strength + rows * gates.strength_stride + heads, wanted).to(tl.float32)
    rate, step_bias = tl.load(gates.decay + heads, is_member), tl.load(gates.step_bias + heads, is_member)

    columns = tl.arange(0, LAYER.key_width)[None, :]
    of_query, inside = head * LAYER.key_size + columns, below(columns, LAYER.key_size, LAYER.key_width)
    of_key = of_query + LAYER.key_heads * LAYER.key_size
    query_taps, queries = opened(inputs, convolution, first, of_query, inside, LAYER)
    key_taps, keys = opened(inputs, convolution, first, of_key, inside, LAYER)
    for token in tl.range(first, last, num_stages=PLAN.stages):
        row = tl.cast(token, tl.int64)
        queries, query = slid(inputs, query_taps, queries, row, of_query, inside)
        keys, key = slid(inputs, key_taps, keys, row, of_key, inside)
        query_scale = tl.rsqrt(sum_neighbours(query * query) + _KEY_EPS) * LAYER.key_size**-0.5
        key_scale = tl.rsqrt(sum_neighbours(key * key) + _KEY_EPS)
        overlap = sum_neighbours(query * key) * query_scale * key_scale
        pair = mixed.pairs + (row * LAYER.key_heads + head) * (2 * LAYER.key_width) + columns
        tl.store(pair, query * query_scale)
        tl.store(pair + LAYER.key_width, key * key_scale)
        tl.store(mixed.factors + (row * LAYER.value_heads + heads) * FACTORS + OVERLAP, overlap, is_member)

    factors = mixed.factors + (rows * LAYER.value_heads + heads) * FACTORS
    tl.store(factors + DECAY, tl.exp(rate * _softplus(step + step_bias)), wanted)
    tl.store(factors + STRENGTH, sigmoid(strength), wanted)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A head with a long memory has a tiny step, so the logarithm is corrected for the rounding of its argument."""
    small = tl.exp(-tl.abs(x))
    rounded = 1.0 + small
    return tl.where(x > 0.0, x, 0.0) + tl.where(rounded == 1.0, small, tl.log(rounded) * (small / (rounded - 1.0)))
