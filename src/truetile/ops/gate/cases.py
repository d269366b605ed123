"""The sigmoid gate's cases."""

from functools import partial

import torch

from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.gate import reference
from truetile.ops.gate.api import sigmoid_gate


def _trial(*inputs: torch.Tensor) -> Trial:
    return Trial(
        lambda: [sigmoid_gate(*inputs)],
        lambda: [reference.sigmoid_gate(*(each.double() for each in inputs))],
        TOLERANCE[inputs[0].dtype],
        Part(lambda: [sigmoid_gate(*(each[1:] for each in inputs))], slice(1, None)),
    )


def _heads(heads: int, size: int, dtype: torch.dtype, device: torch.device) -> Trial:
    """Each head's gate lies after its query, as the projection leaves them."""
    draw = Draw(device)
    return _trial(
        draw.normal(5, heads, size, dtype=dtype), draw.normal(5, 2 * heads, size, dtype=dtype, scale=3)[:, 1::2]
    )


def _shared(hidden: int, dtype: torch.dtype, device: torch.device) -> Trial:
    draw = Draw(device)
    x, added = draw.normal(2, 3, 1, hidden, dtype=dtype)
    return _trial(x, draw.normal(3, 1, 1, dtype=dtype, scale=3), added)


CASES = [
    Case("heads-256-bf16", partial(_heads, 3, 256, torch.bfloat16)),
    Case("shared-expert-odd-fp32", partial(_shared, 1101, torch.float32), aligned=False),
]
