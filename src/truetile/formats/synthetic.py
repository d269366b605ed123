"""Seeded random matrices in every quantised format, for cases and benchmarks."""

import torch

from truetile.errors import UnsupportedError
from truetile.formats import gguf, mlx
from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised
from truetile.formats.packed import Packed

_MLX = {f"MLX{bits}_G{size}": (bits, size) for bits in mlx.BITS for size in mlx.GROUP_SIZES}
_GGUF = {name: kind.format for name, kind in gguf.TYPES.items() if isinstance(kind, Quantised)}
NAMES = (*_MLX, *_GGUF)


def random_weight(name: str, rows: int, depth: int, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Packed:
    """A matrix whose weights lie about zero, with a spread near depth^-1/2. MLX scales have the activation type."""
    if name not in NAMES:
        raise UnsupportedError(f"format {name!r} is not supported: use {', '.join(NAMES)}")
    format = _GGUF[name] if name in _GGUF else mlx.mlx_format(*_MLX[name], dtype)
    generator = torch.Generator(device).manual_seed(seed)

    def split(part: slice) -> list[torch.Tensor]:
        count = len(range(rows)[part])
        codes = torch.randint(2**format.bits, (count, depth), generator=generator, dtype=torch.uint8, device=device)
        return [codes, *_scale_fields(format, count, depth, generator)]

    return Packed(format, (rows, depth), dtype, device).fill(split)


def _scale_fields(format: Format, rows: int, depth: int, generator: torch.Generator) -> list[torch.Tensor]:
    def about(size: float, span: int) -> torch.Tensor:
        return (torch.rand(rows, depth // span, generator=generator, device=generator.device) * 0.5 + 0.75) * size

    def words(low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.stack((low, high), -1).to(dtype).view(torch.int32)[..., 0]

    reach = max(format.levels.table) if format.levels else 2 ** (format.bits - 1) - 0.5
    unit, first, last = 1.7 * depth**-0.5 / reach, format.scaling.fields[0], format.scaling.fields[-1]
    scales = about(unit, last.span)
    if not format.scaling.exact:
        return [scales.view(torch.int32), (scales * -reach).view(torch.int32)]
    if format.scaling.narrow_type is not None:
        both = words(scales, scales * -reach, format.scaling.narrow_type)
        return [both if first.bits == 32 else both & 0xFFFF]
    if first is last:  # an exponent
        return [(scales.view(torch.int32) >> 23) + 1]
    steps = about(12, first.span).int()
    if format.zero == 0 and format.levels is None:  # each step has a minimum above it
        steps |= steps << first.bits // 2
    return [steps, words(scales / 12, scales * reach / 12)]
