"""How far a model's predictions lie from those of the float32 references."""

from typing import NamedTuple

import torch

from truetile.engine.generation import NO_SLOT, Chunk
from truetile.engine.runner import Runner

# In nats. It is far above what 16-bit rounding costs, and is there to catch a kernel that is plainly wrong.
MOST_DIVERGENCE = 0.1


class Accuracy(NamedTuple):
    tokens: int
    divergence: float  # the mean KL divergence of the reference's distribution from ours
    agreement: float  # the share of positions with the same likeliest token


def all_logits(runner: Runner, token_ids: list[int]) -> torch.Tensor:
    """The logits after each token, on the CPU. The cache must have room for them."""
    pages, slot, parts = runner.cache.take(len(token_ids)), runner.cache.states.take(), []
    assert pages is not None
    own = NO_SLOT if slot is None else slot
    try:
        for start in range(0, len(token_ids), size := min(runner.max_rows, runner.max_tokens)):
            run = token_ids[start : start + size]
            reads, writes = own if start else NO_SLOT, {start + len(run) - 1: own}
            chunk = Chunk(run, start, pages, None, scored=run, reads=reads, writes=writes)
            parts.append(runner.run([chunk]).logits.cpu())
    finally:
        runner.cache.give_back(pages)
        runner.cache.states.give_back(() if slot is None else (slot,))
    return torch.cat(parts)


def accuracy(ours: torch.Tensor, reference: torch.Tensor) -> Accuracy:
    ours, reference = (logits.double().log_softmax(1) for logits in (ours, reference))
    divergence = (reference.exp() * (reference - ours)).sum(1).mean().item()
    return Accuracy(len(ours), divergence, (ours.argmax(1) == reference.argmax(1)).double().mean().item())
