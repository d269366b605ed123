"""Preemption, the prefix cache, drafts, running ahead and graphs change no token and leak no page or state slot."""

import os
import random
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import pytest
from tiny_models import HYBRID_MOE, PREDICTING, random_tokens, with_graphs, write_tiny_model

import truetile
from truetile.engine.draft_model import DraftModel
from truetile.engine.drafts import Lookup
from truetile.engine.flight import Flight
from truetile.engine.generation import Generation
from truetile.engine.limits import Limits
from truetile.engine.sampling import Sampling
from truetile.errors import InputError
from truetile.models import decoder

pytestmark = pytest.mark.usefixtures("references")

SEEDS = range(int(os.environ.get("TRUETILE_TEST_SCHEDULES", "6")))
SAMPLINGS = [
    Sampling(),
    Sampling(logit_bias={7: 3.0, 9: 3.0}),  # it repeats itself, so lookups hit
    Sampling(temperature=0.9, top_k=40, seed=3),
    Sampling(temperature=1.0, min_p=0.1, seed=4),
    Sampling(repetition_penalty=1.3, frequency_penalty=-0.4),
]
LOOPING = {"logit_bias": {7: 100}, "max_tokens": 40}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("hybrid"), **HYBRID_MOE | PREDICTING)


@pytest.fixture
def load(folder):
    return lambda **options: truetile.load(folder, device="cpu", **options)


def finish(engine):
    while engine.busy:
        yield from engine.step()


def assert_no_page_is_lost(engine):
    counters = engine.counters()
    assert (counters.running, counters.waiting, counters.free_pages) == (0, 0, counters.pages)
    assert counters.free_state_slots == counters.state_slots
    for pool in (engine._runner.cache, engine._runner.cache.states):
        assert sorted([*pool._returned, *pool._idle]) == list(range(pool._issued))
        assert sorted(pool._published.values()) == sorted(pool._keys) == sorted(pool._idle)


def summary(updates):
    """A reply's tokens, text and reason, and then all its log-probabilities."""
    scores = [each for update in updates for each in (*(update.prompt_logprobs or ()), *(update.logprobs or ()))]
    tokens = [token for update in updates for token in update.token_ids]
    return (tokens, "".join(update.text for update in updates), updates[-1].finish_reason), [s.logprob for s in scores]


@cache
def alone(folder):
    """Requests that share prefixes, each with its reply from an engine that does nothing else."""
    draw, stem, found = random.Random(0), random_tokens(50), []
    engine = truetile.load(folder, device="cpu", prefix_cache=False)
    for index in range(15):
        prompt = stem[: draw.choice((0, 16, 32, 50))] + random_tokens(draw.choice((1, 3, 16, 20)), index)
        options = {"max_tokens": 0 if index == 8 else draw.randint(1, 36), "stop": draw.choice(((), "e", "(*"))}
        options |= {"logprobs": draw.choice((None, 2)), "prompt_logprobs": None if index % 4 else 1}
        engine.submit(prompt, SAMPLINGS[index % 5], **options)
        found.append((prompt, SAMPLINGS[index % 5], options, summary(list(finish(engine)))))
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_schedule_leaks_no_page_and_changes_no_token(folder, poisoned, seed):
    run_a_random_schedule(folder, seed, 30, draft=(None, "lookup", folder)[seed % 3])


class Foreseeing:
    """Drafts the lone reply, with one token in four spoilt."""

    cost = -1.0  # so that drafts never pause

    def __init__(self, requests, seed):
        self.replies = [(prompt + reply[0][0], sampling) for prompt, sampling, _, reply in requests]
        self.draw = random.Random(seed)

    def propose(self, wanted):
        return {
            each: [abs(token - (self.draw.random() < 0.25)) for token in tokens[len(each.token_ids) :][:count]]
            for each, count in wanted.items()
            for tokens, sampling in self.replies
            if sampling == each.sampling and tokens[: len(each.token_ids)] == each.token_ids
        }


