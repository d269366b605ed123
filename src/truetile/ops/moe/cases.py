"""Calls of `moe` and `moe_experts` with their right answers."""

import torch

from truetile.formats.synthetic import random_weight
from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.moe import reference
from truetile.ops.moe.api import moe, moe_experts
from truetile.ops.moe.stack import as_stacks

_ROUNDINGS = 1.5  # an expert is two products with an activation between, and the sum is rounded once more


def _routed(device: torch.device) -> Trial:
    """Enough tokens for a tile list and a long row tile, with gate and up as the halves of one tensor."""
    draw, dtype, (tokens, experts, hidden, width, top_k) = Draw(device), torch.bfloat16, (50, 5, 128, 80, 2)
    x = draw.normal(tokens, hidden, dtype=dtype)
    router = draw.normal(experts, hidden, dtype=dtype, scale=hidden**-0.5)
    gate, up = draw.normal(experts, 2 * width, hidden, dtype=dtype, scale=hidden**-0.5).chunk(2, 1)
    down = draw.normal(experts, hidden, width, dtype=dtype, scale=width**-0.5)

    def exact() -> list[torch.Tensor]:
        ids, weights = reference.route(x.double() @ router.double().T, top_k, "softmax", renormalize=True)
        return [reference.experts(x.double(), ids, weights, as_stacks(x, gate, up, down), "silu")]

    last = Part(lambda: [moe(x[-1:], router, gate, up, down, top_k=top_k)], slice(-1, None))
    return Trial(lambda: [moe(x, router, gate, up, down, top_k=top_k)], exact, _ROUNDINGS * TOLERANCE[dtype], last)


def _one_token_packed(device: torch.device) -> Trial:
    draw, dtype, (experts, hidden, width) = Draw(device), torch.bfloat16, (3, 96, 64)
    x, weights = draw.normal(1, hidden, dtype=dtype), draw.normal(1, 3, dtype=torch.float32)
    ids = torch.tensor([[2, -1, 0]], dtype=torch.int32, device=device)
    gate, up = (random_weight("Q4_0", experts * width, hidden, dtype, device, seed) for seed in range(2))
    down = random_weight("MLX4_G64", experts * hidden, width, dtype, device)
    return Trial(
        run=lambda: [moe_experts(x, ids, weights, gate, up, down)],
        exact=lambda: [reference.experts(x.double(), ids, weights, as_stacks(x, gate, up, down), "silu")],
        tolerance=_ROUNDINGS * TOLERANCE[dtype],
    )


def _whole_slabs(device: torch.device) -> Trial:
    """Packed experts under a tile list, in whole slabs."""
    draw, dtype, (tokens, experts, hidden, width) = Draw(device), torch.bfloat16, (3, 2, 256, 256)
    x, weights = draw.normal(tokens, hidden, dtype=dtype), draw.normal(tokens, 1, dtype=torch.float32)
    ids = torch.tensor([[1], [-1], [1]], dtype=torch.int32, device=device)
    gate, up, down = (random_weight("MLX4_G64", experts * width, hidden, dtype, device, seed) for seed in range(3))
    return Trial(
        run=lambda: [moe_experts(x, ids, weights, gate, up, down)],
        exact=lambda: [reference.experts(x.double(), ids, weights, as_stacks(x, gate, up, down), "silu")],
        tolerance=_ROUNDINGS * TOLERANCE[dtype],
    )


CASES = [Case("routed", _routed), Case("one_token_packed", _one_token_packed), Case("whole_slabs", _whole_slabs)]
