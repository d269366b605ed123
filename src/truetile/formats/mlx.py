"""MLX's affine formats: codes of 2 to 8 bits in one little-endian stream, with a scale and a bias for each group."""

from functools import cache
from numbers import Integral

import torch
from torch.nn import functional

from truetile.errors import InputError, UnsupportedError
from truetile.formats.format import Format
from truetile.formats.packed import Packed
from truetile.formats.scalings import affine
from truetile.runtime.autocast import without_autocast
from truetile.runtime.checks import FLOATS, dtype_name, expect

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)


@cache
def mlx_format(bits: int, group_size: int, scale_type: torch.dtype) -> Format:
    return Format(f"MLX{bits}_G{group_size} ({dtype_name(scale_type)})", bits, affine(group_size, scale_type))


@without_autocast
def from_mlx(
    weight: torch.Tensor, scales: torch.Tensor, biases: torch.Tensor, bits: int, group_size: int, dtype: torch.dtype
) -> Packed:
    """Repack what `mlx.core.quantize` returns, on the device where it lies, for activations of `dtype`."""
    for name, value, allowed in (("bits", bits, BITS), ("group_size", group_size, GROUP_SIZES)):
        if not isinstance(value, Integral) or value not in allowed:
            raise UnsupportedError(f"{name} of {value!r} is not supported: use {', '.join(map(str, allowed))}")
    bits, group_size = int(bits), int(group_size)
    expect("weight", weight, ("rows", "words"), (torch.uint32, torch.int32))
    rows, words = weight.shape
    groups, spare = divmod(words * 32, bits * group_size)
    if spare:
        raise InputError(f"weight has {words} words a row, which is not whole groups of {group_size} at {bits} bits")
    expect("scales", scales, (rows, groups), FLOATS, weight.device)
    expect("biases", biases, (rows, groups), scales.dtype, weight.device)

    def split(part: slice) -> tuple[torch.Tensor, ...]:
        codes = _codes(weight.view(torch.int32)[part], bits)
        if scales.dtype is torch.float32:
            return codes, scales[part].view(torch.int32), biases[part].view(torch.int32)
        return codes, torch.stack((scales[part], biases[part]), -1).view(torch.int32)[..., 0]

    shape = (rows, groups * group_size)
    return Packed(mlx_format(bits, group_size, scales.dtype), shape, dtype, weight.device).fill(split)


def _codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Eight codes fill `bits` bytes, and each lies within two of them."""
    data = words[..., None].clone(memory_format=torch.contiguous_format).view(torch.uint8).view(len(words), -1, bits)
    windows = data.short() | functional.pad(data[..., 1:], (0, 1)).short() << 8
    starts = torch.arange(8, device=words.device) * bits
    return (windows[..., starts // 8] >> (starts % 8).short() & (2**bits - 1)).flatten(1)
