"""A quantised format as data: a weight is `level(code) * scale + offset` in float32, rounded once more for use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from truetile.formats.slabs import Field, Layout

# Read as a float16, a small integer is itself over this. Widening that is cheaper than converting the integer.
INTEGER_FACTOR = 2.0**24
# Set in bits 19 to 22 of a float32, a code of 4 bits is itself over this. That needs no widening either.
SUBNORMAL_FACTOR = 2.0**130


@dataclass(frozen=True)
class Scaling:
    """How scale fields become float32 scales and offsets, in PyTorch and on the device.

    `reference(*fields)` gets int32 [rows, entries], and `device(fields, FACTOR)` a tuple of int32 [any, any, entries].
    Both return a tuple of the scales and then any offsets, one for each entry of the first field. The device multiplies
    its scales by FACTOR, a power of two, wherever that costs least.
    """

    fields: tuple[Field, ...]
    reference: Callable[..., tuple[torch.Tensor, ...]]
    device: Any
    narrow_type: torch.dtype | None = None  # set if the one field is a scale, and above it any offset, of this type
    exact: bool = True  # a level times a scale is a float32, so an FMA changes nothing


@dataclass(frozen=True)
class Levels:
    """What each code of a single plane stands for.

    `device(words, PAIRS)` turns the plane's words into PAIRS words of two float16, each `(level + zero) / factor`.
    """

    table: tuple[int, ...]
    device: Any
    zero: int = 0
    factor: float = INTEGER_FACTOR


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    scaling: Scaling = field(repr=False, compare=False)
    zero: int = 0  # without `levels`, a code stands for itself less this, which is 0 or a power of two
    levels: Levels | None = field(default=None, repr=False, compare=False)
    # If set, codes of 4 bits may be read as subnormals. It gives, from the scale fields, all that FACTOR multiplies.
    magnitudes: Callable[..., torch.Tensor] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.bits, self.scaling.fields)

    @property
    def block(self) -> int:
        """The depth is a multiple of this."""
        return max(field.span for field in self.scaling.fields)

    def decode(self, codes: torch.Tensor, *fields: torch.Tensor) -> torch.Tensor:
        """The float32 weights, with the roundings of the format's own library."""
        if self.levels is None:
            levels = codes.float().sub_(self.zero)
        else:
            levels = torch.tensor(self.levels.table, dtype=torch.float32, device=codes.device)[codes]
        scales, *offsets = self.scaling.reference(*fields)
        weights = levels.unflatten(1, (scales.shape[1], self.scaling.fields[0].span)).mul_(scales[..., None])
        return (weights.add_(offsets[0][..., None]) if offsets else weights).flatten(1)

    def rounds_alike(self, dtype: torch.dtype, *fields: torch.Tensor) -> torch.Tensor | bool:
        """Whether the shorter arithmetic is sure to give what rounding the float32 result would.

        That is one FMA in `dtype` or, on subnormal codes, one in float32 whose scale must not overflow.
        """
        if self.magnitudes is not None:
            return (self.magnitudes(*fields).abs() < 2.0**128 / SUBNORMAL_FACTOR).all()
        precision = 8 if dtype is torch.bfloat16 else 11
        if dtype is not self.scaling.narrow_type or self.levels is not None or self.bits >= precision:
            return False
        scaling = self.scaling.reference(*fields)
        if len(scaling) == 1:
            return True
        scales, offsets = (part.abs() for part in scaling)
        products, smaller = scales * 2**self.bits, torch.minimum(scales, offsets)
        exact = (smaller == 0) | (products + offsets <= smaller * 2 ** (24 - precision))
        return (exact | (products * 2 ** (precision + 3) <= offsets)).all()  # or else the offset is the result
