"""Q8_0: 32 signed bytes and a scale."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, word
from truetile.formats.scalings import single


def _split(scale: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return codes ^ 128, word(scale)


TYPE = Quantised(Format("Q8_0", 8, single(32), zero=128), (2, 32), _split)
