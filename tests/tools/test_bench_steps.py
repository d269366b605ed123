"""A model's single steps: what they must do, their profiles, and the cost of the promise."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from bare_decoder import Session
from planned_calls import launches_of, questions_of
from tiny_models import HYBRID, SETTINGS

import truetile
from truetile import numerics
from truetile.arch import lookup
from truetile.errors import DeviceError
from truetile.formats.synthetic import random_weight
from truetile.models import shapes
from truetile.models.weights import parameter_count
from truetile.tools.bench import console, results, timing
from truetile.tools.bench.models import freedom, profile, promise, timeline
from truetile.tools.bench.models import model as models
from truetile.tools.bench.models.__main__ import main
from truetile.tools.bench.models.demand import demand
from truetile.tools.bench.models.matmuls import Matmul
from truetile.tools.bench.models.model import DENSE, MOE, Model, streams_apart
from truetile.tools.bench.models.step import Step
from truetile.tools.bench.models.timeline import Event
from truetile.tools.bench.results import OURS, Role
from truetile.tools.bench.workload import Order
from truetile.tools.model_bench.timing import run_trial
from truetile.tools.model_bench.trials import Trial

CPU, HOPPER = torch.device("cpu"), lookup("sm_90")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def tiny(monkeypatch, references):
    """Makes a model that has room for a trial."""
    monkeypatch.setitem(shapes.SHAPES, "dense", SETTINGS | {"num_hidden_layers": 1})
    monkeypatch.setitem(shapes.SHAPES, "hybrid", SETTINGS | HYBRID)

    def make(trial, shape="dense"):
        model = Model(f"random:{shape}")
        model.trials = [trial]
        return model

    return make


@pytest.fixture(scope="module")
def packed():
    """As much of an engine as a step needs. Only its down matrix is deep enough for the promise to cut it."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = replace(shapes.named_shape("qwen3-8b", num_hidden_layers=1, vocab_size=256, **sizes), packed=True)
    weights = shapes.random_weights(config, torch.bfloat16, CPU, quantisation="Q4_K")
    return SimpleNamespace(config=config, weights=weights, device=CPU, dtype=torch.bfloat16, page_size=128)


def on_hopper(work):
    found = []
    launches_of(lambda: found.append(work()), HOPPER)
    return found[0]


def test_the_demand_of_a_dense_model():
    config = shapes.named_shape("qwen3-8b")
    head, size = 151_936 * 4096, parameter_count(config)
    layers, a_pair, a_key = size - 2 * head, 4 * 36 * 32 * 128, 4 * 36 * 8 * 128
    keys = 3 * (101 + 102)
    assert demand(config, size // 2, Trial(0, 2, 100, 3)) == (
        2 * 6 * (layers + head) + keys * a_pair,
        layers + head + keys * a_key,
    )
    assert demand(config, size, Trial(4, 0, 10)) == (
        2 * (4 * layers + head) + (11 + 12 + 13 + 14) * a_pair,
        layers + head + 14 * a_key,
    )


def test_one_token_reads_its_own_experts_and_many_read_all():
    config = shapes.named_shape("qwen3-30b-a3b")
    size, expert = parameter_count(config), 3 * 48 * 768 * 2048
    rest, a_key = size - 128 * expert - 151_936 * 2048, 4 * 48 * 4 * 128
    assert demand(config, size, Trial(0, 1)) == (2 * (rest + 8 * expert) + 8 * a_key, rest + 8 * expert + a_key)
    assert demand(config, size, Trial(4096, 0))[1] == rest + 128 * expert + 4096 * a_key


@pytest.mark.parametrize("shape", ["dense", "hybrid"])
def test_a_step_is_the_models_own_and_the_same_each_time(tiny, shape):
    engine = tiny(trial := Trial(5, 0, 20, streams=2), shape).engine(Order(CPU))
    step = Step(engine, trial)
    assert step.logits().isfinite().all() and torch.equal(step.logits(), step.logits())
    step = Step(engine, Trial(19, 0, streams=2))
    if engine.config.recurrence is not None:
        step.batch.state_reads.fill_(-1)
    alone = [Session(step.decoder).logits(ids.tolist())[-1] for ids in step.batch.token_ids.view(2, -1)]
    torch.testing.assert_close(step.logits(), torch.stack(alone))


def test_several_streams_draw_tokens_of_their_own(tiny):
    engine = tiny(trial := Trial(0, 16, streams=4)).engine(Order(CPU))
    greedy = run_trial(engine, trial, 0).token_ids
    with streams_apart(engine, trial):
        drawn = run_trial(engine, trial, 0).token_ids
    assert drawn != greedy and len(set(drawn)) > 48
    assert run_trial(engine, trial, 0).token_ids == greedy


