"""Calls of `embed` with their right answers."""

from functools import partial

import torch

from truetile.formats.dense import Dense
from truetile.formats.synthetic import random_weight
from truetile.ops.case import Case, Draw, Part, Trial
from truetile.ops.embed import reference
from truetile.ops.embed.api import embed


def _embed(hidden: int, dtype: torch.dtype, id_dtype: torch.dtype, device: torch.device) -> Trial:
    table = Draw(device).padded(37, hidden, dtype)
    token_ids = torch.tensor([5, 0, -1, 36, 37, 5, 20], dtype=id_dtype, device=device)
    return Trial(
        run=lambda: [embed(token_ids, table)],
        exact=lambda: [reference.embed(token_ids, Dense(table.double()))],
        tolerance=0,
        part=Part(lambda: [embed(token_ids[4:], table)], slice(4, None)),
    )


def _embed_packed(device: torch.device) -> Trial:
    table = random_weight("Q5_0", 37, 576, torch.float16, device)
    token_ids = torch.tensor([36, -1, 37, 9], device=device)
    return Trial(
        run=lambda: [embed(token_ids, table)],
        exact=lambda: [reference.embed(token_ids, Dense(table.decode().double()))],
        tolerance=0,
    )


CASES = [
    Case("bf16", partial(_embed, 1104, torch.bfloat16, torch.int32)),
    Case("odd_fp32", partial(_embed, 77, torch.float32, torch.int64), aligned=False),
    Case("packed", _embed_packed),
]
