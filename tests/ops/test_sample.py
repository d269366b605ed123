"""Sampling: what is drawn, where the cuts fall, and what cannot disturb a row."""

import math
import random

import pytest
import torch
import triton
import triton.language as tl

import truetile
from truetile.arch import CHIPS
from truetile.errors import InputError, UnsupportedError
from truetile.ops.case import Draw
from truetile.ops.sample import kernels, plan, reference
from truetile.ops.sample.noise import _gumbel, noise_of, noise_of_run

INF, NAN = math.inf, math.nan
CPU = torch.device("cpu")


def settings(device, rows, temperature=1.0, top_k=0, top_p=1.0, seeds=0, positions=0):
    given = (temperature, top_k, top_p, seeds, positions)
    dtypes = (torch.float32, torch.int32, torch.float32, torch.int64, torch.int32)
    return [torch.tensor(v, dtype=t).expand(rows).contiguous().to(device) for v, t in zip(given, dtypes, strict=True)]


def draw(logits, **given):
    return truetile.sample(logits, *settings(logits.device, len(logits), **given)).tolist()


def exact(logits, **given):
    return reference.sample(logits.cpu().double(), *settings(CPU, len(logits), **given)).tolist()


def test_generator_is_philox():
    """The published answer of Philox4x32-10 for a key and a counter of zeros."""
    assert reference.random_words(0, 0, 4, CPU).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@triton.jit
def fill(out, seed, position, words):
    offsets = tl.arange(0, 256)
    tl.store(out + offsets, noise_of_run(tl.load(seed), tl.load(position), tl.program_id(0) + 512, 256))
    tl.store(out + 256 + offsets, noise_of(tl.load(seed), tl.load(position), 512 + offsets))
    tl.store(out + 512 + offsets, _gumbel(tl.load(words + offsets).to(tl.uint32)))


def test_kernels_draw_the_noise_of_the_reference(device):
    seed, position = -(2**62) - 12345, 2**31 - 1
    extremes = torch.tensor([0, 1, 2**28 - 1, 2**28, 2**32 - 1, 77, 2**20, 2**31]).repeat(32)
    out = torch.zeros(3, 256, device=device)
    fill[(1,)](out, torch.tensor([seed], device=device), torch.tensor([position], device=device), extremes.to(device))
    words = torch.stack([reference.random_words(seed, position, 768, CPU)[512:], extremes])
    assert torch.equal(out[0], out[1])
    assert out.isfinite().all()
    torch.testing.assert_close(out[1:].cpu(), reference.gumbel(words, torch.float32), rtol=0, atol=4e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_greedy_takes_the_lowest_of_equal_logits(anywhere, dtype):
    logits = torch.full((3, 2100), -1.0, dtype=dtype, device=anywhere)
    logits[0, [1500, 1030, 2099]] = 4
    logits[1, 7], logits[1, 1200] = -0.0, 0.0
    tokens = truetile.sample(logits)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == [1030, 7, 0]


@pytest.mark.parametrize("given", [{"temperature": 0.0}, {}, {"top_k": 3, "top_p": 0.9}], ids=str)
def test_nan_and_infinity(anywhere, poisoned, given):
    logits = torch.full((5, 1030), NAN, device=anywhere)
    logits[1, 1:500] = -INF
    logits[2, :9], logits[2, 1027] = -INF, -3.4e38
    logits[3, 4], logits[3, 600], logits[3, 1029] = 3e38, INF, INF
    logits[4] = Draw(anywhere).normal(1030, dtype=torch.float32)
    assert draw(logits, **given) == [0, 0, 1027, 600, *exact(logits[4:], **given)]


def test_settings_out_of_range_in_tensors(anywhere):
    logits = Draw(anywhere).normal(1, 300, dtype=torch.float32).repeat(8, 1)
    best, (plain,), (hottest,) = logits[0].argmax().item(), exact(logits[:1]), exact(logits[:1], temperature=1e9)
    assert best != plain
    tokens = draw(
        logits,
        temperature=[NAN, -1, 1e-37, INF, 1, 1, 1, 1],
        top_k=[0, 0, 0, 0, -4, 2**31 - 1, 0, 0],
        top_p=[1, 1, 0.5, 1, NAN, 7, 0, -INF],
    )
    assert tokens == [best, best, best, hottest, plain, plain, best, best]


# Probabilities 0.4, 0.2, 0.2, 0.15 and 0.05, over two chunks.
SHARES = {1026: 0.4, 3: 0.2, 1025: 0.2, 700: 0.15, 40: 0.05}


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(1, 1.0, 1), (2, 1.0, 3), (4, 1.0, 4), (0, 0.399, 1), (0, 0.401, 3), (0, 0.801, 4), (4, 0.83, 3), (4, 0.85, 4)],
)
def test_cuts_keep_ties_and_top_p_follows_top_k(anywhere, top_k, top_p, kept):
    """A seed is found at which each token wins, and then the last one kept must still win and the next must not."""
    logits, ranked = torch.full((1, 1030), -INF), list(SHARES)
    logits[0, ranked] = torch.tensor(list(SHARES.values())).log()
    winners = (ranked[kept - 1], ranked[kept])
    seeds = [next(seed for seed in range(999) if exact(logits, seeds=seed) == [winner]) for winner in winners]
    inside, outside = draw(logits.repeat(2, 1).to(anywhere), top_k=top_k, top_p=top_p, seeds=seeds)
    assert inside == winners[0]
    assert outside in ranked[:kept]


