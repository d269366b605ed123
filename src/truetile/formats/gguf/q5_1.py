"""Q5_1: 32 codes of 5 bits, a scale and an offset."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import affine


def _split(scales: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(low, 4, 16) | unpack(high, 1, 1) << 4, word(scales)


TYPE = Quantised(Format("Q5_1", 5, affine(32, torch.float16)), (4, 4, 16), _split)
