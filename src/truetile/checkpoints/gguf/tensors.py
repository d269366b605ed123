"""A GGUF's tensors under the names and in the row order that transformers uses."""

import re
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import torch
from gguf import ReaderTensor

from truetile.checkpoints.gguf.spelling import spelling
from truetile.checkpoints.source import Stored
from truetile.errors import CheckpointError, UnsupportedError
from truetile.formats.gguf import from_gguf
from truetile.formats.weight import Weight

ROPE_DIVISORS = "rope_freqs.weight"

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Blocks:
    type_name: str

    def weight(self, planes: Sequence[torch.Tensor], depth: int, dtype: torch.dtype) -> Weight:
        return from_gguf(self.type_name, planes[0], depth, dtype)


class GgufTensors:
    """`paired_head` is the head size if the file keeps each rotary pair of Q and K in neighbouring rows."""

    def __init__(self, owner: str, tensors: Mapping[str, ReaderTensor], paired_head: int | None = None) -> None:
        self.owner, self.tensors, self.paired_head = owner, tensors, paired_head

    def __contains__(self, name: str) -> bool:
        return self.spelling(name) in self.tensors

    def spelling(self, name: str) -> str:
        return spelling(name)

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        name = self.spelling(name)
        if (found := self.shape(name)) != shape:
            raise CheckpointError(
                f"tensor {name} of {self.owner} has shape {found} and its metadata implies {shape}: fetch it again"
            )
        type_name = self.tensors[name].tensor_type.name
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only mapping, and this one is only read
            plane = torch.from_numpy(self.tensors[name].data)
        if type_name in _FLOATS:
            plane = plane.view(_FLOATS[type_name])
        elif len(shape) == 1:
            raise UnsupportedError(f"the vector {name} has type {type_name}: use a file that has it in F32 or F16")
        if self.paired_head and re.search(r"\.attn_[qk]\.", name):
            plane = plane.unflatten(0, (-1, self.paired_head // 2, 2)).transpose(1, 2)
        return Stored(name, (plane,), None if type_name in _FLOATS else Blocks(type_name))

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise CheckpointError(f"{self.owner} lacks the tensor {name}: use a file that holds a whole model")
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def expect_only(self, used: Set[str]) -> None:
        """A GGUF states options, such as a bias or a shared expert, by having their tensors."""
        if others := self.tensors.keys() - {ROPE_DIVISORS, *map(self.spelling, used)}:
            raise UnsupportedError(
                f"{self.owner} has the tensor {min(others)}, which is not supported: use a model without it"
            )
