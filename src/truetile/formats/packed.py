"""A quantised matrix in slabs, of any format."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from truetile.errors import InputError, UnsupportedError
from truetile.formats.format import Format
from truetile.formats.language import tl
from truetile.formats.slabs import BAND_ROWS
from truetile.formats.tiles import SlabDecoder, decoder_of
from truetile.formats.weight import Weight
from truetile.runtime.checks import FLOATS, dtype_name

_DEEPEST = 2**28  # an offset within a band is 32-bit

# How many weights are repacked or decoded at a time. A CPU's slice stays in its cache, and a GPU's hides the launches.
_CPU_SLICE, _GPU_SLICE = 2**18, 2**23

# Decoding costs a CPU far more than a product with one row does, so it keeps this much of what it has decoded.
KEPT_BYTES = 4 * 2**30
_kept = WeakIdKeyDictionary()  # by a matrix's words, since a layer or a compiled graph wraps them anew at each call
_keeping = threading.Lock()


class Slabs(NamedTuple):
    """A packed matrix as a kernel sees it."""

    words: tl.tensor  # a torch tensor on the host
    band_stride: int


class Packed(Weight):
    """A matrix of `format`. A new one holds zeros, unless it is given the `words` of another."""

    def __init__(
        self,
        format: Format,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        words: torch.Tensor | None = None,
    ) -> None:
        check_activation_type(dtype)
        if shape[1] % format.block:
            raise InputError(
                f"the depth of a {format.name} matrix must be a multiple of {format.block}, not {shape[1]}"
            )
        if shape[1] > _DEEPEST:
            raise UnsupportedError(f"a {format.name} matrix of depth {shape[1]} is too deep: keep it within 2^28")
        self.narrow = words is None  # `Format.rounds_alike` holds of every row written so far
        if words is None:
            words = torch.zeros(format.layout.shape(*shape), dtype=torch.int32, device=device)
        elif (words.shape, words.dtype, words.is_contiguous()) != (format.layout.shape(*shape), torch.int32, True):
            raise InputError(f"words are not those of a {format.name} matrix of shape {shape}: pass them unchanged")
        self.words, self._name = words, f"{format.name}, {shape[0]} x {shape[1]}"
        self.format, self.shape, self.dtype, self.device = format, shape, dtype, self.words.device

    @property
    def label(self) -> str:
        """What must be known besides the words. `labels.py` reads it."""
        return self._name + (", narrow" if self.narrow else ", wide")

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    @property
    def stored(self) -> Slabs:
        return Slabs(self.words, self.words.shape[1] * self.words.shape[2])

    @property
    def decoder(self) -> SlabDecoder:
        return decoder_of(self.format, self.dtype, self.narrow)

    def fill(self, split: Callable[[slice], Sequence[torch.Tensor]]) -> Packed:
        """Write every row, a slice at a time. `split` gives those rows' unsigned codes, and then their scale fields."""
        forget_decoded(self.words)
        narrow: torch.Tensor | bool = True
        scaled: torch.Tensor | bool = False
        for part, rows in self._slices(torch.arange(self.shape[0], device=self.device)):
            codes, *scales = split(part)
            self.format.layout.write(self.words, rows, codes, *scales)
            narrow = narrow & self.format.rounds_alike(self.dtype, *scales)
            scaled = scaled | scales[-1].any()
        # Zeros may stand in for words that are copied in later, whose subnormal arithmetic could overflow.
        self.narrow = bool(narrow and (self.format.magnitudes is None or scaled))
        return self

    def place(self, first: int, part: Packed) -> None:
        """Copy a matrix of the same format and depth to the rows from `first` on."""
        forget_decoded(self.words)
        if first % BAND_ROWS == 0 and part.shape[0] % BAND_ROWS == 0:
            self.words[first // BAND_ROWS :][: len(part.words)] = part.words
        else:
            for _, rows in self._slices(torch.arange(part.shape[0], device=self.device)):
                self.format.layout.copy(part.words, rows, self.words, rows + first)
        self.narrow &= part.narrow

    def decode(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        whole = _kept.get(self.words)
        if whole is None or whole.dtype is not self.dtype:
            size = self.shape[0] * self.shape[1] * self.dtype.itemsize
            with _keeping:
                keep = self.device.type == "cpu" and size + sum(kept.nbytes for kept in _kept.values()) <= KEPT_BYTES
            if rows is not None and not keep:
                return self._decode(rows)
            whole = self._decode(torch.arange(self.shape[0], device=self.device))
            if keep:
                with _keeping:
                    _kept[self.words] = whole
        return whole if rows is None else whole.index_select(0, rows)

    def _decode(self, rows: torch.Tensor) -> torch.Tensor:
        result = torch.empty(len(rows), self.shape[1], dtype=self.dtype, device=self.device)
        for part, listed in self._slices(rows):
            result[part] = self.format.decode(*self.format.layout.read(self.words, listed, self.shape[1]))
        return result

    def _slices(self, rows: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        return ((part, rows[part]) for part in row_slices(len(rows), self.shape[1], self.device))


def forget_decoded(words: torch.Tensor) -> None:
    """Call this when a matrix's words change."""
    with _keeping:
        _kept.pop(words, None)


def row_slices(rows: int, depth: int, device: torch.device) -> Iterator[slice]:
    """The rows in runs that bound the memory of whatever is done to them. A matrix with no depth has none."""
    if depth:
        step = max((_CPU_SLICE if device.type == "cpu" else _GPU_SLICE) // depth, 1)
        yield from (slice(start, start + step) for start in range(0, rows, step))


def check_activation_type(dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise InputError(f"dtype must be {' or '.join(map(dtype_name, FLOATS))}, and is {dtype}")
