"""The decoder of every packed format: which words a tile needs, and where its weights go."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from truetile.formats.expansion import expand, field_count, field_of, nvidia_generation
from truetile.formats.format import Format
from truetile.formats.language import constexpr_function, jit, prefetch_bytes, tl
from truetile.formats.slabs import Layout
from truetile.formats.weight import Decoder
from truetile.runtime.checks import dtype_name


@dataclass(frozen=True, kw_only=True)
class SlabDecoder(Decoder):
    layout: Layout
    planes: int
    scaling: Any = field(repr=False, compare=False)
    levels: Any = field(repr=False, compare=False)
    zero: int
    exact: bool
    narrow: bool
    dtype: Any


@cache
def decoder_of(format: Format, dtype: torch.dtype, narrow: bool) -> SlabDecoder:
    return SlabDecoder(
        _tile,
        _prefetch,
        layout=format.layout,
        planes=len(format.layout.planes),
        scaling=format.scaling.device,
        levels=format.levels and format.levels.device,
        zero=format.zero,
        exact=format.scaling.exact,
        narrow=narrow,
        dtype=getattr(tl, dtype_name(dtype)),
    )


@constexpr_function
def _offset_of(decoder: Any, index: int) -> int:
    return decoder.layout.offsets[index]


@jit
def run_pointers(
    stored: tl.tuple, rows: tl.tensor, starts: tl.tensor, INDEX: tl.constexpr, DECODER: tl.constexpr
) -> tl.tensor:
    """The first word of a field, for each 64-bit row, in the run that holds each depth."""
    FIELD: tl.constexpr = field_of(DECODER, INDEX)
    RECORD: tl.constexpr = DECODER.layout.record_depth
    origins = stored.words + (rows >> 4) * stored.band_stride + (rows & 15) * FIELD.row_words
    starts = tl.cast(starts, tl.uint32)
    records = (starts // RECORD).to(tl.int64) * _offset_of(DECODER, -1) + _offset_of(DECODER, INDEX)
    return origins + (records + starts % RECORD // FIELD.run_depth * (16 * FIELD.row_words))


@jit
def _tile(
    stored: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    DECODER: tl.constexpr,
) -> tl.tensor:
    SLABS: tl.constexpr = (DEPTH + 127) // 128
    PAIRS: tl.constexpr = DEPTH // SLABS // 8
    GROUP: tl.constexpr = 8 if COLUMNS >= 16 else COLUMNS
    HALVES: tl.constexpr = 2 if COLUMNS >= 16 else 1
    BANDS: tl.constexpr = COLUMNS // GROUP // HALVES
    # Threads, then warps, then registers take the rows of a load in turn. In this order they meet the rows that the
    # matrix instruction expects of them: a warp has a band, and a thread has two rows of it that are eight apart.
    index = tl.arange(0, SLABS * COLUMNS)[:, None, None]
    down = index % GROUP + index // GROUP % BANDS * 16 + index // (GROUP * BANDS) % HALVES * 8
    starts = start + index // COLUMNS * 128
    inside = down < (columns - first).to(tl.int32)
    if RAGGED:
        inside &= starts < depth
    words = ()
    for each in tl.static_range(field_count(DECODER)):
        pointers = run_pointers(stored, first + down, starts, each, DECODER)
        words += (_load(pointers, inside, start, PAIRS * 8, field_of(DECODER, each)),)  # type: ignore[assignment]
    weights = tl.reshape(expand(words, PAIRS, DECODER), (SLABS, HALVES, BANDS, GROUP, 4, PAIRS, 2))
    weights = tl.reshape(tl.permute(weights, (2, 1, 3, 0, 5, 4, 6)), (COLUMNS, DEPTH))
    if nvidia_generation() > 0 and DECODER.dtype != tl.float32 and COLUMNS >= 16:
        # Given an operand that it can trace back to a join, Triton permutes the depth of an mma.sync, and so its sum.
        weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], DECODER.dtype, False, 2)
    return weights


@jit
def _load(
    pointers: tl.tensor, inside: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, FIELD: tl.constexpr
) -> tl.tensor:
    """A field's words for DEPTH weights, at most a slab, as [rows, 4, words] with the first entry lowest."""
    WORDS: tl.constexpr = (DEPTH + FIELD.word_depth - 1) // FIELD.word_depth
    if DEPTH < 128 and FIELD.run_words > 1:
        pointers += tl.cast(start, tl.uint32) % 128 // (WORDS * FIELD.word_depth) * WORDS
    pointers += tl.arange(0, FIELD.lanes)[None, :, None] * FIELD.run_words + tl.arange(0, WORDS)[None, None, :]
    words = tl.load(pointers, inside, 0)
    if DEPTH < FIELD.word_depth and FIELD.capacity > 1:
        words >>= start % FIELD.word_depth // FIELD.span * FIELD.bits
    return tl.broadcast_to(words, (words.shape[0], 4, WORDS))


@jit
def _prefetch(
    stored: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    RECORD: tl.constexpr = DECODER.layout.record_depth
    # A lane for each thread of the largest program: a shorter range would repeat across threads, with its requests.
    bands = (first >> 4) + tl.arange(0, 256)
    wanted = (bands * 16 < tl.minimum(first + COLUMNS, columns)) & (depth > 0)
    skipped = tl.cast(start // RECORD, tl.int64) * _offset_of(DECODER, -1)
    size = (tl.cdiv(start + depth, RECORD) - start // RECORD) * (4 * _offset_of(DECODER, -1))
    prefetch_bytes(stored.words + bands * stored.band_stride + skipped, tl.where(wanted, size, 0))
