"""RMSNorm in plain PyTorch."""

import torch

from truetile.runtime.autocast import without_autocast


@without_autocast
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight` over the last axis, in float32 or wider and rounded once."""
    if x.dtype == weight.dtype and x.element_size() >= 4:
        return torch.rms_norm(x, weight.shape, weight, eps)
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.rms_norm(x.to(wide), weight.shape, weight.to(wide), eps).to(x.dtype)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total
