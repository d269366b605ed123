"""`truetile bench`: which tests it runs, what it counts, and what it prints. No speed is asserted."""

import csv
import json
import statistics

import pytest
import torch
from tiny_models import HYBRID, SETTINGS, write_tiny_model

from truetile import cli
from truetile.engine.api import load_random
from truetile.formats.packed import Packed
from truetile.models import shapes
from truetile.models.config import describe
from truetile.models.weights import parameter_count
from truetile.tools.model_bench import rows, run, traffic
from truetile.tools.model_bench.timing import Sample, run_trial
from truetile.tools.model_bench.trials import Trial, numbers, trials_of
from truetile.tools.named_models import load_named

pytestmark = pytest.mark.usefixtures("references")

BLOCKY = SETTINGS | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
MIXTURE = BLOCKY | {"model_type": "qwen3_moe", "moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_tiny_model(tmp_path_factory.mktemp("bench") / "tiny", num_hidden_layers=1))


@pytest.fixture
def small_shapes(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "dense", BLOCKY)
    monkeypatch.setitem(shapes.SHAPES, "moe", MIXTURE)


@pytest.fixture
def bench(model, capsys):
    def call(flags, *words, model=model):
        capsys.readouterr()
        status = cli.run(["bench", "-m", model, "--device", "cpu", "-r", "2", *flags.split(), *words])
        return status, *capsys.readouterr()

    return call


def cells(table):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]


def test_lists_and_ranges():
    assert numbers("-p", ["7,1-3", "0-10+5", "16-100*2"]) == [7, 1, 2, 3, 0, 5, 10, 16, 32, 64]


def test_the_tests_have_llama_benchs_names_and_order():
    names = [trial.name for trial in trials_of(["512,0,512"], ["128"], ["8,4"], ["0,4096"], ["1"])]
    assert names == ["pp512", "tg128", "pp8+tg4", "pp512 @ d4096", "tg128 @ d4096", "pp8+tg4 @ d4096"]


@pytest.mark.parametrize("trial", [Trial(20, 0), Trial(0, 5), Trial(20, 5), Trial(20, 0, 32, 3), Trial(0, 5, 32, 3)])
@pytest.mark.parametrize("family", [{}, HYBRID], ids=["dense", "hybrid"])
def test_the_timed_steps_run_exactly_the_tokens_that_are_counted(family, trial, monkeypatch):
    engine, launched, marks = load_random(describe(SETTINGS | family), device="cpu", max_batch=trial.streams), [], []
    launch, engine._loop.runs_ahead = engine._runner.launch, True  # as on a GPU
    monkeypatch.setattr(
        engine._runner, "launch", lambda chunks, *rest: launched.extend(chunks) or launch(chunks, *rest)
    )
    monkeypatch.setattr("time.perf_counter_ns", lambda: marks.append(len(launched)) or 0)
    for repetition in range(2):  # the second must not find the first's prompt in the cache
        run_trial(engine, trial, repetition)
        timed = launched[marks[-2] : marks[-1]]
        assert sum(len(chunk.token_ids) for chunk in timed) == trial.tokens
        assert min(chunk.start for chunk in timed) == trial.depth


def test_markdown(bench):
    status, out, _ = bench("-p 8 -n 2 -pg 4,2 -d 16 -npl 1,2")
    header, rule, *lines = cells(out)
    assert (status, header) == (0, ["model", "size", "params", "backend", "streams", "test", "t/s", "bandwidth"])
    assert rule[0] == "-----" and rule[-1].endswith(":") and len(set(map(len, out.splitlines()))) == 1
    tests = [[streams, f"{name} @ d16"] for streams in "12" for name in ("pp8", "tg2", "pp4+tg2")]
    assert [line[:6] for line in lines] == [["tiny", "0.28 MiB", "0.07 M", "CPU", *test] for test in tests]


def test_the_other_formats_hold_the_same_rows(bench, model):
    outputs = {kind: bench(f"-m {model} -p 8 -n 3 --streams 2 -o {kind}")[1] for kind in ("json", "jsonl", "csv")}
    records = json.loads(outputs["json"])
    assert [(row["n_prompt"], row["n_gen"], row["n_streams"]) for row in records] == [(8, 0, 2), (0, 3, 2)] * 2
    for row in records:
        speeds = [2e9 * (row["n_prompt"] + row["n_gen"]) / time for time in row["samples_ns"]]
        assert (row["avg_ts"], row["stddev_ts"]) == pytest.approx((statistics.mean(speeds), statistics.stdev(speeds)))
        assert (len(speeds), row["model_size"]) == (2, 4 * row["model_n_params"])
    for others in (map(json.loads, outputs["jsonl"].splitlines()), csv.DictReader(outputs["csv"].splitlines())):
        assert [(row["test"], row["token_hash"]) for row in others] == [(r["test"], r["token_hash"]) for r in records]


