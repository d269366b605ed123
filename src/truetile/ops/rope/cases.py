"""RoPE's cases."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.rope import reference
from truetile.ops.rope.api import Rope, rope, rope_and_cache, write_cache
from truetile.ops.rope.spec import frequency_words
from truetile.runtime.device import arch_of

_TOKENS, _LATER = 11, slice(4, None)
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def _rotation(
    spec: Rope, head_size: int, dtype: torch.dtype, device: torch.device, *, from_table: bool, inplace: bool
) -> Trial:
    draw = Draw(device)
    heads = draw.normal(_TOKENS, 7, head_size, dtype=dtype)
    positions = draw.integers(300 if from_table else 2**20, _TOKENS)
    table = spec.table(300, device) if from_table else None

    def run(tokens: slice = slice(None)) -> Sequence[torch.Tensor]:
        q, k = heads[tokens].clone().split_with_sizes((5, 2), 1)
        turned = rope(q, k, positions[tokens], spec, table=table, inplace=inplace)
        return [each for each in turned if each is not None]

    def exact() -> Sequence[torch.Tensor]:
        return reference.rope(heads.double(), None, positions, spec)[0].split_with_sizes((5, 2), 1)

    return Trial(run, exact, TOLERANCE[dtype], Part(partial(run, _LATER), _LATER))


def _cache_write(
    spec: Rope, head_size: int, dtype: torch.dtype, device: torch.device, *, normed: bool, fp8: bool
) -> Trial:
    draw = Draw(device)
    qkv = draw.normal(_TOKENS, 7, head_size, dtype=dtype)
    q_norm, k_norm = draw.normal(2, head_size, dtype=dtype) if normed else (None, None)
    positions, slots = draw.integers(40000, _TOKENS), draw.permutation(15)[:_TOKENS]
    slots[3] = -1
    k_scale, v_scale = (0.02, 0.005) if fp8 else (None, None)

    def run(exactly: bool = False) -> Sequence[torch.Tensor]:
        q, k, v = (qkv.double() if exactly else qkv).split_with_sizes((3, 2, 2), 1)
        pages = torch.zeros(2, 3, 2, 5, head_size, device=device).to(torch.float8_e4m3fn if fp8 else q.dtype)
        k_cache, v_cache = pages.transpose(2, 3)
        new_q = (reference.rope_and_cache if exactly else rope_and_cache)(
            q, k, v, positions, spec, k_cache, v_cache, slots, q_norm=q_norm, k_norm=k_norm, k_scale=k_scale,
            v_scale=v_scale,
        )  # fmt: skip
        return new_q, k_cache, v_cache

    return Trial(run, partial(run, exactly=True), TOLERANCE[dtype])


def _plain_write(device: torch.device) -> Trial:
    draw = Draw(device)
    kv, slots = draw.normal(2, _TOKENS, 3, 96, dtype=torch.bfloat16), draw.permutation(16)[:_TOKENS]
    slots[3] = -1

    def run(exactly: bool = False) -> Sequence[torch.Tensor]:
        k, v = kv.double() if exactly else kv
        k_cache, v_cache = k.new_zeros(2, 3, 8, 2 * 96).transpose(1, 2).chunk(2, 3)
        (reference.write_cache if exactly else write_cache)(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    return Trial(run, partial(run, exactly=True), 0.0)


def _frequencies_within_a_capture(device: torch.device) -> Trial:
    spec = Rope(16)

    def run() -> Sequence[torch.Tensor]:
        if (arch := arch_of(device)) is None:
            words = torch.tensor(frequency_words(spec))
        else:
            from truetile.ops.rope.angles import written_by_kernel

            words = written_by_kernel(device, arch, spec)
        high, low = (words.double() % 2**32).chunk(2)
        return [(high / 2**32 + low / 2.0**64) * math.tau]

    return Trial(run, lambda: [torch.tensor(spec.frequencies, dtype=torch.float64)], 1e-15)


CASES = [
    Case("inplace-bf16", partial(_rotation, Rope(128), 128, torch.bfloat16, from_table=False, inplace=True)),
    Case("table-head-96-fp16", partial(_rotation, Rope(96), 96, torch.float16, from_table=True, inplace=False)),
    Case(
        "interleaved-partial-yarn-fp32",
        partial(
            _rotation, Rope(24, interleaved=True, scaling=_YARN), 80, torch.float32, from_table=False, inplace=False
        ),
    ),
    Case("cache-qk-norm-bf16", partial(_cache_write, Rope(128, 1e6), 128, torch.bfloat16, normed=True, fp8=False)),
    Case("cache-fp8-qk-norm-fp32", partial(_cache_write, Rope(32), 64, torch.float32, normed=True, fp8=True)),
    Case("cache-unturned-head-96-bf16", _plain_write),
    Case("frequencies-within-a-capture", _frequencies_within_a_capture, aligned=False),
]
