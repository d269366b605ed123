"""Q2_K: 256 codes of 2 bits, with a scale and a minimum of 4 bits for each 16."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import nested_affine


def _split(steps: torch.Tensor, codes: torch.Tensor, shared: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 2, 32), steps, word(shared)


TYPE = Quantised(Format("Q2_K", 2, nested_affine(16, 4)), (16, 64, 4), _split)
