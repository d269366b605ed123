"""A token's float32 bits are the same however it is prefilled, chunked, decoded, batched, split or paged."""

import math
import random
from functools import cache

import pytest
import torch
from attention_kit import Form, Sequence, assert_right, integers, running, sequences_of, split_queries, starts

import truetile
from truetile import numerics
from truetile.ops.case import same_bits

pytestmark = pytest.mark.usefixtures("poisoned")

PAGE_SIZES = [1, 16, 48, 128, 544]


class Prompts:
    """Whole prompts in a cache. A run of tokens is (prompt, end, count), and a step attends to several runs at once."""

    def __init__(self, device):
        if device.type == "cuda":  # past every zone of segments
            self.sequences = sequences_of([(n, n) for n in (40000, 2500)], device, (8, 2), (128, 128))
        else:  # three segments, so that the order of merges counts
            self.sequences = sequences_of([(n, n) for n in (270, 9)], device, (1, 1), (32, 32))
        self.device, self.length = device, len(self.sequences[0].q)
        self.caches = cache(lambda page_size: Form("paged", page_size=page_size).cache(self.sequences))
        whole = [(prompt, len(each.q), len(each.q)) for prompt, each in enumerate(self.sequences)]
        self.whole = [result.split([count for *_, count in whole]) for result in self.step(whole, 16)]

    def inputs(self, runs, page_size):
        k, v, table = self.caches(page_size)
        prompts, ends, counts = map(list, zip(*runs, strict=True))
        q = torch.cat([self.sequences[prompt].q[end - count : end] for prompt, end, count in runs])
        return q, k, v, table[prompts], integers(ends, self.device), starts(counts, self.device)

    def step(self, runs, page_size, **options):
        options.setdefault("max_queries", max(count for *_, count in runs))
        return attend(*self.inputs(runs, page_size), **options)

    def agrees(self, runs, results):
        """Whether outputs and log-sum-exps have the bits that they had when the prompts were prefilled whole."""
        wanted = (torch.cat([whole[prompt][end - count : end] for prompt, end, count in runs]) for whole in self.whole)
        return all(same_bits(result[: len(want)], want) for result, want in zip(results, wanted, strict=True))

    def skewed(self, seed, count):
        """Mostly short decodes, with some very long ones, some drafts and some chunks."""
        rng, runs = random.Random(seed), []
        for index in range(count):
            prompt = int(index % 40 != 0)
            end = rng.randint(1, len(self.sequences[prompt].q) if index % 5 == 0 else 300)
            runs.append((prompt, end, min(end, rng.choice([1] * 20 + [0, 4, 4, 90, 500]))))
        return runs


def attend(q, *inputs, **options):
    out = torch.full(q.shape, math.nan, device=q.device)
    _, lse = truetile.paged_attention(q, *inputs, return_lse=True, out=out, **options)
    return out, lse.T


@pytest.fixture(scope="module")
def prompts(device):
    return Prompts(device)


def test_the_whole_prefill_is_right(prompts):
    q, k, v = prompts.sequences[0]
    out, lse = (whole[0][-200:] for whole in prompts.whole)
    assert_right(out, lse, [Sequence(q[-200:], k, v)], causal=True)


@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_chunked(page_size, prompts):
    chunk = 5003 if prompts.length > 5003 else 100
    for start in range(0, prompts.length, chunk):
        end = min(start + chunk, prompts.length)
        runs = [(0, end, end - start)]
        assert prompts.agrees(runs, prompts.step(runs, page_size))


@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_decoded_with_keys_split_or_folded(page_size, prompts):
    runs = [(0, prompts.length, 1)]
    for workspace_bytes, split in ((2**28, 1), (0, 0)):
        work = truetile.WorkLists()
        assert prompts.agrees(runs, prompts.step(runs, page_size, work=work, workspace_bytes=workspace_bytes))
        assert split_queries(work) == split


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_decoded_and_drafted_about_every_zone_bound(page_size, prompts):
    bounds = [bound for first, length in numerics.CACHE_ZONES for bound in (first, first + length) if bound]
    for runs in ([(0, bound + offset, count)] for bound in bounds for offset in (-1, 0, 1, 2) for count in (1, 4)):
        assert prompts.agrees(runs, prompts.step(runs, page_size)), runs