@pytest.mark.parametrize("seed", SEEDS)
def test_a_hybrids_random_schedule_leaks_no_slot_and_changes_no_token(hybrid, poisoned, monkeypatch, seed):
    def with_slots_apart(*arguments, **options):
        """The reference runs one sequence after another, and would hide what is a race on a GPU."""
        reads, writes, starts = arguments[-3:]
        starts = range(len(writes) + 1) if starts is None else starts.tolist()
        assert set(writes[starts[-1] :].tolist()) <= {-1}
        for index, (start, end) in enumerate(pairwise(starts)):
            others = [*reads[:index].tolist(), *reads[index + 1 :].tolist(), *writes[end:].tolist()]
            assert set(writes[start:end].tolist()) & set(others) <= {-1}
        return delta_net(*arguments, **options)

    delta_net = decoder.delta_net
    monkeypatch.setattr(decoder, "delta_net", with_slots_apart)
    draft = ("lookup", "lookup", "head", None, hybrid, "lookup")[seed % 6]
    drafter = Foreseeing(alone(hybrid), seed) if draft == "lookup" else None
    counters = run_a_random_schedule(hybrid, seed, 8, drafter, draft=draft, state_slots=(None, 6, 9, 3, 2)[seed % 5])
    if drafter and counters.state_slots > 3:
        assert 0 < counters.accepted_tokens < counters.drafted_tokens


def run_a_random_schedule(folder, seed, count, drafter=None, **options):
    draw = random.Random(seed)
    limits = {"max_batch": draw.choice((3, 8)), "chunk_tokens": draw.choice((9, 32, 64)), "cache_tokens": 160}
    engine = truetile.load(folder, device="cpu", **limits, **options, prefix_cache=seed % 6 != 3)
    if drafter is not None:
        engine._scheduler.drafting.drafter = drafter
    engine._loop.runs_ahead = seed % 4 != 2
    if seed % 2:
        with_graphs(engine)
    arriving, expected, updates, cancelled = draw.choices(alone(folder), k=count), {}, defaultdict(list), set()
    while arriving or engine.busy:
        while arriving and draw.random() < 0.4:
            prompt, sampling, options, reply = arriving.pop()
            expected[engine.submit(prompt, sampling, **options)] = reply
        if expected and draw.random() < 0.08:
            engine.cancel(request := draw.choice(list(expected)))
            cancelled.add(request)
        if (running := engine._scheduler.running) and draw.random() < 0.08:
            engine._scheduler.preempt(draw.choice(running))
        for update in engine.step():
            assert update.request not in cancelled
            updates[update.request].append(update)
    assert_no_page_is_lost(engine)
    assert updates.keys() | cancelled == expected.keys()
    for request, received in updates.items():
        (found, scores), (wanted, wanted_scores) = summary(received), expected[request]
        if request in cancelled and found[2] is None:
            wanted, wanted_scores = (
                (wanted[0][: len(found[0])], wanted[1][: len(found[1])], None),
                wanted_scores[: len(scores)],
            )
        assert found == wanted and scores == pytest.approx(wanted_scores, abs=1e-4)
    return engine.counters()


def test_the_youngest_is_preempted_when_pages_run_out(load):
    prompts = [random_tokens(10, seed) for seed in range(3)]
    engine = load(cache_tokens=96)
    requests = [engine.submit(prompt, max_tokens=40, ignore_eos=True) for prompt in prompts]
    updates = list(finish(engine))
    assert [update.request for update in updates[:3]] == requests  # all start, though not all could end together
    assert [update.request for update in updates if update.finish_reason] == requests
    assert engine.counters().preemptions > 0
    for request, whole in zip(requests, load().generate(prompts, max_tokens=40, ignore_eos=True), strict=True):
        assert summary([update for update in updates if update.request is request])[0][0] == whole.token_ids
    assert_no_page_is_lost(engine)


