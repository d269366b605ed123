"""MXFP4: 32 floats of 4 bits, and a power of two. As in GGUF, the levels are doubled and the scale is halved."""

from __future__ import annotations

import torch

from truetile.formats.format import Format, Levels, Scaling
from truetile.formats.gguf.blocks import Quantised, unpack
from truetile.formats.language import jit, spread, tl
from truetile.formats.slabs import Field


@jit
def _levels(words: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """A code is a float16 with most of its bits left out."""
    pairs = spread(words, PAIRS, 4)
    return (pairs & 0x70007) << 9 | (pairs & 0x80008) << 12


@jit
def _scales(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor]:
    exponents = fields[0]
    scales = tl.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23)
    return (scales.to(tl.float32, bitcast=True) * FACTOR,)


def _reference_scales(exponents: torch.Tensor) -> tuple[torch.Tensor]:
    return (torch.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23).view(torch.float32),)


def _split(exponent: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 16), exponent


_LEVELS = Levels((0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), _levels, factor=2.0**15)
_SCALING = Scaling((Field(8, 32),), _reference_scales, _scales)
TYPE = Quantised(Format("MXFP4", 4, _SCALING, levels=_LEVELS), (1, 16), _split)
