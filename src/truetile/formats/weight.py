"""The seam between a weight format and the ops that read it. One that `Format` cannot state subclasses `Weight`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Decoder:
    """A format's device functions, as one compile-time argument. A subclass adds the constants that they need.

    `tile(stored, first, columns, start, depth, COLUMNS, DEPTH, RAGGED, DECODER)` returns the [COLUMNS, DEPTH] tile at
    (first, start) of a [columns, depth] matrix, in the activation type. It reads nothing outside the matrix and gives
    zeros there. `first` is 64-bit, and `start` is a multiple of DEPTH. Unless RAGGED is set, DEPTH divides `depth`.

    `prefetch(stored, first, columns, start, depth, COLUMNS, DECODER)`, if there is one, asks the L2 cache for `depth`
    elements of the same columns, from `start`. It runs while earlier kernels still do, so it must load nothing.
    """

    tile: Any = field(repr=False, compare=False)
    prefetch: Any = field(default=None, repr=False, compare=False)
    source: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        # The repr keys Triton's disk cache, so it must change whenever a device function does.
        functions = [function for function in vars(self).values() if callable(function)]
        keys = tuple(getattr(function, "cache_key", None) or str(id(function)) for function in functions)
        object.__setattr__(self, "source", keys)


class Weight(ABC):
    """A [columns, depth] matrix in some format: its stored tensors, its device decoder and its reference decode."""

    shape: tuple[int, int]
    dtype: torch.dtype  # the activation type, which each element is rounded to once
    device: torch.device

    @property
    @abstractmethod
    def stored(self) -> tuple[Any, ...]:
        """The tensors and integers that the decoder reads, as a named tuple."""

    @property
    @abstractmethod
    def decoder(self) -> Decoder:
        """The device functions that read `stored`."""

    @abstractmethod
    def decode(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        """The matrix in plain PyTorch, or those of its rows that `rows` lists, which are all in range."""

    @property
    def plain(self) -> torch.Tensor | None:
        """The matrix itself if it is stored undecoded, so that a copy engine can fetch tiles without the decoder."""
        return None
