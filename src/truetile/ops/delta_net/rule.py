"""The arithmetic of one token, which the portable kernel and the staged one share.

A tile of the state is a tuple with one tensor for each link of a strand. Each has the strands along three axes of two,
and the value columns along the others. A sum over an axis of two has one order, so no layout can change a bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from truetile.numerics import DELTA_RUN, DELTA_STRANDS
from truetile.ops.delta_net.records import Norm, Rows, is_slot, row_of
from truetile.ops.norm.kernels import inverse_rms, sum_squares

RUN, STRANDS = tl.constexpr(DELTA_RUN), tl.constexpr(DELTA_STRANDS)


class Tile(NamedTuple):
    """Where a program's part of the state lies in each slot."""

    head: tl.tensor
    strands: tl.tensor
    columns: tl.tensor
    inside: tl.tensor  # of the columns


@triton.constexpr_function
def first_row(link: int) -> int:
    """The key row of one link of the first strand. Each further strand's lies a run later."""
    return link // DELTA_RUN * DELTA_RUN * DELTA_STRANDS + link % DELTA_RUN


@triton.jit
def advance(
    state: tl.tuple,
    query: tl.tuple,
    key: tl.tuple,
    keyed: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    overlap: tl.tensor,
) -> tuple[tl.tuple, tl.tensor]:
    """The state after a token, and what its query recalls from that.

    `keyed` is `chains(state, key)`. The query too meets the state before the token, so that its sum does not wait for
    the key's.
    """
    change = tl.fma(_total(keyed, key), -decay, value) * strength
    recalled = tl.fma(change, overlap, _total(chains(state, query), query) * decay)
    after: tl.tuple = ()
    for link in tl.static_range(len(state)):
        after += (tl.fma(key[link], change, state[link] * decay),)
    return after, recalled


@triton.jit
def chains(state: tl.tuple, vector: tl.tuple) -> tl.tensor:
    """Each strand's share of the product of a vector and the state."""
    total = state[0] * vector[0]
    for link in tl.static_range(1, len(state)):
        total = tl.fma(state[link], vector[link], total)
    return total


@triton.jit
def _total(total: tl.tensor, vector: tl.tuple) -> tl.tensor:
    for axis in tl.static_range(len(total.shape) - 2, -1, -1):
        if vector[0].shape[axis] == 2:
            total = tl.sum(total, axis, keep_dims=True)
    return total


@triton.jit
def _first_link(table: Rows, slot: tl.tensor, tile: Tile, LAYER: tl.constexpr) -> tl.tensor:
    head = row_of(table, slot) + tile.head.to(tl.int64) * (LAYER.key_size * LAYER.value_size)
    return head + (tile.strands * (RUN * LAYER.value_size) + tile.columns)


@triton.jit
def _real(tile: Tile, wanted: tl.tensor, LINK: tl.constexpr, LAYER: tl.constexpr) -> tl.tensor:
    if LAYER.key_size < LAYER.key_width:
        wanted &= tile.strands * RUN < LAYER.key_size - first_row(LINK)
    return wanted


@triton.jit
def load_state(table: Rows, slot: tl.tensor, slots: tl.tensor, tile: Tile, LAYER: tl.constexpr) -> tl.tuple:
    first, wanted = _first_link(table, slot, tile, LAYER), tile.inside & is_slot(slot, slots)
    state: tl.tuple = ()
    for link in tl.static_range(tl.constexpr(LAYER.links)):
        state += (tl.load(first + first_row(link) * LAYER.value_size, _real(tile, wanted, link, LAYER), 0.0),)
    return state


@triton.jit
def store_state(
    table: Rows, slot: tl.tensor, slots: tl.tensor, tile: Tile, state: tl.tuple, LAYER: tl.constexpr
) -> None:
    if is_slot(slot, slots):
        first = _first_link(table, slot, tile, LAYER)
        for link in tl.static_range(len(state)):
            tl.store(first + first_row(link) * LAYER.value_size, state[link], _real(tile, tile.inside, link, LAYER))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """A squared inverse root is two instructions, and a division five or more."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def norm_factors(
    norm: Norm, rows: tl.tensor, head: tl.tensor, columns: tl.tensor, wanted: tl.tensor, LAYER: tl.constexpr
) -> tl.tensor:
    gate = tl.load(norm.gate + rows * norm.gate_stride + (head * LAYER.value_size + columns), wanted).to(tl.float32)
    return tl.load(norm.weight + columns, columns < LAYER.value_size) * (gate * sigmoid(gate))


@triton.jit
def normed(recalled: tl.tensor, factors: tl.tensor, norm: Norm, LAYER: tl.constexpr) -> tl.tensor:
    """Each row of `recalled` is one head, padded with zeros."""
    return recalled * inverse_rms(sum_squares(recalled), norm.eps, LAYER.value_size) * factors
