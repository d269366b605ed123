"""Q5_K: 256 codes of 5 bits, with the scales of Q4_K."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.gguf.q4_k import widen_steps
from truetile.formats.scalings import nested_affine


def _split(
    shared: torch.Tensor, steps: torch.Tensor, high: torch.Tensor, low: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return unpack(low, 4, 32) | unpack(high, 1, 32) << 4, widen_steps(steps), word(shared)


TYPE = Quantised(Format("Q5_K", 5, nested_affine(32, 8)), (4, 12, 32, 128), _split)
