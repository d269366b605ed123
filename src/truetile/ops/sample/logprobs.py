"""Log-probabilities whose bits depend on their own row alone, in plain PyTorch on any device.

`log_softmax` sums floats in an order that follows the shape, and `topk` orders ties as it likes. Here both the sum and
the ranking are of integers.
"""

import math

import torch

from truetile.ops.sample.plan import MASS_BITS

ROWS_AT_ONCE = 32  # bounds the scratch
SCRATCH_BYTES = 40  # for each logit of those rows

_LAST_TOKEN = 0x7FFFFFFF


def logprobs(logits: torch.Tensor, tokens: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For float32 logits[rows, vocabulary]: each row's token and then its `top` likeliest, and their log-probabilities.

    Both results are [rows, 1 + top]. Ties go to the lowest id, and NaN counts as -inf, as in `sample`.
    """
    parts = [_some(*part, top) for part in zip(logits.split(ROWS_AT_ONCE), tokens.split(ROWS_AT_ONCE), strict=True)]
    return torch.cat([ids for ids, _ in parts]), torch.cat([values for _, values in parts])


def _some(logits: torch.Tensor, tokens: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.nan_to_num(-math.inf, math.inf, -math.inf)
    greatest = logits.amax(1, keepdim=True)
    gaps = (logits - greatest).masked_fill_(logits == greatest, 0.0)  # the greatest may be infinite
    mass = gaps.exp().mul_(2.0**MASS_BITS).long().sum(1, keepdim=True)
    ids = tokens.long()[:, None]
    if top:
        ids = torch.cat([ids, _ranks(logits).topk(top).indices], 1)
    return ids, (gaps.gather(1, ids).double() - (mass.double() * 2.0**-MASS_BITS).log()).float()


def _ranks(logits: torch.Tensor) -> torch.Tensor:
    """Distinct integers in the order of the logits."""
    bits = logits.view(torch.int32)
    keys = torch.where(bits < 0, -(bits & _LAST_TOKEN), bits).long()
    return keys.mul_(2**32).sub_(torch.arange(logits.shape[1], device=logits.device))
