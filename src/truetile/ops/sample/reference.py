"""Sampling in plain PyTorch, a row at a time. It draws the same noise as the kernels."""

import math

import torch

from truetile.ops.sample.plan import HOTTEST
from truetile.planning import ceil_div
from truetile.runtime.autocast import without_autocast

_WORD = 0xFFFFFFFF


@without_autocast
def sample(
    logits: torch.Tensor,
    temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
) -> torch.Tensor:
    best, tokens = logits.max(1)
    settings = zip(*(values.tolist() for values in (best, temperature, top_k, top_p, seeds, positions)), strict=True)
    for row, (largest, heat, count, share, seed, position) in enumerate(settings):
        if not (heat > 0 or math.isnan(largest)):
            continue
        scores = logits[row].to(torch.promote_types(logits.dtype, torch.float32))
        scores = scores.nan_to_num(-math.inf, math.inf, -math.inf)
        if heat > 0:
            heat = min(heat, HOTTEST)
            scores = scores.masked_fill(scores < cut(scores, heat, count, share), -math.inf)
            noise = gumbel(random_words(seed, position, len(scores), scores.device), scores.dtype)
            scores = scores.add(noise, alpha=heat)
        tokens[row] = scores.argmax()
    return tokens.int()


def cut(logits: torch.Tensor, temperature: float, top_k: int, top_p: float) -> float:
    """The lowest logit of a row that survives top-k and then top-p."""
    lowest = logits.topk(top_k).values[-1].item() if 0 < top_k < len(logits) else -math.inf
    if not top_p < 1:
        return lowest
    ranked = logits[logits >= lowest].sort(descending=True).values.double()
    mass = torch.where(ranked == ranked[0], 1.0, ((ranked - ranked[0]) / temperature).exp()).cumsum(0)
    return ranked[(mass < top_p * mass[-1]).sum()].item()


def gumbel(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Standard Gumbel noise, from -2.9 to 22.9. Small words give the large values, where floats are dense."""
    uniform = ((words.to(dtype) + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def random_words(seed: int, position: int, tokens: int, device: torch.device) -> torch.Tensor:
    """32 bits for each token: word `token % 4` of Philox4x32-10, keyed by the seed, at (token // 4, position, 0, 0)."""
    a = torch.arange(ceil_div(tokens, 4), device=device)
    b, c, d = torch.full_like(a, position & _WORD), torch.zeros_like(a), torch.zeros_like(a)
    low_key, high_key = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32 ^ b ^ low_key) & _WORD, second, (first >> 32 ^ d ^ high_key) & _WORD, first
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return torch.stack((a, b, c, d), 1).flatten()[:tokens] & _WORD
