"""IQ4_NL: 32 codes of 4 bits, which stand for unevenly spaced levels, and a scale."""

from __future__ import annotations

import torch

from truetile.formats.format import Format, Levels
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.language import jit, tl
from truetile.formats.scalings import single


@jit
def _levels(pairs: tl.tensor) -> tl.tensor:
    """The table lies in four constants, a signed byte for each level."""
    codes = tl.join(pairs, pairs >> 16)
    odd_word = (codes & 4) != 0
    lower, upper = tl.where(odd_word, -0x09152231, -0x4052677F), tl.where(odd_word, 0x71594535, 0x26190D01)
    return (tl.where((codes & 8) != 0, upper, lower) >> ((codes & 3) << 3)).to(tl.int8).to(tl.float32)


def _split(scale: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 16), word(scale)


LEVELS = Levels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113), _levels)
TYPE = Quantised(Format("IQ4_NL", 4, single(32), levels=LEVELS), (2, 16), _split)
