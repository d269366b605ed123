"""What `moe` and `moe_experts` compute, in plain PyTorch."""

import torch

from truetile.ops.linear.reference import gate_up, linear
from truetile.ops.moe.stack import Stack
from truetile.runtime.autocast import without_autocast


@without_autocast
def route(logits: torch.Tensor, top_k: int, scoring: str, renormalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's experts, from the highest logit down, and their weights. A tie goes to the lower index."""
    ranked, ids = (each[:, :top_k] for each in logits.sort(dim=1, descending=True, stable=True))
    if scoring == "softmax":
        return ids, ranked.softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    weights = ranked.sigmoid()
    return ids, weights / (weights.sum(1, keepdim=True) + 1e-20) if renormalize else weights


@without_autocast
def experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    stacks: tuple[Stack, Stack, Stack],
    activation: str,
    shared: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each (token, slot) result is rounded to the type of x. They are summed in slot order, and rounded once more."""
    (tokens, slots), (gate, up, down) = ids.shape, stacks
    pairs_of: dict[int, list[int]] = {}
    for pair, expert in enumerate(ids.flatten().tolist()):
        if 0 <= expert < gate.experts:
            pairs_of.setdefault(expert, []).append(pair)
    results = x.new_zeros(tokens * slots, x.shape[1])
    for expert, listed in pairs_of.items():
        pairs = torch.tensor(listed, device=x.device)
        inner = gate_up(x[pairs // slots], gate.decode(expert).to(x.dtype), up.decode(expert).to(x.dtype), activation)
        results[pairs] = linear(inner, down.decode(expert).to(x.dtype))

    total = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    weights = weights.to(total.dtype).masked_fill((ids < 0) | (ids >= gate.experts), 0)
    for slot in range(slots):
        total.addcmul_(results[slot::slots], weights[:, slot, None])
    return (total if shared is None else total.add_(shared)).to(x.dtype)
