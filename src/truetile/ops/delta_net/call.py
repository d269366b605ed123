"""The tensors of one call, which the reference and the launcher both take."""

from typing import NamedTuple

import torch


class DeltaWeights(NamedTuple):
    """A Gated DeltaNet layer's own parameters, all float32."""

    convolution: torch.Tensor  # [channels, width]. The last column weighs the newest token
    decay: torch.Tensor  # [value_heads]: -exp(A_log)
    step_bias: torch.Tensor  # [value_heads]: dt_bias
    norm: torch.Tensor  # [value_size]: the gated RMSNorm's weight


class Call(NamedTuple):
    """The arguments of `delta_net`."""

    qkv: torch.Tensor
    gate: torch.Tensor
    step: torch.Tensor
    strength: torch.Tensor
    weights: DeltaWeights
    history: torch.Tensor
    state: torch.Tensor
    read_slots: torch.Tensor
    write_slots: torch.Tensor
    query_starts: torch.Tensor | None
    eps: float
    tiled_heads: bool

    @property
    def key_heads(self) -> int:
        _, value_heads, key_size, value_size = self.state.shape
        return (self.qkv.shape[1] - value_heads * value_size) // (2 * key_size)
