"""Q4_0: 32 codes of 4 bits about a zero of 8, and a scale."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import single


def _split(scale: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 16), word(scale)


TYPE = Quantised(Format("Q4_0", 4, single(32), zero=8), (2, 16), _split)