def test_cuts_are_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    chance = random.Random(0)
    for seed in range(40):
        logits = Draw(CPU, seed).normal(1, 500, dtype=torch.float64, scale=3)
        temperature, top_k, top_p = chance.uniform(0.3, 2), chance.choice([1, 5, 80, 500]), chance.random()
        scores = transformers.TopKLogitsWarper(top_k)(None, logits / temperature)
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
        assert torch.equal(logits >= reference.cut(logits[0], temperature, top_k, top_p), scores.isfinite())


def random_rows(device, rows, vocabulary, dtype):
    chance = random.Random(vocabulary)
    scales = torch.tensor([chance.choice([0.1, 1, 4]) for _ in range(rows)], device=device)
    logits = (Draw(device).normal(rows, vocabulary, dtype=torch.float32) * scales[:, None] - 2).to(dtype)
    choices = {
        "temperature": [0, 0.3, 0.7, 1, 1, 5],
        "top_k": [0, 0, 2, 50, 1500],
        "top_p": [1, 0.05, 0.5, 0.95],
        "seeds": [0, 1, -1, 2**63 - 1],
        "positions": range(10**6),
    }
    return logits, {name: [chance.choice(values) for _ in range(rows)] for name, values in choices.items()}


def test_a_row_does_not_depend_on_its_batch_or_strides(anywhere, poisoned, monkeypatch):
    monkeypatch.setattr(kernels, "ROWS_AT_ONCE", 4)
    logits, given = random_rows(anywhere, 6, 2050, torch.bfloat16)
    tokens = draw(logits, **given)
    assert tokens == exact(logits, **given)
    padded = torch.full((2060, 3), INF, dtype=logits.dtype, device=anywhere)
    padded[3:2053, 1] = logits[5]
    assert draw(padded[3:2053, 1:2].T, **{name: values[5] for name, values in given.items()}) == tokens[5:]


