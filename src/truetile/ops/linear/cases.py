"""Calls of `linear` and `gate_up` with their right answers."""

from functools import partial

import torch

from truetile.formats.synthetic import random_weight
from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.linear import reference
from truetile.ops.linear.api import gate_up, linear

_LAST = slice(-1, None)  # alone, the last row is a decode step, whatever the whole call is
_ABREAST = ("Q4_K", 128), ("Q6_K", 16)


def _linear(
    rows: int,
    columns: int,
    depth: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    fused: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Trial:
    draw = Draw(device)
    x, weight = draw.padded(rows, depth, dtype), draw.padded(columns, depth, dtype, scale=depth**-0.5)
    bias = draw.normal(columns, dtype=dtype) if fused else None
    residual = draw.normal(rows, columns, dtype=dtype) if fused else None

    def run(picked: slice = slice(None)) -> list[torch.Tensor]:
        added = None if residual is None else residual[picked]
        return [linear(x[picked], weight, bias, residual=added, out_dtype=out_dtype)]

    return Trial(
        run=run,
        exact=lambda: [
            reference.linear(x.double(), weight.double(), None if bias is None else bias.double(), residual)
        ],
        tolerance=TOLERANCE[out_dtype or dtype],
        part=Part(partial(run, _LAST), _LAST),
    )


def _gate_up(rows: int, columns: int, depth: int, dtype: torch.dtype, activation: str, device: torch.device) -> Trial:
    draw = Draw(device)
    x = draw.normal(rows, depth, dtype=dtype)
    gate, up = draw.normal(2, columns, depth, dtype=dtype, scale=depth**-0.5)
    return Trial(
        run=lambda: [gate_up(x, gate, up, activation=activation)],
        exact=lambda: [reference.gate_up(x.double(), gate.double(), up.double(), activation)],
        tolerance=TOLERANCE[dtype],
        part=Part(lambda: [gate_up(x[_LAST], gate, up, activation=activation)], _LAST),
    )


def _packed(rows: int, columns: int, depth: int, name: str, out_dtype: torch.dtype, device: torch.device) -> Trial:
    draw, dtype = Draw(device), torch.bfloat16
    x, weight = draw.padded(rows, depth, dtype), random_weight(name, columns, depth, dtype, device)
    bias, residual = draw.normal(columns, dtype=dtype), draw.normal(rows, columns, dtype=dtype)
    return Trial(
        run=lambda: [linear(x, weight, bias, residual=residual, out_dtype=out_dtype)],
        exact=lambda: [reference.linear(x.double(), weight.decode().double(), bias.double(), residual)],
        tolerance=TOLERANCE[out_dtype],
        part=Part(lambda: [linear(x[_LAST], weight, bias, residual=residual[_LAST], out_dtype=out_dtype)], _LAST),
    )


def _packed_pair(device: torch.device) -> Trial:
    """It has no residual, so on Hopper its last row tile overlaps the one before."""
    x = Draw(device).normal(100, 1024, dtype=torch.bfloat16)
    gate, up = (random_weight("Q4_K", 16, 1024, x.dtype, device, seed) for seed in (0, 1))
    return Trial(
        run=lambda: [gate_up(x, gate, up)],
        exact=lambda: [reference.gate_up(x.double(), gate.decode().double(), up.decode().double(), "silu")],
        tolerance=TOLERANCE[x.dtype],
        part=Part(lambda: [gate_up(x[_LAST], gate, up)], _LAST),
    )


def _packed_abreast(device: torch.device) -> Trial:
    """As Q and K beside V, for as many rows as a small batch decodes."""
    x = Draw(device).normal(17, 1024, dtype=torch.bfloat16)
    weights = tuple(random_weight(name, columns, 1024, x.dtype, device) for name, columns in _ABREAST)
    return Trial(
        run=lambda: [linear(x, weights)],
        exact=lambda: [x.double() @ torch.cat([weight.decode() for weight in weights]).double().T],
        tolerance=TOLERANCE[x.dtype],
        part=Part(lambda: [linear(x[_LAST], weights)], _LAST),
    )


CASES = [
    Case("decode_unrounded", partial(_linear, 3, 80, 592, torch.bfloat16, out_dtype=torch.float32)),
    Case("prefill_bias_residual", partial(_linear, 300, 272, 192, torch.bfloat16, fused=True)),
    Case("unaligned_fp16", partial(_linear, 19, 33, 77, torch.float16, fused=True), aligned=False),
    Case("fp32", partial(_linear, 37, 45, 70, torch.float32, fused=True), aligned=False),
    Case("gate_up_decode", partial(_gate_up, 2, 112, 320, torch.bfloat16, "silu")),
    Case("gate_up_prefill_gelu", partial(_gate_up, 130, 144, 128, torch.float16, "gelu")),
    Case("packed_split", partial(_packed, 3, 48, 1280, "Q4_K", torch.float32)),
    Case("packed_abreast", _packed_abreast),
    Case("packed_pair", _packed_pair),
    Case("packed_unpacked", partial(_packed, 1030, 16, 1024, "Q4_K", torch.bfloat16)),
    Case("packed_prefill", partial(_packed, 520, 48, 1024, "MLX4_G64", torch.bfloat16)),
]
