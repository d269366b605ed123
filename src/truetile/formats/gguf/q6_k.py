"""Q6_K: 256 codes of 6 bits about a zero of 32, with a signed byte as the scale of each 16."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import nested


def _split(
    low: torch.Tensor, high: torch.Tensor, steps: torch.Tensor, shared: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return unpack(low, 4, 64) | unpack(high, 2, 32) << 4, steps, word(shared)


TYPE = Quantised(Format("Q6_K", 6, nested(16), zero=32), (128, 64, 16, 2), _split)
