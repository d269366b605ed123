"""Q3_K: 256 codes of 3 bits about a zero of 4, with a scale of 6 bits for each 16."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import nested


def _split(
    high: torch.Tensor, low: torch.Tensor, steps: torch.Tensor, shared: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    biased = unpack(steps[:, :8], 4, 8) | unpack(steps[:, 8:], 2, 4) << 4
    return unpack(low, 2, 32) | unpack(high, 1, 32) << 2, biased - 32, word(shared)


TYPE = Quantised(Format("Q3_K", 3, nested(16), zero=4), (32, 64, 12, 2), _split)
