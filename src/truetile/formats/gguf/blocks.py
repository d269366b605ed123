"""A GGUF type, and the helpers that take its blocks apart. Blocks are uint8 [count, bytes]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from truetile.formats.format import Format


@dataclass(frozen=True)
class Quantised:
    """`split` takes the parts of some blocks, whose sizes are `parts`, and gives their codes and scale fields."""

    format: Format
    parts: tuple[int, ...]
    split: Callable[..., Sequence[torch.Tensor]]

    @property
    def block(self) -> int:
        return self.format.block

    @property
    def block_bytes(self) -> int:
        return sum(self.parts)


@dataclass(frozen=True)
class Plain:
    dtype: torch.dtype
    block: int = 1

    @property
    def block_bytes(self) -> int:
        return self.dtype.itemsize


def unpack(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """The `bits`-bit numbers in `data`. Each run of bytes gives all its lowest bits, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (2**bits - 1)).flatten(1)


def word(data: torch.Tensor) -> torch.Tensor:
    """Up to four bytes, little-endian, as one int32 a block."""
    shifts = torch.arange(0, 8 * data.shape[1], 8, dtype=torch.int32, device=data.device)
    return (data.int() << shifts).sum(1, keepdim=True, dtype=torch.int32)
