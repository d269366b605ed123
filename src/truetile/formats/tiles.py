"""The decoder of every packed format: which words a tile needs, and where its weights go."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from truetile.formats.expansion import expand, field_count, field_of
from truetile.formats.format import INTEGER_FACTOR, Format
from truetile.formats.language import constexpr_function, jit, nvidia_generation, prefetch_bytes, tl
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
    factor: float
    exact: bool
    narrow: bool  # NVIDIA decodes in 16-bit arithmetic
    subnormal: bool  # or reads the codes as subnormal float32
    dtype: Any


@cache
def decoder_of(format: Format, dtype: torch.dtype, proved: bool) -> SlabDecoder:
    """`proved` is what `Format.rounds_alike` found of the matrix."""
    return SlabDecoder(
        _tile,
        _prefetch,
        layout=format.layout,
        planes=len(format.layout.planes),
        scaling=format.scaling.device,
        levels=format.levels and format.levels.device,
        zero=(format.levels or format).zero,
        factor=format.levels.factor if format.levels else INTEGER_FACTOR,
        exact=format.scaling.exact,
        narrow=proved and dtype is format.scaling.narrow_type,
        subnormal=proved and format.magnitudes is not None,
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
    within = starts // RECORD * _offset_of(DECODER, -1) + starts % RECORD // FIELD.run_depth * (16 * FIELD.row_words)
    return origins + _offset_of(DECODER, INDEX) + within.to(tl.int32)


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
    HALVES: tl.constexpr = 2 if COLUMNS >= 16 else 1
    BANDS: tl.constexpr = (COLUMNS + 15) // 16
    words = ()
    for index in tl.static_range(field_count(DECODER)):
        loaded = _load(stored, first, columns, start, depth, COLUMNS, DEPTH, RAGGED, index, DECODER)
        words += (loaded,)  # type: ignore[assignment]
    weights = tl.reshape(expand(words, PAIRS, DECODER), (SLABS, HALVES, BANDS, COLUMNS // BANDS // HALVES, 4, PAIRS, 2))
    weights = tl.reshape(tl.permute(weights, (2, 1, 3, 0, 5, 4, 6)), (COLUMNS, DEPTH))
    if nvidia_generation() > 0 and DECODER.dtype != tl.float32 and COLUMNS >= 16:
        if nvidia_generation() < 90 or nvidia_generation() >= 120 or COLUMNS < 64 or tl.extra.cuda.num_warps() < 4:
            # If Triton can trace an operand of mma.sync back to a join, it permutes the depth, and so the sum.
            # The trace ends at an impure statement. The wider instructions keep their order, and need none.
            weights = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [weights], DECODER.dtype, False, 2)
    return weights


@jit
def _load(
    stored: tl.tuple,
    first: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    INDEX: tl.constexpr,
    DECODER: tl.constexpr,
) -> tl.tensor:
    """A field's words for a tile, as [slab and row, lane, word], with the tile's first entry lowest."""
    FIELD: tl.constexpr = field_of(DECODER, INDEX)
    SLABS: tl.constexpr = (DEPTH + 127) // 128
    WORDS: tl.constexpr = (DEPTH // SLABS + FIELD.word_depth - 1) // FIELD.word_depth
    VECTOR: tl.constexpr = 4 if WORDS > 4 else WORDS
    BANDS: tl.constexpr = (COLUMNS + 15) // 16
    # A flat load is dealt to threads, then warps, then registers. In this order each thread gets what the matrix
    # instruction expects of it: a warp has a band, and a thread has one lane of two rows that are eight apart.
    index = tl.arange(0, SLABS * COLUMNS * 4 * WORDS)
    lane, row, part = index // VECTOR % 4, index // (4 * VECTOR) % COLUMNS, index // (4 * VECTOR * COLUMNS)
    down = row % 8 + row // 8 % BANDS * 16 + row // (8 * BANDS) * 8
    starts = start + part % SLABS * 128
    inside = down < (columns - first).to(tl.int32)
    if RAGGED:
        inside &= starts < depth
    across = lane * (FIELD.run_words if FIELD.lanes == 4 else 0) + part // SLABS * VECTOR + index % VECTOR
    if WORDS < FIELD.run_words:
        across += tl.cast(start, tl.uint32) % 128 // (WORDS * FIELD.word_depth) * WORDS
    words = tl.load(run_pointers(stored, first + down, starts, INDEX, DECODER) + across, inside, 0)
    if DEPTH < FIELD.word_depth and FIELD.capacity > 1:
        words >>= start % FIELD.word_depth // FIELD.span * FIELD.bits
    words = tl.permute(tl.reshape(words, (WORDS // VECTOR, SLABS * COLUMNS, 4, VECTOR)), (1, 2, 0, 3))
    return tl.reshape(words, (SLABS * COLUMNS, 4, WORDS))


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
