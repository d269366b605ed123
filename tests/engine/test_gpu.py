"""Accuracy, the promise, warm-up and memory on a GPU. Run with -s to see the figures."""

import gc
import json
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from tiny_models import REAL_MODEL, chunk_ends, logits_by_length, random_tokens, write_tiny_model

import truetile
from truetile import numerics
from truetile.engine.api import Engine, load_random
from truetile.engine.limits import Limits
from truetile.models.config import describe
from truetile.models.shapes import named_shape, random_weights
from truetile.models.weights import parameter_count
from truetile.tools.verify.report import verify

pytestmark = pytest.mark.gpu

LENGTH = 2700  # through three of numerics.CACHE_ZONES
PROMPT = random_tokens(LENGTH, vocabulary=8000)
LIMITS = {"cache_tokens": 32768, "max_batch": 32, "chunk_tokens": 4096}
EDITED = {"temperature": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {5: 2}}
PROSE = (
    "The river rose through the night, and by morning the lower fields were under water. The farmers had moved their "
    "sheep to the hill on the evening before, because the miller, who had kept a record of the rain for forty years, "
    "told them that it would. Nobody knew how he could be so sure. He said that it was only a matter of adding up."
)


@pytest.fixture(scope="module")
def real(device):
    return timed_load(lambda: truetile.load(REAL_MODEL, device=device, **LIMITS))


@pytest.fixture(scope="module")
def wide(device):
    return timed_load(lambda: load_random(named_shape("qwen3-8b", num_hidden_layers=2), device=device, **LIMITS))


@pytest.fixture(scope="module")
def packed(device):
    config, mixed = named_shape("qwen3-8b", num_hidden_layers=4), partial(random_weights, quantisation="Q4_K_M")
    return timed_load(lambda: load_random(replace(config, packed=True), make_weights=mixed, device=device, **LIMITS))


@pytest.fixture(params=["real", "wide", "packed"])
def engine(request):
    return request.getfixturevalue(request.param)


def timed_load(load):
    start = time.perf_counter()
    engine = load()
    print(f"\n{engine.description}: loaded in {time.perf_counter() - start:.1f} s")
    return engine


def differing(found, expected):
    """The lengths after which any logit differs."""
    shared = sorted(found.keys() & expected.keys())
    ours, theirs = (torch.stack([logits[length] for length in shared]) for logits in (found, expected))
    assert theirs.isfinite().all() and theirs.std() > 0.1
    wrong = (ours.view(torch.int32) != theirs.view(torch.int32)).any(1).tolist()
    return [length for length, is_wrong in zip(shared, wrong, strict=True) if is_wrong]


