"""Every suite's own code at a tiny size, and the lists of workloads that the targets are about."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from truetile.models.shapes import named_shape
from truetile.ops.delta_net.plan import Layer
from truetile.tools.bench import suites
from truetile.tools.bench.results import OURS, Role
from truetile.tools.bench.suites import decode, delta_net, dense, linear, moe, paged, quantised, ragged, rope
from truetile.tools.bench.workload import CHECKED, Inputs, Order

CPU = torch.device("cpu")
TINY = [
    rope.Rotation("table", 1),
    rope.Rotation("positions", 5),
    linear.Linear(48, 64, 3),
    quantised.Quantised(48, 256, 3),
    moe.Layer(1, False, 4, 2, 64, 64),
    moe.Layer(5, True, 4, 2, 64, 64),
    delta_net.Step(3, False, Layer(1, 2, 16, 16, 4)),
    delta_net.Step(9, True, Layer(1, 2, 16, 16, 4)),
    paged.Paged("decode", (1, 1), (40, 17)),
    paged.Paged("mixed", (5, 1, 2), (21, 33, 16)),
    dense.Dense(64, 64, 2, 4, 2, 19, True),
    dense.Dense(192, 128, 1, 1, 1, 9, False),
    ragged.Batch(2, (13, 3, 7), (13, 3, 7), True),
    ragged.Batch(2, (3, 3), (21, 21), True),
    ragged.Batch(1, (3, 3), (21, 21), False),
]


def by_name(workload):
    return workload.name


@pytest.mark.parametrize("workload", TINY, ids=by_name)
def test_ours_passes_its_check(workload, references):
    entries = workload.measure(Order(CPU))["entries"]
    assert next(iter(entries)) == OURS
    assert all("us" in entry for entry in entries.values() if entry["role"] != Role.PEER), entries


@pytest.mark.parametrize("workload", TINY, ids=by_name)
def test_a_check_catches_each_spoilt_output(workload, references):
    ours = workload.contenders(Inputs(CPU, 2))[0]
    call, check = ours.prepare(), ours.check
    outputs = call(CHECKED)
    check.reset(outputs)
    assert check.error(outputs) > check.tolerance
    for spoilt in range(len(outputs)):
        check.reset(outputs)
        outputs = call(CHECKED)
        assert check.error(outputs) < check.tolerance
        outputs[spoilt].mul_(1.05)
        assert check.error(outputs) > check.tolerance


@pytest.mark.parametrize("workload", [quantised.Quantised(48, 256, 3), moe.Layer(5, True, 4, 2, 64, 64)], ids=by_name)
def test_torchs_own_peers_are_called_rightly(workload, references):
    entries = workload.measure(Order(CPU))["entries"]
    assert any(name.startswith("torch") for name in entries)
    assert all("us" in entry for entry in entries.values()), entries


@pytest.mark.gpu
def test_graphs_are_checked_and_timed_on_the_gpu(device):
    with torch.cuda.stream(torch.cuda.Stream(device)):
        row = linear.Linear(256, 256, 16).measure(Order(device))
    assert row["copies"] > 1 and all(0.1 < entry["us"] < 1000 for entry in row["entries"].values())


def test_decode_runs_the_engine_and_counts_the_weights_that_a_step_reads(references):
    sizes = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    workload = decode.Decode("tiny", named_shape("qwen3-8b", max_position_embeddings=64, **sizes), 8, 4)
    row = workload.measure(Order(CPU))
    assert row["tokens_a_second"] > 0 and row["late_compiles"] == 0
    row |= {"tokens_a_second": 10, "bytes": 6, "late_compiles": 2, "run": {"bandwidth": 100}}
    assert [(each["state"], each["value"]) for each in decode.verdicts({"": row})] == [("missed", 0.6), ("missed", 0)]
    (real,) = decode.WORKLOADS
    assert real.step_bytes == 2 * (8_190_735_360 - 151_935 * 4096)
    assert replace(real, config=replace(real.config, tied_head=True)).step_bytes == real.step_bytes - 2 * 4096


def test_no_workload_is_dropped_and_no_target_is_met_without_results():
    loaded = [suites.load(name) for name in suites.NAMES]
    groups = Counter(workload.group for suite in loaded for workload in suite.workloads)
    assert groups == {
        **{"from table": 13, "from positions": 13, "linear": 25, "paged": 10},
        **{"head 64": 110, "head 128": 110, "head 192/128": 110, "head 256": 24},
        **{"ragged": 6, "short queries": 8, "delta decode": 7, "delta prefill": 1, "decode": 1},
        **{f"packed, {rows} rows": 5 for rows in (1, 16, 64, 512, 4096)},
        **{"bf16 experts": 5, "4-bit experts": 5},
    }
    for suite in loaded:
        assert len(set(map(by_name, suite.workloads))) == len(suite.workloads)
        assert {verdict["state"] for verdict in suite.verdicts({})} == {"incomplete"}


def test_a_time_that_falls_as_the_input_grows_is_a_miss():
    def state(times):
        rows = {each.name: {"entries": {OURS: {"role": Role.OURS, "us": times(each)}}} for each in rope.SUITE.workloads}
        return rope.verdicts(rows)[-1]["state"]

    assert state(lambda each: each.tokens) == "met"
    assert state(lambda each: 1000 if each == rope.Rotation("positions", 2048) else each.tokens) == "missed"


def aims_of(suite, peers, times):
    """The aims' states and values, where each peer takes 1 us and `times` gives ours."""
    rows = {}
    for each in suite.workloads:
        entries = {name: {"role": Role.PEER, "us": 1.0} for name in peers(each)}
        entries[OURS] = {"role": Role.OURS, "us": times(each)}
        rows[each.name] = {"entries": entries, "bytes": 1e6, "run": {"bandwidth": 2e12}}
    return [(each["state"], each["value"]) for each in suite.verdicts(rows) if each["target"].startswith("aim")]


def test_each_aim_is_about_its_own_workloads():
    found = aims_of(paged.SUITE, lambda each: paged.FLASHINFER, lambda each: 9 if each is paged.SKEWED else 1 / 1.05)
    assert found == [("missed", 1.05), ("met", 1.05)]
    found = aims_of(dense.SUITE, lambda each: each.peers, lambda each: 0.8 if each.group == "head 64" else 1 / 1.08)
    assert found == [("missed", 1.08), ("met", 1.25), ("missed", 1.08)]
    found = aims_of(quantised.SUITE, lambda each: [quantised._INT4], lambda each: 0.625 if each.rows == 1 else 9)
    assert found == [("met", 1.6), ("missed", 0.8)]