def test_a_model_that_fails_to_load_is_tried_once(tiny, monkeypatch):
    tries = []
    monkeypatch.setattr(models, "load_named", lambda *_, **__: tries.append(1) or 1 / 0)
    model = tiny(Trial(4, 0))
    for _ in range(2):
        with pytest.raises(DeviceError, match="ZeroDivisionError"):
            model.engine(Order(CPU))
    with pytest.raises(DeviceError, match="did not load: hung"):
        tiny(Trial(4, 0)).engine(Order(CPU, excused={"loading": "hung"}))
    assert tries == [1]


def test_only_the_gpus_events_are_read_from_a_trace():
    items = [
        {"cat": "kernel", "name": "void at::fill<float>(int)", "ts": 9, "dur": 1.5, "args": {"grid": [4, 2, 1]}},
        {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "ts": 0, "dur": 50},
        {"cat": "gpu_memcpy", "name": "Memcpy HtoD", "ts": 2, "dur": 1, "args": {"bytes": 8}},
        {"ph": "M", "name": "process_name"},
    ]
    found = timeline.events_of({"traceEvents": items})
    assert found == [Event(2, 3, "Memcpy HtoD"), Event(9, 10.5, "at::fill", "8 programs")]


def test_own_times_and_gaps_add_up_to_the_whole_stretch():
    events = [Event(0, 10, "a"), Event(4, 16, "b"), Event(5, 8, "within"), Event(19, 22, "a"), Event(23, 24, "b", "x")]
    assert [tuple(launch.values()) for launch in timeline.shares(events[::-1], steps=2)] == [
        ("a", 1, 6.5, 1.5, 0),
        ("b", 0.5, 3, 0, 3),
        ("b, x", 0.5, 0.5, 0.5, 0),
        ("within", 0.5, 0, 0, 1.5),
    ]


def test_launches_are_labelled_only_if_their_count_is_right():
    events = [Event(at, at + 1, name) for at, name in enumerate("aabaab")]
    found = timeline.labelled(events, {"a": ["up", "down"], "b": ["one", "two"]}, steps=2)
    assert [event.name for event in found] == ["a up", "a down", "b"] * 2


def test_every_matmul_launch_of_a_step_has_a_label(packed):
    step = Step(packed, Trial(0, 1, 8))
    labels = on_hopper(lambda: profile.matmul_labels(step))
    launched = [name for name, *_ in launches_of(step.logits, HOPPER) if name.startswith("matmul")]
    assert {name: launched.count(name) for name in launched} == {name: len(own) for name, own in labels.items()}
    weights = ["1024x512 Q4_K", "512x512 Q4_K", "2048x512 Q4_K+Q4_K", "512x2048 Q4_K", "256x512 Q4_K"]
    assert sorted(label for own in labels.values() for label in own) == sorted(weights)


@pytest.mark.parametrize(("trial", "steps"), [(Trial(0, 4, 32, streams=2), 4), (Trial(8, 0, 32), 1)])
@pytest.mark.parametrize("shape", ["dense", "hybrid"])
def test_a_profile_is_of_one_step_at_its_depth(tiny, monkeypatch, shape, trial, steps):
    model = tiny(trial, shape)

    def trace(run, device):
        counters = model.engine(Order(CPU)).counters
        before = counters().steps
        run()
        return [Event(10 * step, 10 * step + 6, "matmul") for step in range(counters().steps - before)]

    monkeypatch.setattr(profile, "trace", trace)
    row = {"name": "tiny"} | profile.Profile(model, trial).measure(Order(CPU))
    assert (row["steps"], row["step_us"]) == (steps, 10 - 4 / steps) and row["wall_us"] > 0
    summary, _, line = console.row_lines(row)
    assert "in 1 launches" in summary and line.split()[2:4] == ["100.0%", "6.00"] and line.endswith("matmul")


def test_a_profile_without_the_gpus_events_has_failed(tiny):
    trial = Trial(4, 0)
    assert "saw nothing run on a GPU" in profile.Profile(tiny(trial), trial).measure(Order(CPU))["failure"]


def test_the_free_choices_are_the_lengths_that_could_be_faster(packed):
    decode, prefill = (Step(packed, trial) for trial in (Trial(0, 1, 1023), Trial(256, 0)))
    found = on_hopper(lambda: freedom.choices(decode, 128))
    assert found[freedom.ATTENTION] == [0, 512, 256, 128]
    assert found[Matmul(1, 512, 2048, ("Q4_K",))] == [0, 1024, 256]  # 512 is the promised one
    assert found[Matmul(1, 2048, 512, ("Q4_K", "Q4_K"))] == [256]
    found = on_hopper(lambda: freedom.choices(prefill, 128))
    assert found[freedom.ATTENTION] == [0] and Matmul(256, 1024, 512, ("Q4_K",)) not in found