def test_whole_pages_of_an_earlier_prompt_or_reply_are_reused(load):
    engine, prompt = load(), random_tokens(40)

    def reused(*prompts, **options):
        requests = [engine.submit(each, max_tokens=1, **options) for each in prompts]
        list(finish(engine))
        return [request.cached_tokens for request in requests]

    assert reused(prompt, prompt) == [0, 32]  # even within one step
    assert reused(prompt[:32], prompt[:33], [*prompt[:16], 1, *prompt[17:]], prompt[16:]) == [16, 32, 16, 0]
    assert reused(prompt, prompt_logprobs=0) == [0]
    (reply,) = engine.generate([prompt], max_tokens=30, ignore_eos=True)
    assert reused(prompt + reply.token_ids) == [64]
    engine = load(prefix_cache=False)
    assert reused(prompt) + reused(prompt) == [0, 0]


def test_the_longest_unused_prefix_is_evicted_first_and_from_its_end(load):
    engine, (old, new, other) = load(cache_tokens=96), (random_tokens(33, seed) for seed in range(3))
    for prompt in (old, new, other):
        engine.generate([prompt], max_tokens=1)
    requests = [engine.submit(prompt, max_tokens=1) for prompt in (old, new)]
    list(finish(engine))
    assert [request.cached_tokens for request in requests] == [16, 16]


def test_the_next_step_is_launched_before_this_one_is_read(load, monkeypatch):
    engine, events = load(), []
    expected = engine.generate([[1, 2, 3]], max_tokens=3)
    engine._loop.runs_ahead = True
    for owner, name in ((engine._runner, "launch"), (Flight, "land")):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, name=name, plain=plain: events.append(name) or plain(*a))
    assert engine.generate([[1, 2, 3]], max_tokens=3) == expected
    assert events == ["launch", "launch", "land", "launch", "land", "land"]


@pytest.mark.parametrize("model", ["folder", "hybrid"])
def test_an_interrupted_step_loses_nothing(model, request, monkeypatch, poisoned):
    load = partial(truetile.load, request.getfixturevalue(model), device="cpu")
    engine, prompt = load(chunk_tokens=20), random_tokens(50)
    engine._loop.runs_ahead = True
    engine.submit(prompt, max_tokens=5, prompt_logprobs=0)
    assert engine.step() == []
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._runner, "launch", lambda *arguments: 1 / 0)
        engine.step()
    (tokens, _, _), scores = summary(list(finish(engine)))
    (whole,) = load().generate([prompt], max_tokens=5, prompt_logprobs=0)
    assert tokens == whole.token_ids and scores == pytest.approx([s.logprob for s in whole.prompt_logprobs], abs=1e-4)
    assert_no_page_is_lost(engine)


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6, 7]),
        ([1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], [5, 1, 2, 3]),  # the latest match
        ([7, 8, 9, 1, 2, 3, 4, 1, 2, 3, 5, 7, 8, 9, 1, 2, 3], [4, 1, 2, 3]),  # unless an earlier one is longer
        ([5, 5, 5, 5], [5, 5, 5, 5]),
        ([1, 2, 9, 1, 2], []),
        ([1], []),
    ],
)
def test_a_lookup_continues_an_earlier_match(tokens, guess):
    lookup, generation = Lookup(), Generation([], 0, 99, Sampling())
    for token in tokens:
        generation.token_ids.append(token)
        found = lookup.propose({generation: 4})[generation]
    assert found == guess == Lookup().propose({generation: 4})[generation]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_right_drafts_save_steps(folder, load, runs_ahead):
    for draft, options in (("lookup", LOOPING), (folder, {"temperature": 1.0, "max_tokens": 40, "ignore_eos": True})):
        engine = load(draft=draft, max_batch=1)
        engine._loop.runs_ahead = runs_ahead
        if draft == folder:  # a model drafts perfectly for itself, and only its size says that it cannot pay
            engine._scheduler.drafting.drafter.cost = 0.3
        assert engine.generate([[1, 2, 3]], **options) == load().generate([[1, 2, 3]], **options)
        counters = engine.counters()
        assert counters.steps <= 12 and counters.accepted_tokens == counters.drafted_tokens == 40 - counters.steps


