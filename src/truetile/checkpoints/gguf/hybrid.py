"""The tensors of a Qwen3.5 or Qwen3.6 GGUF. Its value heads stay in the file's order, which the config states."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

from gguf import ReaderTensor

from truetile.checkpoints.gguf.spelling import spelling
from truetile.checkpoints.gguf.tensors import GgufTensors
from truetile.checkpoints.source import Stored

# Recent converters join two projections of a dense model: the tensor that holds each, and whether it comes first.
_JOINED = {
    "attn_qkv": ("attn_qkv_gate", True),
    "attn_gate": ("attn_qkv_gate", False),
    "ssm_beta": ("ssm_beta_alpha", True),
    "ssm_alpha": ("ssm_beta_alpha", False),
}


class HybridTensors(GgufTensors):
    def __init__(self, owner: str, tensors: Mapping[str, ReaderTensor], settings: Mapping[str, Any]) -> None:
        super().__init__(owner, tensors)
        self.layers, self.predictor_layers = settings["num_hidden_layers"], settings["mtp_num_hidden_layers"]
        keys, values = (settings[f"linear_num_{k}_heads"] * settings[f"linear_{k}_head_dim"] for k in ("key", "value"))
        self.joined_rows = {
            "attn_qkv_gate": 2 * (keys + values),
            "ssm_beta_alpha": 2 * settings["linear_num_value_heads"],
        }

    def spelling(self, name: str) -> str:
        name = spelling(name, self.layers)
        if (role := _role(name)) in _JOINED and name not in self.tensors:
            joined = name.replace(role, _JOINED[role][0])
            return joined if joined in self.tensors else name
        return name

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        role, holder = _role(spelling(name, self.layers)), _role(self.spelling(name))
        if role != holder:
            rows = slice(shape[0]) if _JOINED[role][1] else slice(-shape[0], None)
            return super().find(name, (self.joined_rows[holder], shape[1])).viewed(lambda plane: plane[rows])
        if role == "ssm_conv1d":
            shape = (shape[0], shape[2])
        elif role == "ffn_gate_inp_shexp" and len(self.shape(self.spelling(name))) == 1:
            shape = shape[1:]
        return replace(super().find(name, shape), formed=True)

    def expect_only(self, used: Set[str]) -> None:
        """A prediction head that nobody asked for stays in the file."""
        blocks = tuple(f"blk.{self.layers + index}." for index in range(self.predictor_layers))
        idle = not any(name.startswith("mtp.") for name in used)
        super().expect_only({*used, *(name for name in self.tensors if idle and name.startswith(blocks))})


def _role(name: str) -> str:
    """A name without its block and its suffix."""
    return name.removesuffix(".weight").rpartition(".")[2]
