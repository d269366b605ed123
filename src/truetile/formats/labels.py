"""A weight as a tensor and a string, which is what a custom op or a module's state can hold."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.formats import gguf, mlx
from truetile.formats.dense import Dense
from truetile.formats.format import Format
from truetile.formats.gguf.blocks import Quantised
from truetile.formats.packed import Packed
from truetile.formats.weight import Weight
from truetile.runtime.checks import FLOATS

_FORMATS = {
    format.name: format
    for format in (
        *(kind.format for kind in gguf.TYPES.values() if isinstance(kind, Quantised)),
        *(mlx.mlx_format(bits, size, dtype) for bits in mlx.BITS for size in mlx.GROUP_SIZES for dtype in FLOATS),
    )
}


def taken_apart(weight: torch.Tensor | Weight) -> tuple[torch.Tensor, str]:
    """A plain tensor has an empty label."""
    if isinstance(weight, torch.Tensor):
        return weight, ""
    if isinstance(weight, Packed):
        return weight.words, weight.label
    if weight.plain is None:
        raise UnsupportedError(f"a {type(weight).__name__} weight cannot be compiled: call the op eagerly")
    return weight.plain, ""


def likeness(weight: Any) -> tuple[Any, Hashable]:
    """The tensor and the facts by which `runtime.repeats` knows an argument that has not been checked."""
    if type(weight) is Packed:
        return weight.words, (weight.label, weight.dtype)
    return weight.matrix if type(weight) is Dense else weight, None


def put_together(stored: torch.Tensor, label: str, dtype: torch.dtype) -> torch.Tensor | Weight:
    """The weight that was taken apart, on the same memory, for activations of `dtype`."""
    if not label:
        return stored
    format, shape, narrow = read_label(label)
    weight = Packed(format, shape, dtype, stored.device, stored)
    weight.narrow = narrow
    return weight


def shape_of(stored: torch.Tensor, label: str) -> tuple[int, ...]:
    return read_label(label)[1] if label else stored.shape


@lru_cache(maxsize=1024)
def read_label(label: str) -> tuple[Format, tuple[int, int], bool]:
    """The format, the shape and the `narrow` flag that `Packed.label` states."""
    try:
        name, shape, arithmetic = label.split(", ")
        rows, depth = map(int, shape.split(" x "))
        return _FORMATS[name], (rows, depth), {"narrow": True, "wide": False}[arithmetic]
    except (KeyError, ValueError):
        raise InputError(f"{label!r:.80} is not the label of a weight in one of truetile's formats") from None