def test_wrong_drafts_are_soon_rare_and_right_ones_come_back(load):
    engine = load(draft="lookup")
    drafter = engine._scheduler.drafting.drafter
    drafter.propose = lambda wanted: {generation: [8] * count for generation, count in wanted.items()}
    engine.generate([[1]], **LOOPING | {"max_tokens": 160})
    wrong = engine.counters()
    assert wrong.accepted_tokens == 0 and 0 < wrong.drafted_tokens <= 12
    del drafter.propose
    engine.generate([[1]], **LOOPING | {"max_tokens": 120})
    assert engine.counters().steps - wrong.steps < 50


@pytest.mark.parametrize(("model", "cache_tokens"), [("folder", None), ("folder", 64), ("hybrid", None)])
def test_a_draft_model_guesses_its_own_reply_wherever_its_last_draft_went_wrong(model, cache_tokens, request, poisoned):
    """With 64 tokens, its cache cannot hold both sequences."""
    load, draw = partial(truetile.load, request.getfixturevalue(model), device="cpu"), random.Random(0)
    runner, plain, limits = load(cache_tokens=cache_tokens)._runner, load(), Limits()
    drafter, sampling = DraftModel(runner, limits, 0.1), SAMPLINGS[2]
    drafter._loop.runs_ahead = True
    originals = [Generation(random_tokens(size, size), size, 99, sampling, pages=(0,)) for size in (13, 26)]
    for _ in range(10):
        for each, draft in drafter.propose(dict.fromkeys(originals, 5)).items():
            plain.submit(each.token_ids, sampling, max_tokens=5, ignore_eos=True)
            assert draft == summary(list(finish(plain)))[0][0]
            each.token_ids += draft[: draw.choice((0, 1, 5))] + draw.choice(([], [7]))
    originals[0].pages = originals[1].pages = ()
    assert drafter.propose({}) == {} == drafter._twins and runner.cache.free == runner.cache.pages


def test_a_draft_model_is_penalised_for_its_own_guesses(load):
    sampling, prompt = Sampling(repetition_penalty=1.5, frequency_penalty=-0.4), random_tokens(9)
    drafter, original = DraftModel(load()._runner, Limits(), 0.1), Generation(list(prompt), 9, 99, sampling)
    reply = load().generate([prompt], max_tokens=24, ignore_eos=True, **asdict(sampling))[0].token_ids
    for start in range(0, 18, 3):
        assert drafter.propose({original: 6})[original] == reply[start : start + 6]
        original.token_ids += reply[start : start + 3]


