"""Seeded random combinations of attention's features, against the formula in float64."""

import math
import random

import pytest
import torch
from attention_kit import Form, Sequence, assert_right, running, sequences_of

PLAIN_SIZES = [(size, size) for size in range(32, 257, 8)] + [(192, 128)]
# A plain combination keeps to what the scheduled pipeline takes.
COMBINATIONS = [(True, sizes) for sizes in PLAIN_SIZES] + [(False, sizes) for sizes in [*PLAIN_SIZES, (512, 512)]]
INTERPRETED = COMBINATIONS[1:30:7] + COMBINATIONS[30::3] + COMBINATIONS[-2:-1]

pytestmark = pytest.mark.usefixtures("poisoned")


def name(combination):
    plain, (head_size, value_size) = combination
    return f"{'plain' if plain else 'any'}-{head_size}-{value_size}"


def draw_form(rng, plain):
    kind = rng.choice(["dense", "dense", "padded", "ragged", "paged", "paged", "uniform"])
    storage = rng.choice(["own", "fused", "sliced"] + ["unaligned"] * (not plain))
    if kind in ("dense", "padded", "ragged"):
        return Form(kind, layout="bshd" if kind == "ragged" else rng.choice(["bshd", "bhsd"]), storage=storage)
    if plain:
        return Form(kind, page_size=rng.choice([0, 8, 16, 48, 64, 128, 256, 544]), storage=storage)
    return Form(
        kind,
        page_size=rng.choice([0, 1, 5, 16, 100, 128, 544]),
        storage=storage,
        shift=rng.choice([0, 0, 21]),
        cache_dtype=rng.choice([None, torch.float8_e4m3fn, torch.float8_e5m2]),
    )


def draw_lengths(rng, form, most_sequences, most_queries, most_keys):
    """The first sequence is never tiny, so that there are errors to compare. The others may be empty."""
    lengths = [(rng.choice([1, 3, rng.randint(2, most_queries), most_queries]), rng.randint(most_keys // 2, most_keys))]
    if form.kind == "dense" and rng.random() < 0.3:
        lengths = [(most_queries, most_queries * 2 // 3)]
    for _ in range(rng.randrange(most_sequences)):
        queries, keys = (rng.choice([0, 1, *rng.sample(range(most), 3)]) for most in (most_queries, most_keys))
        lengths.append({"dense": lengths[0], "uniform": (lengths[0][0], keys)}.get(form.kind, (queries, keys)))
    return lengths


def draw_extras(rng, form, lengths, heads, dtype, device):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))

    def uniform(*shape):
        return torch.rand(shape, generator=generator).to(device)

    queries, keys = (max(each) for each in zip(*lengths, strict=True))
    reach = rng.randint(2, keys)
    offered = {
        "window": rng.choice([reach, (reach, None), (None, reach // 4), (reach, reach // 3)]),
        "soft_cap": rng.choice([2.0, 50.0]),
        "alibi_slopes": uniform(*rng.choice([(heads,), (len(lengths), heads)])) * 0.3,
        "sinks": (uniform(heads) * 6).to(rng.choice([dtype, torch.float32])),
    }
    if form.kind in ("dense", "padded"):
        bias = uniform(rng.choice([1, len(lengths)]), rng.choice([1, heads]), rng.choice([1, queries]), keys) * 4
        offered["bias"] = bias.masked_fill(bias < 0.5, -math.inf).to(rng.choice([dtype, torch.float32]))
    extras = {option: value for option, value in offered.items() if rng.random() < 0.45}
    return extras | ({"k_scale": 0.7, "v_scale": 2.3} if form.cache_dtype else {})


def check(combination, device, most_heads, *limits):
    (plain, sizes), rng = combination, random.Random(name(combination))
    form, dtype = draw_form(rng, plain), rng.choice([torch.float16, torch.bfloat16])
    options = {"causal": rng.choice([False, True, True, "top_left"]), "scale": rng.choice([None, None, 0.17])}
    out_dtype, return_lse = rng.choice([None, dtype]), rng.random() < 0.6
    group = rng.choice([1, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 71])
    kv_heads = min(rng.randint(1, 4), max(most_heads // group, 1))
    lengths = draw_lengths(rng, form, *limits)
    sequences = sequences_of(lengths, device, (kv_heads * group, kv_heads), sizes, dtype, rng.getrandbits(32))
    if form.cache_dtype:
        sequences = [Sequence(q, *(x.to(form.cache_dtype).to(dtype) for x in kv)) for q, *kv in sequences]
    if not plain:
        options |= draw_extras(rng, form, lengths, kv_heads * group, dtype, device)
    out, lse = form.attend(sequences, out_dtype=out_dtype, return_lse=return_lse, **options)
    assert out.dtype == dtype
    assert_right(out, lse, sequences, **options)


@pytest.mark.parametrize("combination", COMBINATIONS, ids=name)
def test_reference(combination, references):
    check(combination, torch.device("cpu"), 8, 3, 20, 60)


def test_reference_over_more_queries_than_it_takes_at_once(references):
    sequences = sequences_of([(600, 640)], "cpu", (2, 1), (32, 32))
    options = {"causal": True, "window": 300, "alibi_slopes": torch.tensor([0.01, 0.2])}
    assert_right(*Form("ragged").attend(sequences, **options), sequences, **options)


@pytest.mark.parametrize("combination", INTERPRETED, ids=name)
def test_kernel_at_small_sizes(combination, device):
    if device.type != "cpu":
        pytest.skip("a GPU runs every combination at full size")
    check(combination, device, 4, 2, 12, 200)


@pytest.mark.gpu
@pytest.mark.parametrize("combination", COMBINATIONS, ids=name)
def test_kernel(combination, device):
    with running("scheduled" if combination[0] else "rule", device):
        check(combination, device, 32, 6, 700, 2600)
