"""Scheduling, streaming and bad requests, on the references."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
import torch
from tiny_models import edit_json, logits_by_length, random_tokens, with_graphs, write_tiny_model

import truetile
from truetile.engine import placement
from truetile.engine.api import Completion, load_random
from truetile.errors import DeviceError, InputError
from truetile.models.shapes import named_shape

pytestmark = pytest.mark.usefixtures("references")

SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 7}
PROMPTS = [random_tokens(length, seed=length) for length in (33, 1, 70, 16, 5, 17, 2)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def load(folder):
    return lambda **options: truetile.load(folder, **{"device": "cpu"} | options)


def all_free(engine):
    cache = engine._runner.cache
    return cache.free == cache.pages and len(set(cache._returned)) == len(cache._returned)


@pytest.mark.parametrize("sampling", [{}, SAMPLED])
@pytest.mark.parametrize("limits", [{}, {"cache_tokens": 96}, {"max_batch": 3, "chunk_tokens": 7}, {"chunk_tokens": 1}])
def test_a_prompt_gets_the_same_tokens_however_it_is_scheduled(load, poisoned, sampling, limits):
    alone, engine = load(), load(**limits)
    expected = [alone.generate([prompt], max_tokens=6, **sampling)[0] for prompt in PROMPTS]
    assert engine.generate(PROMPTS, max_tokens=6, **sampling) == expected
    assert all_free(engine)


def test_each_sampling_option_reaches_the_sampler(load):
    engine = load()

    def tokens(**sampling):
        return tuple(engine.generate([PROMPTS[0]], max_tokens=12, **sampling)[0].token_ids)

    assert len({tokens(), *(tokens(temperature=1.0, seed=seed) for seed in (0, 1, 2**40, -1))}) == 5
    assert tokens(temperature=1.0, top_k=1) == tokens(temperature=1.0, top_p=1e-6) == tokens()
    assert len(set(tokens(temperature=1e6))) > 6  # the noise changes with the position


def test_a_token_is_drawn_alike_after_a_prefill_and_a_decode(load):
    engine = load()
    (whole,) = engine.generate([PROMPTS[0]], max_tokens=8, **SAMPLED)
    (resumed,) = engine.generate([PROMPTS[0] + whole.token_ids[:3]], max_tokens=5, **SAMPLED)
    assert resumed.token_ids == whole.token_ids[3:]


def test_recorded_steps_and_their_padding_rows_change_nothing(load, poisoned):
    """Everything that a GPU does at load and in a step, with a plain call standing in for each graph."""

    def interleaved(engine):
        streams = [
            engine.stream([prompt], max_tokens=30 - 3 * index, **SAMPLED) for index, prompt in enumerate(PROMPTS)
        ]
        return [[next(stream)] for stream in streams], [list(stream) for stream in streams]

    engine = load(max_batch=6, chunk_tokens=32)
    replays = with_graphs(engine)
    engine._runner.rehearse()
    assert interleaved(engine) == interleaved(load())
    assert {len(tokens) for tokens, _ in replays} == {1, 2, 4, 8}


def test_streamed_text_is_the_whole_text(load):
    engine = load(max_batch=2)
    prompts, texts, ended = ["héllo", [], "日本語", [3], ""], [""] * 5, {}
    for delta in engine.stream(prompts, max_tokens=25, temperature=2.0):
        assert delta.index not in ended
        texts[delta.index] += delta.text
        if delta.completion:
            ended[delta.index] = delta.completion
    assert [ended[index] for index in range(5)] == engine.generate(prompts, max_tokens=25, temperature=2.0)
    for index, text in enumerate(texts):
        assert text == ended[index].text == engine.tokenizer.decode(ended[index].token_ids)


def test_an_abandoned_stream_frees_its_pages(load):
    engine = load(cache_tokens=128)
    expected = engine.generate(PROMPTS, max_tokens=4)
    stream = engine.stream(PROMPTS, max_tokens=40)
    next(stream)
    assert not all_free(engine)
    del stream
    assert all_free(engine)
    assert engine.generate(PROMPTS, max_tokens=4) == expected


def test_a_paused_stream_that_holds_every_page_blocks_nobody(load):
    engine = load(cache_tokens=48)
    expected = engine.generate(PROMPTS[:1], max_tokens=10)
    paused = engine.stream(PROMPTS[:1], max_tokens=10)
    next(paused)
    assert engine.generate(PROMPTS[:1], max_tokens=10) == expected
    assert [list(paused)[-1].completion] == expected


def test_threads_share_an_engine(load):
    engine = load(cache_tokens=160)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(copy_context().run, engine.generate, [prompt], max_tokens=8) for prompt in PROMPTS]
    assert [job.result()[0] for job in jobs] == engine.generate(PROMPTS, max_tokens=8)
    assert all_free(engine)


def test_a_stop_token_from_the_generation_config_ends_a_reply(tmp_path):
    (free,) = truetile.load(write_tiny_model(tmp_path), device="cpu").generate([PROMPTS[0]], max_tokens=8)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[260, free.token_ids[4]])
    (stopped,) = truetile.load(tmp_path, device="cpu").generate([PROMPTS[0]], max_tokens=8)
    assert stopped.token_ids == free.token_ids[: free.token_ids.index(free.token_ids[4]) + 1]
    assert (free.finish_reason, stopped.finish_reason) == ("length", "stop")


@pytest.mark.parametrize(("limits", "context", "bound"), [({}, 512, "context"), ({"cache_tokens": 32}, 32, "cache")])
def test_the_end_of_the_context(load, limits, context, bound):
    engine = load(**limits)
    nearly, full = engine.generate([random_tokens(context - 3), random_tokens(context)], max_tokens=10**12)
    assert (len(nearly.token_ids), nearly.finish_reason, full.token_ids) == (3, "length", [])
    with pytest.raises(InputError, match=f"prompt 1 has {context + 1} tokens.*{bound}.*{context}"):
        engine.stream([[1], random_tokens(context + 1)])


def test_empty_inputs_give_empty_outputs(load):
    engine = load()
    assert engine.generate([]) == list(engine.stream([])) == []
    assert engine.generate([[5]], max_tokens=0) == [Completion([5], [], "", "length")]
    assert engine.generate("", raw=True) == Completion([], [], "", "stop")


def test_the_hash_is_of_the_new_tokens():
    assert Completion([9], [], "", "stop").hash == "e3b0c44298fc1c14"  # SHA-256 of no bytes
    assert Completion([9], [1, 2], "", "stop").hash != Completion([9], [2, 1], "", "stop").hash


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": (-1, float("nan"), float("inf"), "hot", None),
        "top_k": (-1, 1.5, 2**31, True),
        "top_p": (0, 1.1, float("nan")),
        "seed": (2**63, 0.5, None),
        "min_p": (-0.1, 1.1, None),
        "repetition_penalty": (0, float("inf"), "1"),
        "presence_penalty": (2.5, float("nan")),
        "frequency_penalty": (-3, True),
        "logit_bias": ([1], {"1": 1}, {-1: 1}, {263: 1}, {1: 101}, {1: None}),
        "stop": ("", [""], [1], None, ["a"] * 65),
        "ignore_eos": ("no",),
        "logprobs": (-1, 21, True),
        "prompt_logprobs": (21, 1.0),
        "max_tokens": (-1, 2.0, None),
        "prompts": (None, b"bytes", [1, 2], [[263]], [[-1]], [[1.0]], ["\ud800"], [None]),
    }.items(),
)
def test_bad_requests_are_refused_before_any_step(load, name, values):
    engine = load()
    for value in values:
        with pytest.raises(InputError, match=rf"^[^\n]*{name.removesuffix('s')}[^\n]*$"):
            engine.stream(**{"prompts": "hi", name: value})


@pytest.mark.parametrize(
    "option",
    [{"dtype": "int8"}, {"dtype": torch.float64}, {"device": "mps"}, {"device": "cuda:x"}, {"device": "cuda:99"},
     {"cache_tokens": 0}, {"max_batch": 0}, {"chunk_tokens": 1.5}, {"prefix_cache": 1}, {"draft": 3},
     {"draft_tokens": 0}],
)  # fmt: skip
def test_bad_options_are_refused_by_name(load, option):
    with pytest.raises((InputError, DeviceError), match=rf"^{next(iter(option))}[^\n]*$"):
        load(**option)


@pytest.mark.parametrize(
    ("options", "longest", "warned"),
    [({}, 0, False), ({"draft_tokens": 7}, 0, True), ({"draft": "lookup"}, 7, False),
     ({"draft": "lookup", "draft_tokens": 3}, 3, False)],
)  # fmt: skip
def test_draft_tokens_without_a_draft_warns(load, caplog, options, longest, warned):
    assert load(**options)._scheduler.limits.draft_tokens == longest
    assert ("draft_tokens needs a draft" in caplog.text) == warned


def test_what_does_not_fit_is_refused_before_the_weights_are_opened(tmp_path, monkeypatch):
    (write_tiny_model(tmp_path) / "model.safetensors").unlink()
    monkeypatch.setattr(placement, "free_bytes", lambda device: 16 * 2**20)
    with pytest.raises(DeviceError, match="cache_tokens is 30,000 and cpu has room for"):
        truetile.load(tmp_path, device="cpu", cache_tokens=30000)
    edit_json(tmp_path / "config.json", vocab_size=10**7)
    with pytest.raises(DeviceError, match=r"does not fit: its weights need 5\.4 GiB"):
        truetile.load(tmp_path, device="cpu")


def test_the_cache_is_no_larger_than_its_use(load):
    engine = load(max_batch=3)
    cache = engine._runner.cache
    assert cache.pages * cache.page_size == 3 * 512
    engine.generate([PROMPTS[0]], max_tokens=4)
    keys, _ = cache.layers[0]
    assert keys.shape == (3, 16, 2, 12) and keys.transpose(1, 2).is_contiguous()


def test_random_weights_stay_finite_at_full_depth():
    narrow = named_shape("qwen3-8b", hidden_size=64, intermediate_size=96, vocab_size=300, head_dim=8)
    engine = load_random(narrow, dtype="float16", device="cpu")
    assert len(engine.generate([[1, 2, 3]], max_tokens=3)[0].token_ids) == 3
    logits = logits_by_length(engine, [1, 2, 3], [3])[3]
    assert narrow.layers == 36 and 0.5 < logits.std() < 2
    with pytest.raises(InputError, match="no tokenizer"):
        engine.generate("text")


def test_an_engine_outlives_the_inference_mode_that_it_was_loaded_in(load):
    with torch.inference_mode():
        engine = load()
        inside = engine.generate(PROMPTS[:1], max_tokens=3)
    assert engine.generate(PROMPTS, max_tokens=3)[:1] == inside


def test_it_runs_without_triton(folder):
    code = (
        "import sys; sys.modules['triton'] = None; import truetile;"
        "print(len(truetile.load(sys.argv[1], device='cpu').generate([[1, 2]], max_tokens=3)[0].token_ids))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    assert subprocess.check_output([sys.executable, "-c", code, folder], env=environment, text=True) == "3\n"
