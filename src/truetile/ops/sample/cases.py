"""Sampling's cases. Tokens must equal those drawn in float64."""

from functools import partial

import torch

from truetile.ops.case import Case, Draw, Part, Trial
from truetile.ops.sample import reference
from truetile.ops.sample.api import sample

# (temperature, top_k, top_p)
_MIXED = [(0.0, 5, 0.5), (0.8, 0, 1.0), (1.5, 40, 0.7), (2.0, 0, 0.3)]


def _mixed(device: torch.device) -> Trial:
    """Greedy, plain and cut rows in one call."""
    draw, rows = Draw(device), len(_MIXED)
    logits = draw.normal(rows, 1104, dtype=torch.float32)
    temperature, top_k, top_p = (torch.tensor(column, device=device) for column in zip(*_MIXED, strict=True))
    settings = (temperature, top_k.int(), top_p, draw.integers(1 << 30, rows).long() << 31, draw.integers(9999, rows))
    last = Part(lambda: [sample(logits[-1:], *(setting[-1:] for setting in settings))], slice(-1, None))
    return Trial(lambda: [sample(logits, *settings)], lambda: [reference.sample(logits.double(), *settings)], 0, last)


def _uncut(device: torch.device, dtype: torch.dtype) -> Trial:
    """Settings as numbers, on a view with an odd width."""
    logits = Draw(device).normal(3, 2200, dtype=dtype)[:, 3:2102]
    numbers = (0.75, 0, 1.0, -7, 11)
    settings = [torch.full((3,), number, device=device) for number in numbers]
    return Trial(lambda: [sample(logits, *numbers)], lambda: [reference.sample(logits.double(), *settings)], 0)


CASES = [Case("mixed-float32", _mixed), Case("uncut-bfloat16", partial(_uncut, dtype=torch.bfloat16), aligned=False)]