def test_free_segments_reach_their_own_calls_and_end_with_the_block(packed):
    step = Step(packed, Trial(0, 1, 1023))

    def segments():
        asked = [(op, problem) for op, problem, _ in questions_of(step.logits, HOPPER)]
        (zones,) = (problem.traits.numerics.zones for op, problem in asked if op == "attention")
        return zones, [problem.segment_depth for op, problem in asked if op == "linear"]

    with freedom.segmented({freedom.ATTENTION: 256, Matmul(1, 512, 2048, ("Q4_K",)): 0}):
        assert segments() == (((0, 256),), [0, 0, 0, 0, 0])
    with freedom.segmented({freedom.ATTENTION: 0, Matmul(1, 512, 512, ("Q4_K",)): 256}):
        assert segments() == ((), [0, 256, 0, 512, 0])
    assert segments() == (numerics.CACHE_ZONES, [0, 0, 0, 512, 0])


def test_a_repeated_call_keeps_no_free_segments_and_no_promised_ones(device):
    weight = random_weight("Q8_0", 16, 1024, torch.bfloat16, device, 0)
    x = torch.randn(1, 1024, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)

    def product():
        return truetile.linear(x, weight, out_dtype=torch.float32)

    promised = product()
    with freedom.segmented({Matmul(1, 16, 1024, ("Q8_0",)): freedom.ONE_SEGMENT}):
        free = product()
    assert not torch.equal(free, promised) and torch.equal(product(), promised)
    torch.testing.assert_close(free, promised, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("broken", [False, True])
def test_the_cost_is_against_each_calls_fastest_choice(tiny, monkeypatch, broken):
    down, up, now, tried = Matmul(1, 8, 8, ("down",)), Matmul(1, 8, 8, ("up",)), {}, []
    seconds = {down: {None: 5, 0: 9, 256: 3}, up: {None: 2, 256: 4}, freedom.ATTENTION: {None: 3, 0: 1}}

    @contextmanager
    def segmented(lengths):
        if broken and up in lengths:
            raise RuntimeError("out of shared memory")
        now.update(lengths)
        tried.append(dict(lengths))
        yield

    def durations(replays, device):
        def one(replay):
            now.clear()
            replay()
            return sum(times[now.get(call)] for call, times in seconds.items())

        return list(map(one, replays))

    monkeypatch.setattr(freedom, "choices", lambda *_: {call: list(times)[1:] for call, times in seconds.items()})
    monkeypatch.setattr(freedom, "segmented", segmented)
    monkeypatch.setattr(timing, "durations", durations)
    cost = promise.Cost(tiny(trial := Trial(0, 1, 4)), trial, {})
    row = cost.measure(Order(CPU))
    assert results.ratio(row) == 6 / 10
    assert row["entries"][promise.FREE]["setting"] == f"{down}, segments of 256; attention, one segment"
    assert cost.settled == ({down: 256} if broken else {down: 256, up: None})
    verdict, _ = promise.verdicts({"qwen3-8b Q4_K_M, tg1 @ d256": row})
    assert verdict["state"] == ("incomplete" if broken else "missed")
    tried.clear()
    assert results.ratio(cost.measure(Order(CPU))) == 6 / 10 and all(each[down] == 256 for each in tried)


def test_the_promise_may_cost_five_percent_of_every_listed_step():
    def row(ours):
        return {"entries": {OURS: {"role": Role.OURS, "us": ours}, promise.FREE: {"role": Role.PEER, "us": 100}}}

    suites = (promise.suite(Model(f"random:{title.replace(' ', ':')}")) for title in (DENSE, MOE))
    rows = {each.name: row(104.9) for suite in suites for each in suite.workloads}
    assert [each["state"] for each in promise.verdicts(rows)] == ["met", "met"]
    rows[f"{MOE}, pp2048"] = row(105.1)
    assert [each["state"] for each in promise.verdicts(rows)] == ["met", "missed"]


def test_the_command_measures_the_promise_after_the_profile(tiny, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(profile, "trace", lambda run, device: run() or [Event(0, 5, "matmul")])
    flags = ["-m", "random:dense", "--device", "cpu", "--shrink", "128", "--only", "pp16", "--out", str(tmp_path)]
    assert main(["promise", "profile", *flags]) == 0
    printed = capsys.readouterr().out
    assert printed.index("profile: timing") < printed.index("promise: timing")
    (profiled,), (cost,) = (results.read(tmp_path / f"{name}.json")["rows"] for name in ("profile", "promise"))
    assert profiled["step_us"] == 5 and cost["ratio"] > 0 and cost["tokens"] == 16
    assert main(["promise", *flags, "--seconds", "1e-9"]) == 0 and "was not reached" in capsys.readouterr().out
