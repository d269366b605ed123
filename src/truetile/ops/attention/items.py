"""An item is what one program does in one go: a tile of queries against a range of keys.

Where lengths live on the device, items come from the work list. In a dense batch they follow from their index.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.attention.arguments import Sizes

# A work list is int32: a header of (entries, merges), then each entry as the first fields of an Item.
HEADER = tl.constexpr(8)
ENTRY = tl.constexpr(8)
WHOLE = tl.constexpr(-1)  # the slot of an item that sees all its keys, and so writes a finished result


class Item(NamedTuple):
    sequence: Any
    first_query: Any  # on q's token axis
    queries: Any
    position: Any  # of the first query, among the sequence's keys
    first_key: Any  # where the sequence's key 0 lies in its storage
    begin: Any  # the keys that some query of the tile may see
    end: Any
    slot: Any  # of the first query's partial result
    kv_head: Any
    first_member: Any  # of the KV head's group of query heads


class Places(NamedTuple):
    """For each row of a tile: its token, its query head, and whether it exists."""

    token: Any
    head: Any
    live: Any


@triton.jit
def visible_keys(
    position: tl.tensor, queries: tl.tensor, keys: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that a run of queries can see. Tiles outside it are never loaded."""
    begin, end = keys * 0, keys
    if TRAITS.right:
        end = tl.maximum(tl.minimum(end, position + queries + sizes.right), 0)
    if TRAITS.left:
        begin = tl.minimum(tl.maximum(position - sizes.left, 0), end)
    return begin, end


@triton.jit
def item_count(work: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr, PLAN: tl.constexpr) -> tl.tensor:
    entries = tl.load(work) if TRAITS.listed else sizes.sequences * tl.cdiv(sizes.queries, PLAN.tokens)
    return entries * sizes.head_blocks


@triton.jit
def locate(index: tl.tensor, work: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr, PLAN: tl.constexpr) -> Item:
    index = tl.cast(index, tl.int32)  # the interpreter's loops count in Python ints
    if TRAITS.listed:
        nth, block = _listed_tile(index, tl.load(work), sizes)
        entry = work + HEADER + nth * ENTRY
        sequence, first_query, queries, position, first_key, begin, end, slot = [
            tl.load(entry + field) for field in (0, 1, 2, 3, 4, 5, 6, 7)
        ]
    else:
        pair, first_query = _dense_tile(index, sizes, PLAN)
        sequence, block = pair // sizes.head_blocks, pair % sizes.head_blocks
        queries = tl.minimum(sizes.queries - first_query, PLAN.tokens)
        position = first_query if TRAITS.top_left else first_query + sizes.keys - sizes.queries
        begin, end = visible_keys(position, queries, sizes.keys, sizes, TRAITS)
        first_key, slot = index * 0, index * 0 + WHOLE
    blocks = tl.cdiv(sizes.group, PLAN.pack)
    kv_head, first_member = block // blocks, block % blocks * PLAN.pack
    return Item(sequence, first_query, queries, position, first_key, begin, end, slot, kv_head, first_member)


@triton.jit
def _listed_tile(index: tl.tensor, entries: tl.tensor, sizes: Sizes) -> tuple[tl.tensor, tl.tensor]:
    """An entry of the work list, and a head block.

    Each entry runs in all its heads before the next, unless their keys would overflow L2. Then a section of entries
    runs one head after another, except at the list's end, where the order by length matters more.
    """
    nth, block = index // sizes.head_blocks, index % sizes.head_blocks
    if sizes.section > 1:
        first = nth // sizes.section * sizes.section
        if first + 2 * sizes.section <= entries:
            within = index - first * sizes.head_blocks
            nth, block = first + within % sizes.section, within // sizes.section
    return nth, block


@triton.jit
def _dense_tile(index: tl.tensor, sizes: Sizes, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A (sequence, head block) pair and its tile's first query.

    Pairs run in sections whose keys fit in L2, and a section runs its last tiles first, since a causal mask makes those
    the longest. The short section comes first, so that the grid ends on a full supply of short tiles.
    """
    pairs, tiles = sizes.sequences * sizes.head_blocks, tl.cdiv(sizes.queries, PLAN.tokens)
    if PLAN.chiplets > 1:
        index = to_ranges(index, pairs * tiles, PLAN.chiplets)
    from_end = pairs * tiles - 1 - index
    later_pairs = from_end // (sizes.section * tiles) * sizes.section
    members, within = tl.minimum(sizes.section, pairs - later_pairs), from_end - later_pairs * tiles
    return pairs - 1 - later_pairs - within % members, within // members * PLAN.tokens


@triton.jit
def to_ranges(program: tl.tensor, programs: tl.tensor, chiplets: tl.tensor) -> tl.tensor:
    """Program p runs on chiplet p % chiplets. Renumber them so that each chiplet has one contiguous, balanced range."""
    chiplet = program % chiplets
    return chiplet * (programs // chiplets) + tl.minimum(chiplet, programs % chiplets) + program // chiplets


@triton.jit
def from_ranges(index: tl.tensor, programs: tl.tensor, chiplets: tl.tensor) -> tl.tensor:
    """The inverse of `to_ranges`: the program that takes an item."""
    short, longer = programs // chiplets, programs % chiplets
    chiplet = tl.where(index < longer * (short + 1), index // (short + 1), (index - longer) // tl.maximum(short, 1))
    return (index - chiplet * short - tl.minimum(chiplet, longer)) * chiplets + chiplet


@triton.jit
def rows_of(item: Item, rows: tl.tensor, sizes: Sizes, PLAN: tl.constexpr) -> Places:
    """Tokens count from the tile's first."""
    token, member = rows // PLAN.pack, item.first_member + rows % PLAN.pack
    return Places(token, item.kv_head * sizes.group + member, (token < item.queries) & (member < sizes.group))


@triton.jit
def hide(
    scores: tl.tensor, keys: tl.tensor, positions: tl.tensor, end: tl.tensor, sizes: Sizes, TRAITS: tl.constexpr
) -> tl.tensor:
    """Give -inf to each key that its row may not see, whatever its score was."""
    stop = tl.minimum(positions + sizes.right + 1, end)[:, None] if TRAITS.right else end
    if TRAITS.left:  # one unsigned comparison tests both ends
        first = (positions - sizes.left)[:, None]
        seen = (keys[None, :] - first).to(tl.uint32) < tl.maximum(stop - first, 0).to(tl.uint32)
    else:
        # In an NVIDIA accumulator, bits 1 and 2 of a column are its thread's. Without them each key is a constant.
        seen = (keys & ~6)[None, :] < stop - (keys & 6)[None, :]
    return tl.where(seen, scores, float("-inf"))
