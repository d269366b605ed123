"""Q4_K: 256 codes of 4 bits, with a scale and a minimum of 6 bits for each 32."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.scalings import nested_affine

_SCALING = nested_affine(32, 8)


def widen_steps(steps: torch.Tensor) -> torch.Tensor:
    """Twelve bytes as eight entries, each a scale in its low byte and a minimum in the next."""
    scales, minimums, rest = steps.int().split(4, 1)
    late_scales, late_minimums = rest & 15 | scales >> 6 << 4, rest >> 4 | minimums >> 6 << 4
    return torch.cat((scales & 63 | (minimums & 63) << 8, late_scales | late_minimums << 8), 1)


def _split(shared: torch.Tensor, steps: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 32), widen_steps(steps), word(shared)


def _magnitudes(steps: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """A step of zero counts as one, since the shared unit is scaled before it."""
    return _SCALING.reference(steps | 1, shared)[0]


TYPE = Quantised(Format("Q4_K", 4, _SCALING, magnitudes=_magnitudes), (4, 12, 128), _split)
