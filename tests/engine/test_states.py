"""A hybrid model's state slots and snapshots, and drafts from its prediction head."""

import pytest
import torch
from bare_decoder import Session
from tiny_models import HYBRID, HYBRID_MOE, PREDICTING, random_tokens, with_graphs, write_tiny_model

import truetile
from truetile.engine import placement
from truetile.engine.limits import Limits
from truetile.engine.placement import GIB, MIB, Budget
from truetile.engine.sampling import Sampling
from truetile.errors import DeviceError, InputError
from truetile.models.shapes import named_shape
from truetile.ops.sample.api import sample
from truetile.server.bodies import CompletionBody
from truetile.server.errors import ApiError
from truetile.server.prompts import completion_choices
from truetile.tools.verify.accuracy import all_logits

pytestmark = pytest.mark.usefixtures("references")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("hybrid"), **HYBRID_MOE | PREDICTING, image_token_id=260)


@pytest.fixture
def load(folder):
    return lambda **options: truetile.load(folder, device="cpu", **options)


def reused(engine, *prompts):
    """How many tokens of each come from the cache, when they arrive together."""
    requests = [engine.submit(prompt, max_tokens=1) for prompt in prompts]
    while engine.busy:
        engine.step()
    return [request.cached_tokens for request in requests]


def scores(completion):
    return [each.logprob for each in completion.logprobs]


def test_a_reused_slot_carries_nothing_over(load, poisoned):
    engine, prompt = load(max_batch=1, prefix_cache=False), random_tokens(5)
    (first,) = engine.generate([prompt], max_tokens=4, logprobs=0)
    engine.generate([random_tokens(9, 1)], max_tokens=4)
    assert engine._runner.cache.states._issued == 1
    assert engine.generate([prompt], max_tokens=4, logprobs=0) == [first]
    logits = Session(engine._runner.decoder).logits(prompt + first.token_ids)[4:-1].log_softmax(1)
    assert scores(first) == pytest.approx(logits[range(4), first.token_ids].tolist(), abs=1e-4)


def test_verify_scores_a_text_across_chunks(load):
    runner, tokens = load(chunk_tokens=8)._runner, random_tokens(20)
    torch.testing.assert_close(all_logits(runner, tokens), Session(runner.decoder).logits(tokens), atol=1e-4, rtol=0)
    assert runner.cache.states.free == runner.cache.states.slots


def test_a_prompt_resumes_from_the_last_snapshot_in_its_cached_pages(load):
    engine, prompt = load(), random_tokens(70)
    assert reused(engine, prompt, prompt) == [0, 64]  # the second waits a step for the snapshot
    forks = [prompt[:40] + random_tokens(30, seed) for seed in (1, 2)]
    assert reused(engine, forks[0]) + reused(engine, forks[1]) == [0, 32]  # the first leaves one where they part
    (reply,) = engine.generate([prompt], max_tokens=30, ignore_eos=True)
    assert reused(engine, prompt + reply.token_ids) == [96]
    engine = load(prefix_cache=False)
    assert reused(engine, prompt) + reused(engine, prompt) == [0, 0]


def test_accepted_drafts_leave_the_snapshots_that_they_pass(load):
    engine, options = load(draft="lookup"), {"logit_bias": {7: 100}, "logprobs": 0}
    engine.generate([[1, 2, 3]], max_tokens=40, **options)
    prompt = [1, 2, 3] + [7] * 31
    (resumed,), (fresh,) = (each.generate([prompt], max_tokens=1, **options) for each in (engine, load()))
    assert engine.counters().accepted_tokens > 25 and engine.counters().prefix_hit_tokens == 32
    assert scores(resumed) == pytest.approx(scores(fresh), abs=1e-4)


def test_the_longest_unused_snapshot_goes_first_and_a_long_reply_keeps_few(load):
    engine, prompts = load(state_slots=3), [random_tokens(20, seed) for seed in range(3)]
    assert [reused(engine, prompts[index])[0] for index in (0, 1, 0, 2, 0, 1)] == [0, 0, 16, 0, 16, 0]
    engine = load(state_slots=4)
    reused(engine, prompts[0])
    engine.generate([[1]], max_tokens=70, ignore_eos=True)
    assert reused(engine, prompts[0]) == [16]


def test_slots_bound_how_many_sequences_run(load):
    engine = load(state_slots=2)
    for seed in range(3):
        engine.submit([seed], max_tokens=3)
    engine.step()
    counters = engine.counters()
    assert (counters.running, counters.waiting, counters.free_state_slots) == (2, 1, 0)


def test_a_snapshot_is_not_evicted_in_the_step_that_reads_it(load):
    engine, prompt = load(state_slots=2), random_tokens(20)
    reused(engine, prompt)
    resumed, other = (engine.submit(each, max_tokens=1) for each in (prompt, [1]))
    assert [[update.request for update in engine.step()] for _ in range(2)] == [[resumed], [other]]
    assert resumed.cached_tokens == 16