def test_no_kernel_compiles_after_loading(engine):
    """This comes first, so that no other test can have compiled a kernel for it."""
    from truetile.runtime.compiling import watching_compiles

    lengths = [*range(1, 201), 255, 513, 1000, 1537, 2049, 3000, 4097, 5000]
    with watching_compiles() as compiled:
        for length in lengths:
            engine.generate([random_tokens(length, seed=length)], max_tokens=2)
        for length in (2, 3, 6, 20, 40, 100, 200, 700):
            engine.generate([random_tokens(length)], max_tokens=3, **EDITED, logprobs=2, prompt_logprobs=2)
        for count in (2, 3, 5, 17, 31, 45):
            prompts = [random_tokens(length) for length in lengths[::-1][:: len(lengths) // count]]
            engine.generate(prompts, max_tokens=5, temperature=0.8, top_k=20, top_p=0.9)
            engine.generate([[index] * (1 + index % 3) for index in range(count)], max_tokens=3)
    assert compiled == []


def test_logits_are_within_twice_the_error_of_transformers_in_bfloat16(real, device):
    transformers = pytest.importorskip("transformers")
    prompt = real.generate(PROSE * 4, max_tokens=0).prompt_token_ids

    def peer(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype).to(device)
        with torch.no_grad():
            return model(torch.tensor([prompt], device=device)).logits[0].float()

    exact, rounded = peer(torch.float32), peer(torch.bfloat16)
    ours = torch.stack(list(logits_by_length(real, prompt, chunk_ends(len(prompt), 1)).values()))
    for name, size in (("largest", torch.amax), ("mean", torch.mean)):
        our_error, their_error = (size((logits - exact).abs()).item() for logits in (ours, rounded))
        print(f"\n{name} error over {len(prompt)} tokens: ours {our_error:.4f}, transformers in bf16 {their_error:.4f}")
        assert our_error <= 2 * their_error


def test_logits_are_the_same_bits_every_way(engine):
    singles = chunk_ends(LENGTH, 1)
    decoded = logits_by_length(engine, PROMPT, singles)
    ways = {
        "whole": ([LENGTH], {}),
        "whole, among 31": ([LENGTH], {"company": 31}),
        "chunks of 2,048": (chunk_ends(LENGTH, 2048), {}),
        "chunks of 2,048, eager": (chunk_ends(LENGTH, 2048), {"eager": True}),
        "chunks of 900": (chunk_ends(LENGTH, 900), {}),
        "chunks of 100": (chunk_ends(LENGTH, 100), {}),
        "chunks of 50": (chunk_ends(LENGTH, 50), {}),
        "chunks of 512": (chunk_ends(LENGTH, 512), {}),
        "chunks of 512, among 31": (chunk_ends(LENGTH, 512), {"company": 31}),
        "chunks of 150, among 4": (chunk_ends(LENGTH, 150), {"company": 4}),
        "chunks of 150, eager": (chunk_ends(LENGTH, 150), {"eager": True}),
        "chunks of 7": (chunk_ends(LENGTH, 7), {}),
        "chunks of 7, eager": (chunk_ends(LENGTH, 7)[280:], {"eager": True}),
        "chunks of 7, among 31": (chunk_ends(LENGTH, 7)[350:], {"company": 31}),
        "chunks of 1, eager": (
            singles[:140] + singles[1015:1035] + singles[2040:2060] + singles[2550:],
            {"eager": True},
        ),
        "decoded in a graph, among 31": (singles, {"company": 31}),
        "decoded in a padded graph, among 4": (singles[2550:], {"company": 4}),
        "decoded eagerly, among 31": (singles[2650:], {"company": 31, "eager": True}),
    }
    failures = {}
    for way, (ends, options) in ways.items():
        wrong = differing(logits_by_length(engine, PROMPT, ends, **options), decoded)
        print(f"\n{way}: {len(wrong)} of {len(ends)} rows differ from a lone decode in a graph", end="")
        if wrong:
            failures[way] = wrong[:5]
    assert not failures


def test_other_segment_bounds_fail_that_comparison(engine, monkeypatch):
    ends = chunk_ends(LENGTH, 512)
    before = logits_by_length(engine, PROMPT, ends, eager=True)  # a graph would keep its bounds
    monkeypatch.setattr(numerics, "CACHE_ZONES", ((0, 256), *numerics.CACHE_ZONES[1:]))
    wrong = differing(logits_by_length(engine, PROMPT, ends, eager=True), before)
    print(f"\nwith moved segment bounds, {len(wrong)} of {len(ends)} rows differ")
    assert wrong


def test_sampled_tokens_do_not_depend_on_the_batch(engine):
    prompts = [random_tokens(1 + 37 * index, seed=index) for index in range(40)]
    options = {"max_tokens": 24, "temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 3}
    together = engine.generate(prompts, **options)
    assert [engine.generate([prompt], **options)[0] for prompt in prompts[::6]] == together[::6]


def test_verify_passes_and_fails_under_its_planted_fault(engine):
    print("\n", report := verify(engine, "not loaded", comparisons=120))
    assert report.passed and report.exact
    print(report := verify(engine, "not loaded", comparisons=12, fault=True))
    assert report.findings.differences


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_drafts_and_a_full_cache_change_no_token(device, draft):
    config = named_shape("qwen3-8b", num_hidden_layers=2)
    limits = {"device": device, "cache_tokens": 1024, "max_batch": 32, "chunk_tokens": 512}
    engine = load_random(config, draft=config if draft == "model" else draft, **limits)
    plain = Engine(engine._runner, None, Limits(max_batch=1, chunk_tokens=512, prefix_cache=False))
    plain._loop.runs_ahead = False
    prompts = [random_tokens(100, seed) for seed in range(4)]
    for options in ({"logit_bias": {7: 100, 9: 100}, "temperature": 1.0, "logprobs": 2}, EDITED, {}):
        assert engine.generate(prompts, max_tokens=200, **options) == plain.generate(prompts, max_tokens=200, **options)
    print("\n", counters := engine.counters())
    assert counters.preemptions and counters.accepted_tokens and counters.free_pages == counters.pages


def test_loading_peaks_near_the_size_of_the_weights(tmp_path, device):
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
    folder = write_tiny_model(tmp_path, model_type="qwen3", vocab_size=16000, shards=2, **sizes)

    class Loaded(Exception):
        pass

    def stop_before_the_cache(stage, done, total):
        if stage == "loading weights" and done == total:
            raise Loaded

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    with pytest.raises(Loaded):
        truetile.load(folder, device=device, dtype="float16", progress=stop_before_the_cache)
    weights = 2 * parameter_count(describe(json.loads((folder / "config.json").read_text())))
    allocated = (torch.cuda.max_memory_allocated(device) - allocated) / weights
    reserved = (torch.cuda.max_memory_reserved(device) - reserved) / weights
    print(f"\nload peak over {weights / 1e6:.0f} MB of weights: {allocated:.3f} allocated, {reserved:.3f} reserved")
    assert 1 <= allocated <= 1.15 and reserved <= 1.15


def test_the_default_cache_leaves_room_for_the_largest_step(device):
    config = named_shape("qwen3-8b", num_hidden_layers=2, max_position_embeddings=2**18)
    engine = load_random(config, device=device)
    cache = engine._runner.cache
    print(
        f"\n{cache.pages * cache.page_size:,} cached tokens leave {torch.cuda.mem_get_info(device)[0] / 2**30:.1f} GiB"
    )
    prompts = [random_tokens(9000), *(random_tokens(300, seed) for seed in range(70))]
    assert [len(completion.token_ids) for completion in engine.generate(prompts, max_tokens=8)] == [8] * 71
    del engine, cache
    torch.cuda.empty_cache()
