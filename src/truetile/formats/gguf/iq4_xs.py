"""IQ4_XS: 256 codes with the levels of IQ4_NL, and a scale of 6 bits for each 32."""

import torch

from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.gguf.iq4_nl import LEVELS
from truetile.formats.scalings import nested


def _split(
    shared: torch.Tensor, high: torch.Tensor, low: torch.Tensor, codes: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    biased = unpack(low, 4, 1) | unpack(high, 2, 1) << 4
    return unpack(codes, 4, 16), biased - 32, word(shared)


TYPE = Quantised(Format("IQ4_XS", 4, nested(32), levels=LEVELS), (2, 2, 4, 128), _split)
