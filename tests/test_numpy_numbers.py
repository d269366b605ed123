"""A NumPy number gives the bits of the Python number that it equals."""

import numpy as np
import pytest
import torch
from attention_kit import DTYPE, Form, integers, sequences_of

import truetile
from truetile.compat.flash_attn import flash_attn_func
from truetile.compat.flashinfer import apply_rope_with_cos_sin_cache
from truetile.compat.vllm import unified_attention
from truetile.formats.gguf import from_gguf
from truetile.formats.mlx import from_mlx
from truetile.ops.case import Draw, same_bits


def paged(whole, real, device):
    (sequence,) = sequences_of([(1, 20)], device)
    inputs = sequence.q, *Form("paged").cache([sequence]), integers([20], device), integers([0, 1], device)
    options = {"max_queries": whole(1), "workspace_bytes": whole(2**20), "scale": real(0.25)}
    return [truetile.paged_attention(*inputs, window=window, **options) for window in (whole(5), (whole(3), None))]


def drop_ins(whole, real, device):
    (sequence,) = sequences_of([(1, 20)], device)
    (k, v, table), out = Form("paged").cache([sequence]), torch.empty_like(sequence.q)
    lengths = integers([0, 1], device), whole(1), integers([20], device), whole(20)
    unified_attention(sequence.q, k, v, out, *lengths, real(0.25), True, (-1, -1), table, real(1.5), None, None, None)
    return [out, flash_attn_func(*(tensor[None] for tensor in sequence), softcap=whole(2))]


def norm(whole, real, device):
    x = Draw(device).normal(3, 64, dtype=DTYPE)
    return [truetile.rms_norm(x, x[0], real(0.5)), *truetile.add_rms_norm(x, x, x[0], real(0.5))]


def rope(whole, real, device):
    spec = truetile.Rope(whole(64), real(10000), scaling={"rope_type": "linear", "factor": real(3)})
    x, slots, table = (
        Draw(device).normal(2, 1, 64, dtype=DTYPE),
        integers([1, 999], device),
        spec.table(whole(1000), device),
    )
    caches = torch.zeros((2, 1, 2, 1, 64), device=device).to(torch.float8_e5m2)
    q = truetile.rope_and_cache(x, x, x, slots, spec, *caches, slots, k_scale=real(0.75), v_scale=whole(3))
    return [q, caches, table, *apply_rope_with_cos_sin_cache(slots, x[:, 0], x[:, 0], whole(64), table)]


def moe(whole, real, device):
    draw = Draw(device)
    shapes = (2, 32), (4, 32), (4, 16, 32), (4, 16, 32), (4, 32, 16)
    return [truetile.moe(*(draw.normal(*shape, dtype=DTYPE) for shape in shapes), top_k=whole(2))]


def formats(whole, real, device):
    draw = Draw(device)
    scales = draw.normal(2, 1, dtype=DTYPE)
    mlx = from_mlx(draw.integers(2**30, 2, 8), scales, scales, whole(4), whole(64), DTYPE)
    return [
        mlx.decode(),
        from_gguf(type_name="Q8_0", blocks=draw.integers(64, 2, 34).byte(), depth=whole(32), dtype=DTYPE).decode(),
    ]


@pytest.mark.parametrize("run", [paged, drop_ins, norm, rope, moe, formats])
def test_numpy_numbers_are_taken(run, anywhere):
    pairs = zip(run(np.int32, np.float32, anywhere), run(int, float, anywhere), strict=True)
    assert all(same_bits(a, b) for a, b in pairs)