@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_batched(page_size, prompts):
    runs = [(1, 9, 9), (0, 259, 7), (1, 4, 0), (0, 128, 1), (0, 129, 1), (1, 1, 1)]
    assert prompts.agrees(runs, prompts.step(runs, page_size))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_decodes_with_the_bits_of_its_prefill(kind, prompts):
    def last_token(count):
        q, k, v, *rest = prompts.inputs([(1, 2500, count)], 16)
        return [result[-1] for result in attend(q, k.to(kind), v.to(kind), *rest, max_queries=count)]

    assert all(map(same_bits, last_token(1), last_token(2500)))


def test_a_wrong_hint_changes_nothing(prompts):
    runs = [(0, 140, 40)]
    assert prompts.agrees(runs, prompts.step(runs, 16, max_queries=1))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["rule", "pointers"])
@pytest.mark.parametrize("decoding", [False, True])
@pytest.mark.parametrize("workspace_bytes", [2**28, 2**20, 0])
def test_among_hundreds_of_skewed_sequences(workspace_bytes, decoding, way, prompts, device):
    for seed in range(3):
        runs = [(prompt, end, 1 if decoding else count) for prompt, end, count in prompts.skewed(seed, 333)]
        with running(way, device):
            assert prompts.agrees(runs, prompts.step(runs, 16, workspace_bytes=workspace_bytes)), seed


@pytest.mark.gpu
@pytest.mark.parametrize("max_queries", [1, 512])
def test_replayed_in_a_graph_after_the_lengths_change(max_queries, prompts):
    def step(seed, live):
        runs = [(prompt, end, min(count, max_queries)) for prompt, end, count in prompts.skewed(seed, live)]
        return runs + [(0, 0, 0)] * (320 - live)

    _, k, v, *indices = prompts.inputs(step(0, 2), 16)
    q = k.new_full((320 * min(max_queries, 128), 8, 128), math.nan)

    def two_layers():
        work = truetile.WorkLists()
        return [attend(q, k, v, *indices, max_queries=max_queries, work=work) for _ in range(2)]

    two_layers()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers = two_layers()
    for seed, live in enumerate([320, 1, 57, 320, 0, 300]):
        runs = step(seed, live)
        queries, _, _, *new_indices = prompts.inputs(runs, 16)
        q.fill_(math.nan)[: len(queries)] = queries
        for tensor, values in zip(indices, new_indices, strict=True):
            tensor.copy_(values)
        graph.replay()
        assert all(prompts.agrees(runs, results) for results in layers), seed


def test_other_segment_bounds_give_other_bits(prompts, monkeypatch):
    runs = [(0, prompts.length, 4)]
    monkeypatch.setattr(numerics, "CACHE_ZONES", ((0, 256),))
    out, lse = prompts.step(runs, 16)
    assert not prompts.agrees(runs, (out, lse))
    torch.testing.assert_close(out, prompts.whole[0][0][-4:], atol=1e-2, rtol=0)


@pytest.mark.parametrize("form", [Form("uniform", page_size=0, shift=5), Form("paged")], ids=["shifted", "paged"])
def test_with_every_option_on(form, device):
    ((q, k, v),) = sequences_of([(30, 400)], device)
    per_head = torch.tensor([0.01, 0.02, 0.1, 0.3], device=device)
    options = {"causal": True, "window": 290, "soft_cap": 5.0, "alibi_slopes": per_head, "sinks": per_head}
    chunk = Form("paged").attend([Sequence(q, k, v)], **options)
    decoded = form.attend([Sequence(q[20:21], k[:391], v[:391])], **options)
    assert all(same_bits(whole[20:21], alone) for whole, alone in zip(chunk, decoded, strict=True))
