"""The fused QK norm, rotation and cache write."""

import pytest
import torch

from truetile import Rope, rms_norm, rope, rope_and_cache
from truetile.arch import lookup
from truetile.errors import InputError, UnsupportedError
from truetile.ops.case import Draw, same_bits
from truetile.runtime.device import cpu_as


def indices(values, device):
    return torch.tensor(values, device=device)


@pytest.mark.parametrize(
    ("head_size", "spec", "from_table", "dtype"),
    [
        (128, Rope(128), False, torch.float32),
        (128, Rope(128), True, torch.bfloat16),
        (96, Rope(96), False, torch.float32),
        (72, Rope(24, interleaved=True), True, torch.float32),
        (256, Rope(64), False, torch.float16),
    ],
)
def test_bits_equal_the_separate_ops(head_size, spec, from_table, dtype, device, poisoned):
    draw = Draw(device)
    q, k, v = draw.normal(6, 7, head_size, dtype=dtype).split((3, 2, 2), 1)
    q_norm, k_norm = draw.normal(2, head_size, dtype=dtype)
    positions, slots = draw.integers(500, 6), draw.permutation(12)[:6]
    table = spec.table(500, device) if from_table else None
    k_cache, v_cache = torch.empty(4, 2, 3, 2 * head_size, dtype=dtype, device=device).transpose(1, 2).chunk(2, 3)
    options = {"table": table, "q_norm": q_norm, "k_norm": k_norm, "eps": 0.01}
    new_q = rope_and_cache(q, k, v, positions, spec, k_cache, v_cache, slots, **options)
    want_q, want_k = rope(rms_norm(q, q_norm, 0.01), rms_norm(k, k_norm, 0.01), positions, spec, table=table)
    assert new_q.is_contiguous()
    assert same_bits(new_q, want_q)
    for cache, want in ((k_cache, want_k), (v_cache, v)):
        assert same_bits(cache.flatten(0, 1)[slots], want)
        assert (~cache.isnan()).sum() == want.numel()


@pytest.mark.parametrize("pages", [0, 2])
def test_a_slot_outside_the_cache_writes_nothing(pages, anywhere, poisoned):
    x, memory = torch.ones(5, 1, 8, device=anywhere), torch.zeros(2, pages + 2, 3, 1, 8, device=anywhere)
    slots, positions = indices([-1, 6, 2**32, -(2**40), 5], anywhere), indices([0] * 5, anywhere)
    assert torch.equal(rope_and_cache(x, x, x, positions, Rope(8), *memory[:, 1:-1], slots), x)
    assert memory.sum() == memory[:, pages, 2].sum() == (16 if pages else 0)


def test_page_offsets_are_64_bit(device):
    memory = torch.empty(2**31 + 2048, dtype=torch.float16, device=device)
    k_cache, v_cache = memory.as_strided((2, 3, 16, 1, 64), (1024, 2**30, 64, 64, 1)).zero_()
    x = torch.ones(1, 1, 64, dtype=torch.float16, device=device)
    rope_and_cache(x, x, x, indices([0], device), Rope(64), k_cache, v_cache, indices([37], device).int())
    assert [(cache[2, 5].sum(), cache.sum()) for cache in (k_cache, v_cache)] == [(64, 64)] * 2


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_is_scaled_and_saturates(dtype, anywhere):
    largest = torch.finfo(dtype).max
    x = torch.tensor([3, -6, 1e9, -1e9, 0, 1.03, 1.49, 12], device=anywhere).bfloat16().view(1, 1, 8)
    v = x.clone()
    v[0, 0, 3:5] = torch.tensor([-torch.inf, torch.nan])
    k_cache, v_cache = torch.zeros(2, 1, 1, 1, 8, device=anywhere).to(dtype)
    zero = indices([0], anywhere)
    rope_and_cache(x, x, v, zero, Rope(8), k_cache, v_cache, zero, k_scale=0.5)
    assert k_cache.float().flatten().tolist() == [6, -12, largest, -largest, 0, 2, 3, 24]
    expected = [3, -6, largest, -largest, torch.nan, 1, 1.5, 12]
    assert v_cache.float().flatten().tolist() == pytest.approx(expected, abs=0, nan_ok=True)


def test_no_tokens(anywhere):
    x, none = torch.ones(0, 2, 8, device=anywhere), indices([], anywhere).int()
    caches = torch.zeros(2, 1, 4, 2, 8, device=anywhere)
    assert rope_and_cache(x, x, x, none, Rope(8), *caches, none).shape == x.shape
    assert not caches.any()


def arguments(cache_dtype=torch.float32):
    x, caches = torch.ones(3, 2, 8), torch.zeros(2, 1, 4, 2, 8).to(cache_dtype)
    named = {"positions": torch.arange(3), "spec": Rope(8), "slots": torch.arange(3)}
    return {"q": x, "k": x, "v": x, "k_cache": caches[0], "v_cache": caches[1], **named}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": torch.ones(3, 1, 8)}, "v must have shape"),
        ({"k_cache": torch.zeros(1, 2, 4, 8)}, "k_cache must have shape"),
        ({"k_cache": torch.zeros(1, 4, 2, 8).half()}, "k_cache must be float32 or float8"),
        ({"v_cache": torch.zeros(2, 4, 2, 8)}, "v_cache must have shape"),
        (dict.fromkeys(("k_cache", "v_cache"), torch.zeros(1, 4, 2, 8)), "share memory"),
        ({"slots": torch.arange(4)}, "slots must have shape"),
        ({"k_norm": torch.ones(16)}, "k_norm must have shape"),
        ({"eps": float("nan")}, "eps"),
        ({"k_scale": 2.0}, "k_scale is for an fp8 cache"),
        (arguments(torch.float8_e5m2) | {"v_scale": 0.0}, "v_scale must be positive"),
        (arguments(torch.float8_e5m2) | {"v_scale": torch.ones(())}, "v_scale must be a Python float"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        rope_and_cache(**arguments() | changes)


def test_e4m3_is_refused_on_a_chip_without_it():
    with cpu_as(lookup("sm_80")), pytest.raises(UnsupportedError, match="use float8_e5m2"):
        rope_and_cache(**arguments(torch.float8_e4m3fn))
