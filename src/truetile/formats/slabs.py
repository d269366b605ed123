"""Slabs: how a quantised matrix lies in memory, and how PyTorch writes and reads one.

A matrix is cut into bands of 16 rows, and a band into records along the depth. A record holds each field in turn, as
int32 words indexed [run, row, lane, word]. A field is a bit plane of the codes, or an array of scales.

A plane has four lanes. Lane t holds depths 8p + 2t and 8p + 2t + 1, for p = 0, 1, ..., in the low and high halves of
its words. That is what one thread gives to NVIDIA's matrix instructions, so a thread loads its own codes and no others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import functional

from truetile.planning import ceil_div

BAND_ROWS = 16
SLAB_DEPTH = 128
PAIR_SPAN = 8


@dataclass(frozen=True)
class Field:
    """Entries of `bits` bits, one for each `span` weights of a row, from a word's lowest bit up."""

    bits: int
    span: int
    lanes: int = 1

    @property
    def capacity(self) -> int:
        """The entries in a word. An entry of a plane is two codes."""
        return (32 if self.lanes == 1 else 16) // self.bits

    @property
    def mask(self) -> int:
        """The bits of a word's first entry, as an int32."""
        return -1 if self.bits == 32 else (2**self.bits - 1) * (1 if self.lanes == 1 else 0x10001)

    @property
    def word_depth(self) -> int:
        return self.capacity * self.span

    @property
    def run_depth(self) -> int:
        """The depth whose words lie together: a slab, unless one word reaches further."""
        return max(SLAB_DEPTH, self.word_depth)

    @property
    def run_words(self) -> int:
        """The words of one lane in a run."""
        return self.run_depth // self.word_depth

    @property
    def row_words(self) -> int:
        return self.lanes * self.run_words

    def pack(self, entries: torch.Tensor, depth: int) -> torch.Tensor:
        """Integers [rows, entries], or a plane's codes, as words [rows, runs, lanes, words], padded to `depth`."""
        halves = 1 if self.lanes == 1 else 2
        padded = functional.pad(entries, (0, depth // self.span * self.lanes * halves - entries.shape[1]))
        parts = padded.reshape(len(entries), depth // self.run_depth, self.run_words, self.capacity, self.lanes, halves)
        return (parts.int() << self._shifts(entries.device)).sum((3, 5), dtype=torch.int32).transpose(2, 3)

    def unpack(self, words: torch.Tensor, depth: int) -> torch.Tensor:
        """The inverse of `pack`, as int32, for the first `depth` weights."""
        entries = (words.transpose(2, 3)[:, :, :, None, :, None] >> self._shifts(words.device)).flatten(1)
        entries = entries[:, : depth // self.span if self.lanes == 1 else depth]
        return entries if self.bits == 32 else entries.bitwise_and_(2**self.bits - 1)

    def _shifts(self, device: torch.device) -> torch.Tensor:
        steps = torch.arange(self.capacity, dtype=torch.int32, device=device)[:, None, None] * self.bits
        return steps if self.lanes == 1 else steps + torch.arange(0, 32, 16, dtype=torch.int32, device=device)


@dataclass(frozen=True)
class Layout:
    """The fields of a format: the planes of codes of `bits` bits, lowest first, and then the scales."""

    bits: int
    scales: tuple[Field, ...]

    @cached_property
    def planes(self) -> tuple[Field, ...]:
        return tuple(Field(width, PAIR_SPAN, 4) for width in (8, 4, 2, 1) if self.bits & width)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return self.planes + self.scales

    @cached_property
    def record_depth(self) -> int:
        return max(field.run_depth for field in self.fields)

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where each field starts in a record, and then where the record ends, in words."""
        sizes = [self.record_depth // field.run_depth * BAND_ROWS * field.row_words for field in self.fields]
        return tuple(sum(sizes[:index]) for index in range(len(sizes) + 1))

    def shape(self, rows: int, depth: int) -> tuple[int, int, int]:
        """The bands, records and words of a matrix."""
        return ceil_div(rows, BAND_ROWS), ceil_div(depth, self.record_depth), self.offsets[-1]

    def write(self, words: torch.Tensor, rows: torch.Tensor, codes: torch.Tensor, *scales: torch.Tensor) -> None:
        """Store the unsigned codes and the scale fields of the rows that `rows` lists."""
        planes = []
        for plane in self.planes[:-1]:
            planes.append(codes & (2**plane.bits - 1))
            codes = codes >> plane.bits
        for field, view, entries in zip(self.fields, self._views(words), (*planes, codes, *scales), strict=True):
            packed = field.pack(entries, words.shape[1] * self.record_depth)
            view[rows // BAND_ROWS, rows % BAND_ROWS] = packed.unflatten(1, view.shape[2:4])

    def read(self, words: torch.Tensor, rows: torch.Tensor, depth: int) -> Sequence[torch.Tensor]:
        """The inverse of `write`: the codes, and then the scale fields."""
        codes, *rest = (
            field.unpack(view[rows // BAND_ROWS, rows % BAND_ROWS].flatten(1, 2), depth)
            for field, view in zip(self.fields, self._views(words), strict=True)
        )
        if len(self.planes) == 2:
            codes |= rest.pop(0) << self.planes[0].bits
        return codes, *rest

    def copy(self, source: torch.Tensor, rows: torch.Tensor, target: torch.Tensor, places: torch.Tensor) -> None:
        """Copy the listed rows of one matrix to `places` in another."""
        for old, new in zip(self._views(source), self._views(target), strict=True):
            new[places // BAND_ROWS, places % BAND_ROWS] = old[rows // BAND_ROWS, rows % BAND_ROWS]

    def _views(self, words: torch.Tensor) -> list[torch.Tensor]:
        """Each field as [band, row, record, run, lane, word]."""
        return [
            words[:, :, start:end].unflatten(2, (-1, BAND_ROWS, field.lanes, field.run_words)).movedim(3, 1)
            for field, start, end in zip(self.fields, self.offsets[:-1], self.offsets[1:], strict=True)
        ]
