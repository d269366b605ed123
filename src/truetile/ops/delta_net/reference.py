"""Gated DeltaNet in plain PyTorch, a token at a time, in the type of the state and rounded once."""

import torch
from torch.nn.functional import silu, softplus

from truetile.numerics import DELTA_KEY_EPS
from truetile.ops.delta_net.call import Call
from truetile.runtime.autocast import without_autocast


@without_autocast
def delta_net(call: Call) -> torch.Tensor:
    """The layer's output. It writes the slots of `call.history` and `call.state` that the tokens name."""
    tokens, wide = len(call.qkv), call.state.dtype
    starts = range(tokens + 1) if call.query_starts is None else call.query_starts.clamp(0, tokens).tolist()
    result = call.gate.new_zeros(call.gate.shape)
    for slot, start, end in zip(call.read_slots.tolist(), starts, starts[1:], strict=False):
        if start < end:
            recalled = _sequence(call, slot, slice(start, end))
            normed = torch.rms_norm(recalled, recalled.shape[-1:], call.weights.norm.to(wide), call.eps)
            result[start:end] = normed * silu(call.gate[start:end].to(wide))
    return result


def _sequence(call: Call, slot: int, rows: slice) -> torch.Tensor:
    """What each token of one sequence recalls from the state, before the norm."""
    slots, wide = range(len(call.state)), call.state.dtype
    history = call.history[slot] if slot in slots else call.history.new_zeros(call.history.shape[1:])
    state = call.state[slot].clone() if slot in slots else call.state.new_zeros(call.state.shape[1:])
    inputs = torch.cat([history, call.qkv[rows]])
    queries, keys, values = _heads(call, _convolved(inputs.to(wide), call.weights.convolution.to(wide)))
    steps = softplus(call.step[rows].to(wide) + call.weights.step_bias)
    decays = (call.weights.decay * steps).exp()[..., None, None]
    strengths = call.strength[rows].to(wide).sigmoid()[..., None, None]

    recalled = []
    for token, written in enumerate(call.write_slots[rows].tolist()):
        state *= decays[token]
        state.addcmul_(keys[token].mT, (values[token] - keys[token] @ state) * strengths[token])
        recalled.append(queries[token] @ state)
        if written in slots:
            call.state[written] = state
            call.history[written] = inputs[token + 1 : token + 1 + len(history)]
    return torch.stack(recalled).squeeze(2)


def _convolved(inputs: torch.Tensor, convolution: torch.Tensor) -> torch.Tensor:
    tokens = len(inputs) - convolution.shape[1] + 1
    total = inputs.new_zeros(tokens, inputs.shape[1])
    for tap, weights in enumerate(convolution.T.contiguous()):
        total.addcmul_(inputs[tap : tap + tokens], weights)
    return silu(total)


def _heads(call: Call, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each value head's query, key and value, as [tokens, value_heads, 1, size]."""
    _, value_heads, key_size, value_size = call.state.shape
    key_heads, heads = call.key_heads, torch.arange(value_heads, device=mixed.device)
    pairs, values = mixed.split([2 * key_heads * key_size, value_heads * value_size], 1)
    pairs = pairs.unflatten(1, (2, key_heads, 1, key_size))
    pairs = pairs * (pairs.square().sum(-1, keepdim=True) + DELTA_KEY_EPS).rsqrt()
    queries, keys = pairs[:, :, heads % key_heads if call.tiled_heads else heads // (value_heads // key_heads)].unbind(
        1
    )
    return queries * key_size**-0.5, keys, values.unflatten(1, (value_heads, 1, value_size))
