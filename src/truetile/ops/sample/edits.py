"""Penalties, biases and min-p, as edits to float32 logits before `sample`.

They are plain PyTorch on any device. Each is elementwise or a maximum, so a row's result depends on that row alone.
"""

import math

import torch


def penalise(logits: torch.Tensor, places: torch.Tensor, penalties: torch.Tensor) -> None:
    """At each flat place, divide a positive logit by its penalty and multiply any other. A repeat counts once."""
    flat = logits.view(-1)
    values = flat.index_select(0, places)
    flat.index_copy_(0, places, torch.where(values > 0, values / penalties, values * penalties))


def shift(logits: torch.Tensor, places: torch.Tensor, amounts: torch.Tensor) -> None:
    """Add an amount at each of some distinct flat places."""
    flat = logits.view(-1)
    flat.index_copy_(0, places, flat.index_select(0, places) + amounts)


def keep_within(logits: torch.Tensor, gaps: torch.Tensor) -> None:
    """Give -inf to each logit that lies more than its row's gap below the greatest."""
    logits.nan_to_num_(-math.inf, math.inf, -math.inf)
    logits.masked_fill_(logits < logits.amax(1, keepdim=True) - gaps[:, None], -math.inf)