def test_the_share_of_bandwidth_counts_weights_keys_and_only_the_chosen_experts():
    dense, moe = (load_random(describe(settings), device="cpu") for settings in (BLOCKY, MIXTURE))
    embedding, experts, keys = 263 * 256, 2 * 4 * 3 * 256 * 256, 2 * 2 * 2 * 64 * (11 + 12 + 13)
    expected = 4 * (3 * (parameter_count(dense.config) - embedding) + 5 * keys)
    assert traffic.bytes_read(dense, Trial(0, 3, 10, 5)) == expected
    row = rows.row_of(rows.Subject("m", dense, False, 4.0 * expected), Trial(0, 3, 10, 5), [Sample(10**9, [])])
    assert (row["bandwidth_share"], row["avg_ts"]) == (0.25, 15)
    expected = 4 * (3 * (parameter_count(moe.config) - embedding - experts // 2) + keys)
    assert traffic.bytes_read(moe, Trial(0, 3, 10)) == expected
    assert traffic.bytes_read(moe, Trial(0, 3, 10, 2)) is traffic.bytes_read(dense, Trial(4, 3)) is None


def test_a_hybrid_reads_keys_in_its_attention_layers_and_moves_its_state_twice():
    engine = load_random(describe(SETTINGS | HYBRID), device="cpu")
    keys, state = 2 * 2 * 24 * (11 + 12 + 13), 2 * (6 * 12 * 20 + 3 * (2 * 2 * 12 + 6 * 20))
    expected = 4 * (3 * (parameter_count(engine.config) - 263 * 72) + 5 * (keys + 3 * 2 * state))
    assert traffic.bytes_read(engine, Trial(0, 3, 10, 5)) == expected


def test_two_subjects_alternate_and_each_ratio_is_of_neighbours(monkeypatch):
    engines = [load_random(describe(SETTINGS), device="cpu") for _ in range(2)]
    times, turns = iter([999, 999, 100, 50, 300, 100, 100, 100]), []
    monkeypatch.setattr(run, "run_trial", lambda engine, *_: turns.append(engine) or Sample(next(times), [1]))
    (row,) = run.measure([rows.Subject("m", engine, False, None) for engine in engines], [Trial(4, 0)], 3, True)
    assert turns == engines * 4
    assert (row["lowest_ratio"], row["ratio"], row["highest_ratio"]) == pytest.approx((1, 2, 3))


@pytest.mark.parametrize(
    ("flags", "tokens"), [("--draft lookup --chunk-tokens 4", "same"), ("-m random:dense", "DIFFER")]
)
def test_a_comparison_says_whether_the_tokens_agree(bench, small_shapes, flags, tokens):
    status, out, _ = bench("-p 0 -n 0 -pg 8,8 --against", flags)
    header, _, line = cells(out)
    assert (status, header[-3:], line[-1]) == (0, ["ratio", "spread", "tokens"], tokens)


@pytest.mark.parametrize(("shape", "kind"), [("dense", "Q4_K_M"), ("moe", "q4_k_m"), ("moe", "MLX4_G64")])
def test_random_quantised_models_stay_packed_and_finite(small_shapes, shape, kind):
    engine = load_named(f"random:{shape}:{kind}", device="cpu")
    first, last = engine.weights.layers
    assert all(isinstance(each, Packed) for each in (*first.qkv, first.gate, engine.weights.embedding))
    if kind.upper() == "Q4_K_M":
        names = [each.format.name for each in (first.down, last.up, last.down, last.qkv[-1], engine.weights.head)]
        assert names == ["Q4_K", "Q4_K", "Q6_K", "Q6_K", "Q6_K"]
    assert not torch.equal(first.gate.decode(), first.up.decode())
    assert traffic.weight_bytes(engine) < parameter_count(engine.config)
    (reply,) = engine.generate([[1, 2, 3]], max_tokens=2, logprobs=0)
    assert all(-10 < entry.logprob < 0 for entry in reply.logprobs)


def test_the_named_shapes_have_their_models_sizes():
    billions = {name: round(parameter_count(shapes.named_shape(name)) / 1e9, 2) for name in shapes.SHAPES}
    assert billions == {"qwen3-0.6b": 0.6, "qwen3-8b": 8.19, "qwen3-30b-a3b": 30.53, "qwen3.6-35b-a3b": 34.66}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((f"-p {text}", "-p") for text in ("x", "1,", "9-3", "0-8*2", "1-8*1", "1-8+0")),
        ("-p 1-999999999", "1,000 tests"),
        ("-p 0-5000 -n 0", "1,000 tests"),
        ("-p 0 -n 0", "no test"),
        ("-pg 5", "-pg"),
        ("-npl 0", "--streams"),
        ("-r 0", "-r"),
        ("-o sql", "-o"),
        ("-fa 1", "-f"),
        ("-p 512", "context"),
        ("-d 16 --no-prefix-cache", "prefix cache"),
        ("-npl 4 --max-batch 2", "--max-batch"),
        ("-p 0 -n 2 -d 32 -npl 4 --cache-tokens 64", "--cache-tokens"),
        ("--against=--colour", "--colour"),
        ("--against='", "quotes"),
        ("op rope", "bench op"),
    ],
)
def test_bad_input_is_one_line(bench, flags, cause):
    status, out, err = bench(flags)
    assert status != 0 and out == "" and err.splitlines()[-1].startswith("error: ") and cause in err.splitlines()[-1]


@pytest.mark.parametrize("flags", ["-npl 3", "-npl 2 -d 16"])
def test_too_few_state_slots_are_refused(bench, monkeypatch, flags):
    monkeypatch.setitem(shapes.SHAPES, "hybrid", SETTINGS | HYBRID)
    status, out, err = bench(f"-p 0 -n 2 --state-slots 2 {flags}", model="random:hybrid")
    assert (status, out) == (1, "") and "--state-slots" in err.splitlines()[-1]


@pytest.mark.parametrize(("name", "cause"), [("random:gpt", "qwen3-8b"), ("random:qwen3-8b:Q9", "Q4_K_M")])
def test_an_unknown_shape_or_type_lists_the_known(bench, name, cause):
    status, _, err = bench("", model=name)
    assert status == 1 and cause in err


@pytest.mark.gpu
def test_on_a_gpu_a_generation_test_has_a_share_of_bandwidth(capsys):
    flags = "bench -m random:qwen3-0.6b:Q4_K_M -p 0 -n 16 -d 256 -npl 1,2 -r 1 -o json --chunk-tokens 64"
    assert cli.run(flags.split()) == 0
    assert [row["bandwidth_share"] > 0 for row in json.loads(capsys.readouterr().out)] == [True, True]
