"""Decodes part of a packed weight into a plain matrix, for products with so many rows that decoding once pays."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.formats.weight import Weight
from truetile.planning import Plan, ceil_div
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs


@dataclass(frozen=True, kw_only=True)
class _Tile(Plan):
    columns: int = 32
    depth: int = 256


def unpack(arch: Arch, weight: Weight, first: int, plain: torch.Tensor) -> None:
    """Fill the contiguous matrix `plain` with the weight's rows from `first` on."""
    (columns, depth), tile = plain.shape, _Tile(warps=4)
    programs = ceil_div(columns, tile.columns) * ceil_div(depth, tile.depth)
    arguments = (weight.stored, plain, first, first + columns, depth, weight.decoder, depth % tile.depth != 0, tile)
    launch(unpack_tiles, programs, plain.device, arch, tile, *arguments)


@triton.jit(do_not_specialize=["first", "end"])
def unpack_tiles(
    stored: tl.tuple,
    plain: tl.tensor,
    first: int,
    end: int,
    depth: int,
    DECODER: tl.constexpr,
    RAGGED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program owns one tile of `plain`."""
    await_inputs()
    across = tl.cdiv(depth, TILE.depth)
    column, start = (tl.program_id(0) // across * TILE.columns).to(tl.int64), tl.program_id(0) % across * TILE.depth
    values = DECODER.tile(stored, first + column, end, start, depth, TILE.columns, TILE.depth, RAGGED, DECODER)
    down, along = (column + tl.arange(0, TILE.columns))[:, None], (start + tl.arange(0, TILE.depth))[None, :]
    tl.store(plain + down * depth + along, values, (down < end - first) & (along < depth))