def test_a_request_that_ends_in_an_interrupted_step_gets_its_update(load, monkeypatch):
    engine, accept = load(), Generation.accept
    first, second = (engine.submit([token], max_tokens=1) for token in (1, 2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Generation, "accept", lambda self, *a: accept(self, *a) if self is first.generation else 1 / 0)
        engine.step()
    assert [update.request for update in engine.step()] == [first, second] and not engine.busy
    assert_no_page_is_lost(engine)


class Interrupt(BaseException):
    pass


def interrupted(work, due):
    """Raises where Python handles a signal, on entering a function or after a built-in, once `due(name)` says so."""
    folder = str(Path(truetile.__file__).parent / "engine")

    def watch(frame, event, argument):
        code = frame.f_code
        if event in ("call", "c_return") and code.co_filename.startswith(folder) and due(code.co_qualname):
            raise Interrupt

    sys.setprofile(watch)
    try:
        return work()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("within", ["Generation.accept", "Transcript.push", "_count", "Scheduler._release"])
def test_an_interrupt_in_the_hosts_own_work_changes_no_reply(folder, load, within):
    engine = load(cache_tokens=80, draft=folder, draft_tokens=2)
    drafter, loop, draw = engine._scheduler.drafting.drafter, engine._loop, random.Random(0)
    loop.runs_ahead = drafter._loop.runs_ahead = True
    drafter.cost, chances, updates = -1.0, iter(range(6)), defaultdict(list)

    def due(name):
        return name == within and draw.random() < 0.4 and next(chances, None) is not None

    loop.step = partial(interrupted, loop.step, due)
    prompts, options = [random_tokens(12, seed) for seed in range(3)], {"max_tokens": 12, "logprobs": 0}
    requests = [engine.submit(prompt, SAMPLINGS[4], **options) for prompt in prompts]
    for _ in range(200):
        with suppress(Interrupt):
            for update in engine.step():
                updates[update.request].append(update)
    assert not engine.busy and next(chances, None) != 0
    for request, whole in zip(requests, load().generate(prompts, **options, **asdict(SAMPLINGS[4])), strict=True):
        scores = pytest.approx([each.logprob for each in whole.logprobs], abs=1e-4)
        assert summary(updates[request]) == ((whole.token_ids, whole.text, whole.finish_reason), scores)
    assert_no_page_is_lost(engine)
    assert drafter.propose({}) == {} == drafter._twins
    assert drafter._loop.runner.cache.free == drafter._loop.runner.cache.pages


def test_an_interrupt_anywhere_in_handing_out_updates_loses_none(load):
    engine, prompts = load(), ([1], [2])
    wholes = [engine.generate([prompt], max_tokens=size, ignore_eos=True)[0] for size, prompt in enumerate(prompts, 1)]
    for chance in range(99):
        requests = [engine.submit(prompt, max_tokens=size, ignore_eos=True) for size, prompt in enumerate(prompts, 1)]
        places = iter(range(999))

        def due(name, places=places, chance=chance):
            return name.startswith(("Engine.", "Request.")) and next(places) == chance

        with suppress(Interrupt):
            interrupted(engine.step, due)
            break
        updates = list(finish(engine))
        for request, whole in zip(requests, wholes, strict=True):
            own = [update for update in updates if update.request is request]
            assert summary(own)[0] == (whole.token_ids, whole.text, "length")
    assert 10 < chance < 98


def test_an_interrupted_cancellation_disturbs_no_step(load):
    engine = load()
    for chance in range(4):
        request, places = engine.submit([1], max_tokens=0), iter(range(99))
        with suppress(Interrupt):
            interrupted(partial(engine.cancel, request), lambda _, places=places, due=chance: next(places) == due)
        engine.step()
        assert not engine.busy


@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize("model", ["folder", "hybrid"])
def test_a_draft_model_shares_prefixes_only_if_the_model_does(model, prefix_cache, request):
    path = request.getfixturevalue(model)
    drafter = truetile.load(path, device="cpu", draft=path, prefix_cache=prefix_cache)._scheduler.drafting.drafter
    first, second = (Generation(random_tokens(40), 40, 99, Sampling(), pages=(0,)) for _ in range(2))
    draft = drafter.propose({first: 2})[first]
    assert drafter.propose({second: 2})[second] == draft
    assert drafter._twins[second].reused == 32 * prefix_cache
    scheduler, twin = drafter._loop.scheduler, drafter._twins[first]
    scheduler.rewind(twin, twin.follow(2))
    assert scheduler.next_step().parts[twin][0].start == 32  # a sequence finds its own pages again in either case


def test_a_draft_model_needs_the_same_vocabulary(load, tmp_path):
    with pytest.raises(InputError, match=r"^draft has another vocabulary"):
        load(draft=write_tiny_model(tmp_path, vocab_size=270))
