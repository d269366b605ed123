"""Builds the work list on the device, from lengths that the host never reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from truetile.ops.attention.arguments import Sizes, revealed
from truetile.ops.attention.items import ENTRY, HEADER, WHOLE, visible_keys
from truetile.ops.attention.records import SPLIT_KEYS_A_QUERY
from truetile.ops.attention.segments import segment_of, segment_start
from truetile.runtime.primitives import await_inputs

MERGE = tl.constexpr(5)  # a split query's sequence, token, first slot, slots from one segment to the next, and segments
OWN = tl.constexpr(8)  # the sequences whose entries one program writes
_SCAN = tl.constexpr(256)
_AHEAD = tl.constexpr(2**30)  # above any span
_WRITE = tl.constexpr(16)
_KEYS_A_QUERY = tl.constexpr(SPLIT_KEYS_A_QUERY)
# Splitting costs about this part of a compute unit's share of the keys, and the time of so many keys more.
_SPLIT_COST, _SPLIT_KEYS = tl.constexpr(0.1), tl.constexpr(150.0)


class Lengths(NamedTuple):
    query_starts: Any
    query_lengths: Any
    key_starts: Any
    key_lengths: Any


class Sequences(NamedTuple):
    first_query: Any
    queries: Any
    first_key: Any
    keys: Any
    position: Any  # of the first query
    begin: Any
    span: Any  # how many keys its queries see between them
    tiles: Any


@triton.jit
def _extent(starts: tl.tensor, lengths: tl.tensor, ids: tl.tensor, live: tl.tensor, limit: tl.tensor) -> Any:
    """(first, count), cut to the `limit` that the tensor holds, so that no wrong length leads outside it."""
    first, count = ids * 0, ids * 0 + limit
    if starts is not None:
        first = tl.minimum(tl.maximum(tl.load(starts + ids, live, 0), 0), limit).to(tl.int32)
    if lengths is not None:
        count = tl.load(lengths + ids, live, 0)
    elif starts is not None:
        count = tl.maximum(tl.load(starts + ids + 1, live, 0), 0) - first
    return first, tl.where(live, tl.minimum(tl.maximum(count, 0), limit - first).to(tl.int32), 0)


@triton.jit
def _read(ids: tl.tensor, lengths: Lengths, sizes: Sizes, TRAITS: tl.constexpr, TOKENS: tl.constexpr) -> Sequences:
    live = ids < sizes.sequences
    first_query, queries = _extent(lengths.query_starts, lengths.query_lengths, ids, live, sizes.queries)
    first_key, keys = _extent(lengths.key_starts, lengths.key_lengths, ids, live, sizes.keys)
    position = ids * 0 if TRAITS.top_left else keys - queries
    begin, end = visible_keys(position, queries, keys, sizes, TRAITS)
    return Sequences(first_query, queries, first_key, keys, position, begin, end - begin, tl.cdiv(queries, TOKENS))


@triton.jit
def _parts(sequences: Sequences, share: tl.tensor, TRAITS: tl.constexpr, TOKENS: tl.constexpr) -> tl.tensor:
    """Into how many items each tile of a sequence goes: 1, or one for each segment.

    A tile is split when it is long beside a compute unit's share of all the work. A sequence of one tile is bound by
    memory and has few partials to write, so it splits sooner. One with many queries for its keys never does.
    """
    first = segment_of(sequences.begin, TRAITS)
    segments = segment_of(sequences.begin + sequences.span - 1, TRAITS) - first + 1
    too_long = sequences.span > share * tl.where(sequences.tiles == 1, 0.5, 1.5)
    few_queries = (sequences.queries > 0) & (sequences.queries <= sequences.span // _KEYS_A_QUERY)
    return tl.where(too_long & few_queries, segments, 1)


@triton.jit
def _rank(sequences: Sequences, parts: tl.tensor) -> tl.tensor:
    """Higher ranks come first: sequences of several tiles, then those of one, and then the split ones."""
    return tl.where(parts > 1, -1, tl.where(sequences.tiles > 1, _AHEAD + sequences.span, sequences.span))


@triton.jit
def _fair_share(
    lengths: Lengths,
    sizes: Sizes,
    units: tl.tensor,
    slots: tl.tensor,
    TRAITS: tl.constexpr,
    TOKENS: tl.constexpr,
    PACE: tl.constexpr,
) -> tl.tensor:
    """The keys that each compute unit must get through, raised until the splits that follow from it pay and fit."""
    total = tl.zeros((_SCAN,), tl.float32)
    longest, live = total, tl.zeros((_SCAN,), tl.int32)
    for start in range(0, sizes.sequences, _SCAN):
        some = _read(start + tl.arange(0, _SCAN), lengths, sizes, TRAITS, TOKENS)
        keys = some.tiles.to(tl.float32) * some.span
        total, live = total + keys, live + (keys > 0).to(tl.int32)
        longest = tl.maximum(longest, tl.where(some.tiles > 1, _AHEAD, keys))  # a prompt's tiles are never even
    share = tl.maximum(tl.sum(total) * sizes.head_blocks / units, 1.0)
    if PACE > 0:
        items = tl.maximum(tl.sum(live), 1) * sizes.head_blocks
        if _idle_keys(share, tl.max(longest), items, units, PACE) <= _SPLIT_COST * share + _SPLIT_KEYS:
            share = tl.maximum(share, 2.0 * tl.max(longest))
    while _slots_wanted(lengths, sizes, share, TRAITS, TOKENS) > slots:
        share *= 2.0
    return share


@triton.jit
def _idle_keys(share: tl.tensor, longest: tl.tensor, items: tl.tensor, units: tl.tensor, PACE: tl.constexpr) -> Any:
    """How long memory would idle if no decode were split, in the time that a key takes on a busy chip.

    A compute unit alone takes PACE of that time, so PACE of the units keep memory busy. It idles while the longest
    item ends, and in a last round with fewer than those.
    """
    mean, last_round = share * units / items, ((items - 1) % units + 1) / units
    return PACE * (longest - mean) + tl.maximum(PACE - last_round, 0.0) * mean


@triton.jit
def _slots_wanted(
    lengths: Lengths, sizes: Sizes, share: tl.tensor, TRAITS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    wanted = tl.zeros((_SCAN,), tl.int64)
    for start in range(0, sizes.sequences, _SCAN):
        some = _read(start + tl.arange(0, _SCAN), lengths, sizes, TRAITS, TOKENS)
        parts = _parts(some, share, TRAITS, TOKENS)
        wanted += tl.where(parts > 1, some.queries.to(tl.int64) * parts, 0)
    return tl.sum(wanted)


@triton.jit(
    do_not_specialize=["units", "slots", "room"],
    do_not_specialize_on_alignment=["query_starts", "query_lengths", "key_starts", "key_lengths"],
)
def list_work(
    work: tl.tensor,
    merges: tl.tensor,
    query_starts: tl.tensor,
    query_lengths: tl.tensor,
    key_starts: tl.tensor,
    key_lengths: tl.tensor,
    disguised: Sizes,
    units: tl.tensor,
    slots: tl.tensor,
    room: tl.tensor,
    TRAITS: tl.constexpr,
    TOKENS: tl.constexpr,
    PACE: tl.constexpr,
) -> None:
    """One program writes the entries of OWN sequences. It finds their place from all lengths, and waits for none.

    Whole sequences come first, the longest in front and each from its last tile back. The segments of split ones, which
    are short, fill in at the end. In a paged batch, the tiles of prompts alternate with those of decodes, since the
    first wait on the matrix unit and the second on memory.

    `room` is how many entries the list holds, and `merges` is None if nothing may split. A PACE of 0 is unknown.
    """
    await_inputs()
    sizes, lengths = revealed(disguised), Lengths(query_starts, query_lengths, key_starts, key_lengths)
    ids = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own = _read(ids, lengths, sizes, TRAITS, TOKENS)
    parts = tl.full((OWN,), 1, tl.int32)
    if merges is not None:
        share = _fair_share(lengths, sizes, units, slots, TRAITS, TOKENS, PACE)
        parts = _parts(own, share, TRAITS, TOKENS)
    rank = own.span if merges is None else _rank(own, parts)

    first_entry, first_slot, first_merge = ids * 0, ids * 0, ids * 0
    SCAN: tl.constexpr = 4 * _SCAN if merges is None else _SCAN
    entries = tl.zeros((SCAN,), tl.int32)
    merged, prompts = entries, entries
    for start in range(0, sizes.sequences, SCAN):
        other_ids = start + tl.arange(0, SCAN)
        other = _read(other_ids, lengths, sizes, TRAITS, TOKENS)
        other_parts, other_rank = tl.full((SCAN,), 1, tl.int32), other.span
        if merges is not None:
            other_parts = _parts(other, share, TRAITS, TOKENS)
            other_rank = _rank(other, other_parts)
            prompts += tl.where(other_rank >= _AHEAD, other.tiles, 0)
        other_rank = other_rank[None, :]
        ahead = (other_rank > rank[:, None]) | ((other_rank == rank[:, None]) & (other_ids[None, :] < ids[:, None]))
        first_entry += tl.sum(tl.where(ahead, (other.tiles * other_parts)[None, :], 0), 1)
        entries += other.tiles * other_parts
        if merges is not None:
            split_queries = tl.where(other_parts > 1, other.queries, 0)
            first_slot += tl.sum(tl.where(ahead, (split_queries * other_parts)[None, :], 0), 1)
            first_merge += tl.sum(tl.where(ahead, split_queries[None, :], 0), 1)
            merged += split_queries
    count = tl.sum(entries)
    leading = count if merges is None else tl.sum(prompts)
    if tl.program_id(0) == 0:
        tl.store(work, tl.minimum(count, room))
        tl.store(work + 1, tl.sum(merged))

    ids, parts, first_slot = ids[:, None], parts[:, None], first_slot[:, None]
    own = Sequences(*[field[:, None] for field in own])
    _write_entries(
        work, room, (leading, count - leading), first_entry[:, None], first_slot, ids, own, parts, sizes, TRAITS, TOKENS
    )
    if merges is not None:
        _write_merges(merges + first_merge[:, None] * MERGE, first_slot, ids, own, parts)


@triton.jit
def _write_entries(
    work: tl.tensor,
    room: tl.tensor,
    counts: tl.tuple,
    first_entry: tl.tensor,
    first_slot: tl.tensor,
    ids: tl.tensor,
    own: Sequences,
    parts: tl.tensor,
    sizes: Sizes,
    TRAITS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """`counts` are those of the leading entries and of the others, which alternate while both last."""
    leading, others = counts
    for start in range(0, tl.max(own.tiles * parts), _WRITE):
        backwards = start + tl.arange(0, _WRITE)[None, :]
        nth = own.tiles * parts - 1 - backwards
        part, token = nth // tl.maximum(own.tiles, 1), nth % tl.maximum(own.tiles, 1) * TOKENS
        queries, position = tl.minimum(own.queries - token, TOKENS), own.position + token
        begin, end = visible_keys(position, queries, own.keys, sizes, TRAITS)
        segment = segment_of(own.begin, TRAITS) + part
        begin = tl.where(parts > 1, tl.maximum(begin, segment_start(segment, TRAITS)), begin)
        end = tl.where(parts > 1, tl.maximum(tl.minimum(end, segment_start(segment + 1, TRAITS)), begin), end)
        slot = tl.where(parts > 1, first_slot + part * own.queries + token, WHOLE)
        fields = (ids, own.first_query + token, queries, position, own.first_key, begin, end, slot)
        entry = first_entry + backwards
        later = entry - leading
        entry = tl.where(later < 0, entry + tl.minimum(entry, others), later + tl.minimum(later + 1, leading))
        for field in tl.static_range(ENTRY):
            tl.store(work + HEADER + entry * ENTRY + field, fields[field], (nth >= 0) & (entry >= 0) & (entry < room))


@triton.jit
def _write_merges(merges: tl.tensor, first_slot: tl.tensor, ids: tl.tensor, own: Sequences, parts: tl.tensor) -> None:
    queries = tl.where(parts > 1, own.queries, 0)
    for start in range(0, tl.max(queries), _WRITE):
        token = start + tl.arange(0, _WRITE)[None, :]
        fields = (ids, own.first_query + token, first_slot + token, own.queries, parts)
        for field in tl.static_range(MERGE):
            tl.store(merges + token * MERGE + field, fields[field], token < queries)
