"""The dense format: a plain [columns, depth] tensor with any strides, which is never copied."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from truetile.errors import InputError
from truetile.formats.language import has_far_strides, is_aligned, jit, prefetch_bytes, tile_pointers, tl
from truetile.formats.weight import Decoder, Weight
from truetile.runtime.checks import FLOATS, dtype_name, expect


class Strided(NamedTuple):
    """A matrix as a kernel sees it."""

    base: tl.tensor  # a torch tensor on the host
    row_stride: int
    column_stride: int


@dataclass(frozen=True)
class DenseDecoder(Decoder):
    far: bool = False


class Dense(Weight):
    def __init__(self, matrix: torch.Tensor) -> None:
        self.matrix = matrix
        self.shape, self.dtype, self.device = (matrix.shape[0], matrix.shape[1]), matrix.dtype, matrix.device

    @property
    def stored(self) -> Strided:
        return Strided(self.matrix, *self.matrix.stride())

    @property
    def decoder(self) -> Decoder:
        return _decoder(has_far_strides(self.matrix), is_aligned(self.matrix))

    def decode(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        return self.matrix if rows is None else self.matrix.index_select(0, rows)

    @property
    def plain(self) -> torch.Tensor:
        return self.matrix


def as_weight(name: str, weight: torch.Tensor | Weight, dtype: torch.dtype | None, device: torch.device) -> Weight:
    """Check an op's weight argument, and wrap a plain tensor. A `dtype` of None accepts any activation type."""
    if not isinstance(weight, Weight):
        expect(name, weight, ("rows", "columns"), dtype or FLOATS, device)
        return Dense(weight)
    if dtype not in (None, weight.dtype):
        raise InputError(f"{name} decodes to {dtype_name(weight.dtype)}: give it inputs of that type, not {dtype}")
    if weight.device != device:
        raise InputError(f"{name} is on {weight.device} and the other inputs are on {device}: use one device")
    return weight


@cache
def _decoder(far: bool, aligned: bool) -> DenseDecoder:
    return DenseDecoder(_tile, _prefetch if aligned else None, far)


@jit
def _tile(
    stored: Strided,
    first: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    DECODER: tl.constexpr,
) -> tl.tensor:
    inside = (tl.arange(0, COLUMNS) < (columns - first).to(tl.int32))[:, None]
    if RAGGED:
        inside &= (tl.arange(0, DEPTH) < depth - start)[None, :]
    return tl.load(tile_pointers(stored, first, start, COLUMNS, DEPTH, DECODER.far), inside, 0.0)


@jit
def _prefetch(
    stored: Strided,
    first: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    COLUMNS: tl.constexpr,
    DECODER: tl.constexpr,
) -> None:
    # A lane for each thread of the largest program: a shorter range would repeat across threads, with its requests.
    lanes = tl.arange(0, 256)
    wanted = (lanes < COLUMNS) & (first + lanes < columns)
    pointers = stored.base + (first + lanes) * stored.row_stride + start
    size = depth * (pointers.dtype.element_ty.primitive_bitwidth // 8)
    prefetch_bytes(pointers, tl.where(wanted, size, 0))
