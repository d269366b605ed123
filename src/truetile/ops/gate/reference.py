"""The sigmoid gate in plain PyTorch."""

import torch

from truetile.runtime.autocast import without_autocast


@without_autocast
def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
    gated = x * gate.to(torch.promote_types(x.dtype, torch.float32)).sigmoid()
    return (gated if added is None else gated.add_(added)).to(x.dtype)
