"""Q4_1: 32 codes of 4 bits, a scale and an offset."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import affine


def _split(scales: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 16), word(scales)


TYPE = Quantised(Format("Q4_1", 4, affine(32, torch.float16)), (4, 16), _split)
