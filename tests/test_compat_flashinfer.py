"""FlashInfer's RoPE calls, against the formulas that it documents."""

import inspect
import math

import pytest
import torch

from truetile.compat import flashinfer
from truetile.errors import InputError
from truetile.ops.case import TOLERANCE, Draw, relative_error, same_bits

PLAIN = {"rotary_dim": None, "interleave": False, "rope_scale": 1, "rope_theta": 1e4}
LLAMA = PLAIN | {
    "rope_scale": 8,
    "rope_theta": 5e5,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "old_context_len": 8192,
}
SIGNATURES = {
    "apply_rope": ("q k indptr offsets", PLAIN),
    "apply_rope_pos_ids": ("q k pos_ids", PLAIN),
    "apply_llama31_rope": ("q k indptr offsets", LLAMA),
    "apply_llama31_rope_pos_ids": ("q k pos_ids", LLAMA),
    "apply_rope_with_cos_sin_cache": ("positions query key head_size cos_sin_cache", {"is_neox": True}),
}
INDPTR, OFFSETS, POSITIONS = [0, 2, 2, 5], [7000, 3, 90], [7000, 7001, 90, 91, 92]


def turned(x, angles, interleave):
    size = 2 * angles.shape[1]
    x = x.double().cpu()
    pairs = x[..., :size].unflatten(2, (-1, 2)) if interleave else x[..., :size].unflatten(2, (2, -1)).mT
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles[:, None])))
    return x


@pytest.mark.parametrize("suffix", ["", "_inplace"])
@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name, suffix):
    required, defaults = SIGNATURES[name]
    expected = dict.fromkeys(required.split(), inspect.Parameter.empty) | defaults
    parameters = inspect.signature(getattr(flashinfer, name + suffix)).parameters.values()
    assert [(parameter.name, parameter.default) for parameter in parameters] == list(expected.items())


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("name", list(SIGNATURES)[:4])
def test_angles_from_positions(name, changed, anywhere):
    changes = {"rotary_dim": 32, "interleave": True, "rope_scale": 3, "rope_theta": 2e4} if changed else {}
    if changed and "llama" in name:
        changes |= {"low_freq_factor": 2, "high_freq_factor": 9, "old_context_len": 2048}
    options = SIGNATURES[name][1] | changes
    size = options["rotary_dim"] or 64
    frequencies = options["rope_theta"] ** (-torch.arange(0, size, 2).double() / size)
    kept = 0
    if "llama" in name:
        low, high = options["low_freq_factor"], options["high_freq_factor"]
        kept = ((frequencies * options["old_context_len"] / math.tau - low) / (high - low)).clamp(0, 1)
    angles = torch.tensor(POSITIONS)[:, None] * frequencies * (kept + (1 - kept) / options["rope_scale"])

    inputs = Draw(anywhere).normal(5, 3, 64, dtype=torch.float16).split((2, 1), 1)
    lists = [POSITIONS] if "pos_ids" in name else [INDPTR, OFFSETS]
    where = [torch.tensor(values, dtype=torch.int32, device=anywhere) for values in lists]
    results = getattr(flashinfer, name)(*inputs, *where, **changes)
    for result, x in zip(results, inputs, strict=True):
        assert relative_error(result, turned(x, angles, changed)) <= TOLERANCE[torch.float16]
    assert getattr(flashinfer, name + "_inplace")(*inputs, *where, **changes) is None
    assert all(map(same_bits, inputs, results))


@pytest.mark.parametrize("is_neox", [True, False])
def test_angles_from_a_cache(is_neox, anywhere):
    draw = Draw(anywhere)
    inputs = draw.normal(5, 3 * 64, dtype=torch.bfloat16).split((128, 64), 1)
    angles, positions = draw.normal(9, 16, dtype=torch.float32), draw.integers(9, 5).long()
    cache = torch.cat((angles.cos(), angles.sin()), 1)
    results = flashinfer.apply_rope_with_cos_sin_cache(positions, *inputs, 64, cache, is_neox)
    for result, x in zip(results, inputs, strict=True):
        expected = turned(x.unflatten(1, (-1, 64)), angles[positions].double().cpu(), not is_neox)
        assert relative_error(result, expected.flatten(1)) <= TOLERANCE[torch.bfloat16]
    assert flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, *inputs, 64, cache, is_neox) is None
    assert all(map(same_bits, inputs, results))


@pytest.mark.parametrize(("indptr", "offsets", "moved"), [([1, 3], [5], [1, 2]), ([0], [], [])])
def test_rows_outside_every_sequence_keep_their_values(indptr, offsets, moved, anywhere):
    q, k = torch.ones(2, 5, 1, 8, device=anywhere)
    flashinfer.apply_rope_inplace(q, k, *(torch.tensor(x, device=anywhere).int() for x in (indptr, offsets)))
    assert [row for row in range(5) if (q[row] != 1).any()] == moved


@pytest.mark.gpu
def test_the_ragged_form_replays_in_a_graph(device):
    q, k = Draw(device).normal(2, 5, 2, 64, dtype=torch.float16)
    indptr, offsets = torch.tensor(INDPTR, device=device), torch.zeros(3, dtype=torch.int64, device=device)
    flashinfer.apply_rope(q, k, indptr, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = flashinfer.apply_rope(q, k, indptr, offsets)
    offsets.copy_(torch.tensor(OFFSETS))
    graph.replay()
    assert all(map(same_bits, replayed, flashinfer.apply_rope_pos_ids(q, k, torch.tensor(POSITIONS, device=device))))


def test_bad_input_is_refused():
    q, at = torch.ones(3, 2, 8), torch.arange(3)
    with pytest.raises(InputError, match="indptr must have shape"):
        flashinfer.apply_rope(q, q, at, at)
    with pytest.raises(InputError, match="cos_sin_cache must be float32"):
        flashinfer.apply_rope_with_cos_sin_cache(at, q.flatten(1), q.flatten(1), 8, torch.ones(3, 8).half())
    with pytest.raises(InputError, match="query must have shape"):
        flashinfer.apply_rope_with_cos_sin_cache(at, q.flatten(1), q.flatten(1), 6, torch.ones(3, 4))
