"""The experts function that a transformers model calls, after its own router."""

from typing import Any

import torch
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

from truetile.errors import UnsupportedError
from truetile.ops.moe.api import moe_experts

_ACTIVATIONS = {
    activations.SiLUActivation: "silu",
    torch.nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}


def run_experts(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Weights are read in place. Expert parallelism's id for "elsewhere" is out of range, and adds nothing."""
    activation = _activation(getattr(experts, "act_fn", None))
    if (feature := _unsupported(experts, activation)) is not None:
        raise UnsupportedError(
            f"{type(experts).__name__} has {feature}, which truetile's experts lack: leave experts_implementation out"
        )
    fused, down = experts.gate_up_proj, experts.down_proj
    if experts.is_transposed:
        fused, down = fused.mT, down.mT
    x = hidden_states.to(down.dtype) if torch.is_autocast_enabled(down.device.type) else hidden_states
    gate, up = fused.chunk(2, 1)
    out = moe_experts(x, top_k_index, top_k_weights, gate, up, down, activation=activation or "")
    return out if x is hidden_states else out.to(hidden_states.dtype)


def _unsupported(experts: Any, activation: str | None) -> str | None:
    if not experts.has_gate:
        return "no gate"
    if experts.has_bias:
        return "biases"
    if getattr(experts, "has_post_expert_norm", False):
        return "a norm after each expert"
    if type(experts)._apply_gate is not _default_apply_gate or not experts.is_concatenated:
        return "a gate of its own"
    if activation is None:
        return f"the activation {type(experts.act_fn).__name__}"
    for weight in (experts.gate_up_proj, experts.down_proj):
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            return f"weights of type {type(weight).__name__}"
    return None


def _activation(function: Any) -> str | None:
    return "silu" if function is torch.nn.functional.silu else _ACTIVATIONS.get(type(function))
