"""`delta_net` as a custom op, for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from truetile.ops.delta_net import api
from truetile.ops.delta_net.call import Call, DeltaWeights


def delta_net(call: Call) -> Tensor:
    inputs = call.qkv, call.gate, call.step, call.strength, list(call.weights), call.history, call.state
    return _delta_net(*inputs, call.read_slots, call.write_slots, call.query_starts, call.eps, call.tiled_heads)


@torch.library.custom_op("truetile::delta_net", mutates_args=("history", "state"))
def _delta_net(
    qkv: Tensor,
    gate: Tensor,
    step: Tensor,
    strength: Tensor,
    weights: list[Tensor],
    history: Tensor,
    state: Tensor,
    read_slots: Tensor,
    write_slots: Tensor,
    query_starts: Tensor | None,
    eps: float,
    tiled_heads: bool,
) -> Tensor:
    inputs = qkv, gate, step, strength, DeltaWeights(*weights), history, state, read_slots, write_slots, query_starts
    return api.delta_net(*inputs, eps=eps, tiled_heads=tiled_heads).contiguous()


@_delta_net.register_fake
def _(qkv: Tensor, gate: Tensor, *others: Any) -> Tensor:
    return gate.new_empty(gate.shape)
