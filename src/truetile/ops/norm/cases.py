"""RMSNorm's cases."""

from functools import partial

import torch

from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.norm import reference
from truetile.ops.norm.api import add_rms_norm, rms_norm

_EPS = 1e-5


def _plain(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Trial:
    draw = Draw(device)
    x, weight = draw.padded(rows, width, dtype, scale=3), draw.normal(width, dtype=dtype)
    return Trial(
        lambda: [rms_norm(x, weight, _EPS)],
        lambda: [reference.rms_norm(x.double(), weight.double(), _EPS)],
        TOLERANCE[dtype],
        Part(lambda: [rms_norm(x[1:], weight, _EPS)], slice(1, None)),
    )


def _added(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Trial:
    draw = Draw(device)
    x, residual = draw.normal(2, rows, width, dtype=dtype, scale=3)
    weight = draw.normal(width, dtype=dtype)
    return Trial(
        lambda: add_rms_norm(x, residual, weight, _EPS),
        lambda: reference.add_rms_norm(x.double(), residual.double(), weight.double(), _EPS),
        TOLERANCE[dtype],
        Part(lambda: add_rms_norm(x[-1:], residual[-1:], weight, _EPS), slice(-1, None)),
    )


CASES = [
    Case("narrow-rows-fp16", partial(_plain, 37, 72, torch.float16), aligned=False),
    Case("4096-fp32", partial(_plain, 3, 4096, torch.float32)),
    Case("residual-576-bf16", partial(_added, 5, 576, torch.bfloat16)),
    Case("residual-three-chunks-fp32", partial(_added, 2, 33001, torch.float32), aligned=False),
]
