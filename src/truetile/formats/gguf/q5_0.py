"""Q5_0: 32 codes of 5 bits about a zero of 16, and a scale."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import single


def _split(scale: torch.Tensor, high: torch.Tensor, low: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(low, 4, 16) | unpack(high, 1, 1) << 4, word(scale)


TYPE = Quantised(Format("Q5_0", 5, single(32), zero=16), (2, 4, 16), _split)