@pytest.mark.gpu
@pytest.mark.parametrize(("vocabulary", "dtype"), [(151936, torch.bfloat16), (248320, torch.float32)])
def test_real_vocabularies_in_a_graph(device, vocabulary, dtype):
    logits, given = random_rows(device, 70, vocabulary, dtype)
    tensors, out = settings(device, 70, temperature=0.0), torch.zeros(70, dtype=torch.int32, device=device)
    truetile.sample(logits, *tensors, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        truetile.sample(logits, *tensors, out=out)
    for tensor, values in zip(tensors, settings(device, 70, **given), strict=True):
        tensor.copy_(values)
    graph.replay()
    assert out.tolist() == exact(logits, **given)


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1.0, 8), (6, 0.9, 5)])
def test_frequencies_match_the_softmax(device, references, varied, top_k, top_p, kept):
    """On the kernels with a GPU. The interpreter is too slow, and is shown elsewhere to draw as the reference does."""
    draws = 200_000 if device.type == "cuda" else 2000
    logits = torch.linspace(0, -1.75, 8, device=device)
    tokens = draw(logits.expand(draws, 8), temperature=0.8, top_k=top_k, top_p=top_p, **{varied: list(range(draws))})
    counts, expected = torch.tensor(tokens).bincount(), (logits[:kept].cpu() / 0.8).softmax(0) * draws
    assert len(counts) == kept
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    assert torch.special.gammaincc(torch.tensor((kept - 1) / 2), chi_squared / 2) > 1e-3


def test_offsets_beyond_32_bits(device):
    memory = torch.empty(2**31 + 3, dtype=torch.float16, device=device)
    for strides in ((2**30, 1), (1, 2**30)):
        logits = memory.as_strided((3, 3), strides).copy_(torch.eye(3))
        assert truetile.sample(logits).tolist() == [0, 1, 2]


def test_out_is_written_and_nothing_beside_it(anywhere):
    buffer = torch.full((3, 2), -5, device=anywhere)
    out = buffer[:, 1]
    assert truetile.sample(torch.eye(3, device=anywhere), out=out) is out
    assert buffer.tolist() == [[-5, 0], [-5, 1], [-5, 2]]


def test_no_rows_and_one_token(anywhere):
    assert draw(torch.zeros(0, 9, device=anywhere)) == []
    assert draw(torch.zeros(1, 1, device=anywhere), top_p=0.5) == [0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", torch.zeros(5)),
        ("logits", torch.zeros(2, 0)),
        ("logits", torch.zeros(2, 5, dtype=torch.int32)),
        ("temperature", -1),
        ("temperature", NAN),
        ("temperature", torch.ones(3)),
        ("temperature", torch.ones(2, device="meta")),
        ("top_k", 2.5),
        ("top_k", torch.ones(2)),
        ("top_p", 1.5),
        ("top_p", None),
        ("seeds", 2**63),
        ("positions", -1),
        ("out", torch.zeros(2)),
        ("out", torch.zeros(1, dtype=torch.int32).expand(2)),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(InputError, match=f"^{name} "):
        truetile.sample(**{"logits": torch.zeros(2, 5), name: value})


def test_an_absurd_vocabulary_is_refused():
    with pytest.raises(UnsupportedError, match="at most"):
        truetile.sample(torch.zeros(1, 1).expand(1, plan.LARGEST_VOCABULARY + 1))


@pytest.mark.parametrize("arch", CHIPS.values(), ids=CHIPS)
def test_planner(arch):
    chance = random.Random(0)
    for vocabulary in [1, plan.LARGEST_VOCABULARY] + [int(2 ** chance.uniform(0, 22)) for _ in range(100)]:
        problem = plan.Problem(vocabulary)
        picked, legal = plan.planner(problem, arch), plan.candidates(problem, arch)
        assert picked in legal and picked.why
        assert all(candidate.lanes * plan.CHUNK >= vocabulary for candidate in legal)


def test_an_out_that_overlaps_an_input_is_refused():
    logits, memory = torch.zeros(2, 4), torch.zeros(3, dtype=torch.int32)
    with pytest.raises(InputError, match=r"^out lies within the memory of positions"):
        truetile.sample(logits, positions=memory[:2], out=memory[1:])
    with pytest.raises(InputError, match=r"^out lies within the memory of logits"):
        truetile.sample(logits, out=logits.view(torch.int32)[:, 0])
