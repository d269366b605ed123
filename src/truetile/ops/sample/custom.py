"""`sample` as a custom op, for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from truetile.ops.sample import api


@torch.library.custom_op("truetile::sample", mutates_args=())
def sample(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seeds: Tensor, positions: Tensor, cuts: bool
) -> Tensor:
    """Without `cuts`, `top_k` and `top_p` are known to be off, which selects a lighter kernel."""
    return api.sample(logits, temperature, top_k if cuts else 0, top_p if cuts else 1, seeds, positions)


@sample.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int32)