def test_states_share_the_caches_memory(monkeypatch):
    config = named_shape("qwen3.6-35b-a3b")

    def sizes(spare, **limits):
        budget = Budget(config, torch.bfloat16, torch.device("cpu"), Limits(**limits))
        monkeypatch.setattr(placement, "free_bytes", lambda device: budget.working_bytes + 2 * spare)
        assert budget.slot_bytes == 30 * (2 * MIB + 3 * 8192 * 2) and budget.page_bytes == 16 * (10 * 2048 + 1024)
        pages, slots = budget.sizes(loaded=True)
        assert pages * budget.page_bytes + slots * budget.slot_bytes <= spare
        return slots

    assert [sizes(40 * GIB), sizes(40 * GIB, prefix_cache=False), sizes(40 * GIB, max_batch=1)] == [194, 64, 5]
    assert [sizes(2 * GIB), sizes(2 * GIB, state_slots=30), sizes(130 * MIB)] == [16, 30, 2]
    with pytest.raises(DeviceError, match=r"^state_slots is 34 and cpu has room for 33 of 61.4 MiB"):
        sizes(2 * GIB, state_slots=34)
    with pytest.raises(DeviceError, match=r"^the model does not fit"):
        sizes(120 * MIB)


@pytest.mark.parametrize("graphs", [False, True])
def test_the_head_drafts_what_it_predicts_from_the_whole_sequence(load, poisoned, graphs):
    """Through chunks, company, edited draws, and drafts that were accepted and rejected."""
    engine = load(draft="head", draft_tokens=3, max_batch=8, chunk_tokens=16, prefix_cache=False)
    head, decoder, proposals = engine._runner.head, engine._runner.decoder, []
    engine._loop.runs_ahead, head.cost, propose = graphs, 0.6, head.propose  # at that cost they sometimes pause
    if graphs:
        with_graphs(engine)
        assert engine._runner.drafted_graphs.keys() == {2, 4, 8}

    def noting(wanted):
        guesses = propose(wanted)
        for each, guess in guesses.items():
            start = head._followed[head._rows[head._place(each.pages, each.length - 2)]].clone()
            proposals.append((each, each.length, start, each.ahead, guess[each.ahead :]))
        return guesses

    head.propose = noting
    prompts, options = [random_tokens(21), random_tokens(4, 1)], {"temperature": 2.0, "seed": 5, "max_tokens": 24}
    options |= {"logit_bias": {7: 6}, "ignore_eos": True}
    assert engine.generate(prompts, **options) == load().generate(prompts, **options)
    assert 0 < engine.counters().accepted_tokens < engine.counters().drafted_tokens
    assert any(len(guess) == 3 for *_, guess in proposals) and any(ahead for *_, ahead, _ in proposals) == graphs
    for generation, length, start, _, guess in proposals:
        session, tokens = Session(decoder), generation.token_ids[:length]
        chain = session.predict(tokens[1:], session.hidden(tokens[:-1]))[-1:]
        torch.testing.assert_close(start, chain[0], atol=1e-3, rtol=0)
        for position, token in enumerate(guess, length):
            assert drawn(decoder.project(chain), generation.sampling, position) == token
            chain = session.predict([token], chain)


def drawn(logits, sampling: Sampling, position):
    settings = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.seed, position)
    types = (torch.float32, torch.int32, torch.float32, torch.int64, torch.int32)
    return sample(
        logits, *(torch.tensor([each], dtype=kind) for each, kind in zip(settings, types, strict=True))
    ).item()


def test_the_head_is_loaded_only_to_draft_and_changes_no_fingerprint(load):
    plain, drafting = load(), load(draft="head")
    assert plain.weights.predictor is None and drafting.weights.predictor is not None
    assert plain.fingerprint == drafting.fingerprint


def test_refusals(load, tmp_path):
    dense, headless = write_tiny_model(tmp_path / "dense"), write_tiny_model(tmp_path / "headless", **HYBRID)
    for model in (dense, headless):
        with pytest.raises(InputError, match=r"^this checkpoint has no multi-token-prediction head"):
            truetile.load(model, device="cpu", draft="head")
    with pytest.raises(InputError, match=r"^state_slots is for recurrent layers, and llama has none"):
        truetile.load(dense, device="cpu", state_slots=4)
    with pytest.raises(InputError, match=r"^state_slots must be an integer from 2"):
        load(state_slots=1)
    with pytest.raises(InputError, match=r"^prompt 0 holds the image token 260"):
        load().generate([[1, 260]])
    with pytest.raises(ApiError, match=r"^prompt holds the image token 260"):
        completion_choices(load(), CompletionBody(prompt=[1, 260]))
    assert load(draft=dense, state_slots=4).counters().state_slots == 4
