"""A GGUF's tensors under the names and in the row order that transformers uses."""

import re
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import torch
from gguf import ReaderTensor

from truetile.checkpoints.source import Stored
from truetile.errors import CheckpointError, UnsupportedError
from truetile.formats.gguf import from_gguf
from truetile.formats.weight import Weight

ROPE_DIVISORS = "rope_freqs.weight"

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in ("gate", "up", "down")},
    **{f"mlp.switch_mlp.{role}_proj": f"ffn_{role}_exps" for role in ("gate", "up", "down")},
}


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
        return _spelling(name) in self.tensors

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        name = _spelling(name)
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
        if others := self.tensors.keys() - {ROPE_DIVISORS, *map(_spelling, used)}:
            raise UnsupportedError(
                f"{self.owner} has the tensor {min(others)}, which is not supported: use a model without it"
            )


def _spelling(name: str) -> str:
    """A name as GGUF spells it. Any other is left as it is."""
    module, suffix = (name.removesuffix(".bias"), "bias") if name.endswith(".bias") else (name, "weight")
    module = module.removesuffix(".weight")
    if module in _OUTER:
        return f"{_OUTER[module]}.{suffix}"
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module):
        if layer[2] in _INNER:
            return f"blk.{layer[1]}.{_INNER[layer[2]]}.{suffix}"
        if expert := re.fullmatch(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj", layer[2]):  # early Mixtral files
            return f"blk.{layer[1]}.ffn_{expert[2]}.{expert[1]}.{suffix}"
    return name
