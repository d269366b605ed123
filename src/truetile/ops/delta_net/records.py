"""The kernels' grouped arguments, and the addressing that they share."""

from typing import NamedTuple

import triton
import triton.language as tl

# Each step passes other views of these, and no step may need a new binary.
STEP_INTEGERS = ["tokens", "sequences", "slots"]
STEP_INDICES = ["read_slots", "write_slots", "query_starts"]

# A token's factors for one value head: the state's decay, the update's strength, and its query times its key.
DECAY, STRENGTH, OVERLAP, FACTORS = (tl.constexpr(index) for index in (0, 1, 2, 4))


class Rows(NamedTuple):
    """A tensor that is contiguous after its first axis."""

    base: tl.tensor
    stride: tl.tensor


class Mixed(NamedTuple):
    """What the convolution leaves for the recurrence, in contiguous float32."""

    pairs: tl.tensor  # [tokens, key_heads, 2, key_width]: the query and the key, padded with zeros
    value: tl.tensor  # [tokens, value_heads, value_size]
    factors: tl.tensor  # [tokens, value_heads, FACTORS]


class Norm(NamedTuple):
    """The gated RMSNorm's inputs, and where its result goes."""

    weight: tl.tensor
    eps: tl.tensor
    gate: tl.tensor
    gate_stride: tl.tensor
    out: tl.tensor
    out_stride: tl.tensor


@triton.jit
def row_of(rows: Rows, index: tl.tensor) -> tl.tensor:
    return rows.base + index.to(tl.int64) * rows.stride


@triton.jit
def clamped(start: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(start, 0), tokens).to(tl.int32)


@triton.jit
def span_of(query_starts: tl.tensor | None, sequence: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's first row and the one after its last."""
    if query_starts is None:
        start, end = sequence, sequence + 1
    else:
        start = clamped(tl.load(query_starts + sequence), tokens)
        end = clamped(tl.load(query_starts + sequence + 1), tokens)
    return start, end


@triton.jit
def is_slot(slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slots)


@triton.jit
def key_head_of(head: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    return head % LAYER.key_heads if LAYER.tiled_heads else head // LAYER.group


@triton.jit
def below(indices: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Whether indices lie below SIZE. The compiler is told that all do if tiles of TILE fit it exactly."""
    return (indices < SIZE) | (SIZE % TILE == 0)


@triton.jit
def columns_of(tile: tl.tensor) -> tl.tuple:
    """Each column of a matrix, as a matrix of one column."""
    parts: tl.tuple = (tile,)
    for _ in tl.static_range(8):
        if parts[0].shape[1] > 1:
            evens: tl.tuple = ()
            odds: tl.tuple = ()
            for index in tl.static_range(len(parts)):
                even, odd = tl.split(tl.reshape(parts[index], (tile.shape[0], parts[0].shape[1] // 2, 2)))
                evens, odds = evens + (even,), odds + (odd,)
            parts = evens + odds
    return parts
