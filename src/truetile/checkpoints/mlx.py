"""MLX's quantised modules: safetensors that hold codes, scales and biases in place of a matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truetile.errors import CheckpointError, UnsupportedError
from truetile.formats.mlx import BITS, GROUP_SIZES, from_mlx
from truetile.formats.weight import Weight

_SUPPORTED: dict[str, tuple[Any, ...]] = {"mode": ("affine",), "bits": BITS, "group_size": GROUP_SIZES}


@dataclass(frozen=True)
class Affine:
    bits: int
    group_size: int

    def weight(self, planes: Sequence[torch.Tensor], depth: int, dtype: torch.dtype) -> Weight:
        codes, scales, biases = planes
        return from_mlx(codes, scales, biases, self.bits, self.group_size, dtype)


class Recipe:
    """The `quantization` of a config: defaults, and overrides under the names of modules."""

    def __init__(self, record: Any) -> None:
        if not isinstance(record, dict):
            raise CheckpointError("the config's quantization must be an object: correct config.json")
        self.overrides = {module: options for module, options in record.items() if isinstance(options, dict)}
        _expect_supported("the config's quantization", record)
        for module, options in self.overrides.items():
            _expect_supported(f"the config's quantization of {module[:80]!r}", options)

    def packing(self, module: str, planes: Sequence[torch.Tensor], shape: tuple[int, ...]) -> Affine:
        """The shapes settle bits and group size, since mixed recipes leave some null. An override must agree."""
        (*rows, depth), (codes, scales, biases) = shape, (tuple(plane.shape) for plane in planes)
        stated = self.overrides.get(module, {})
        for bits in [stated["bits"]] if stated.get("bits") else _SUPPORTED["bits"]:
            for group in [stated["group_size"]] if stated.get("group_size") else _SUPPORTED["group_size"]:
                if codes == (*rows, depth * bits / 32) and scales == biases == (*rows, depth / group):
                    return Affine(int(bits), int(group))
        raise CheckpointError(
            f"{module} has codes, scales and biases of shapes {codes}, {scales} and {biases}, which config.json's "
            f"quantization cannot make of {shape}: use files that go together"
        )


def _expect_supported(owner: str, options: Mapping[str, Any]) -> None:
    for key, values in _SUPPORTED.items():
        if (value := options.get(key)) is not None and value not in values:
            choices = " or ".join(map(str, values))
            raise UnsupportedError(f"{owner} has {key} {value!r:.60}, which is not supported: convert with {choices}")
