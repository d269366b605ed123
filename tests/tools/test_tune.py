"""`truetile tune`, on the CPU with times that the test dictates, and once on a GPU."""

import json
import os
import time
from dataclasses import dataclass, replace

import pytest
import torch
from attention_kit import interpreted
from processes import output_of, python
from tiny_models import write_tiny_model

from truetile import cli, tables
from truetile.arch import CHIPS
from truetile.planning import PLANNERS, Plan, Planner, reread_tables
from truetile.runtime import device as devices
from truetile.runtime.launch import watching
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role
from truetile.tools.bench.timing import Recorder
from truetile.tools.bench.workload import Check, Contender, Order
from truetile.tools.explain.calls import CALLS, Attention, Embed, Gate, Linear, Moe, Norm, Rope, Sample
from truetile.tools.explain.model import read_model
from truetile.tools.tune import workloads
from truetile.tools.tune.made import Made
from truetile.tools.tune.run import tune
from truetile.tools.tune.trial import DEFAULT, TWIN, Timing, Trial
from truetile.tools.tune.verdicts import winner

ARCH, CPU = CHIPS["gfx942"], torch.device("cpu")
PLANNER = Planner("tuned toy", lambda *_: [Plan(warps=n) for n in (1, 2, 3, 4)], lambda *_: Plan(warps=1))

pytestmark = pytest.mark.usefixtures("own_tables")


@dataclass(frozen=True)
class Toy(Contest):
    """Its plan follows `size` and not `depth`. `faults` says what goes wrong under each number of warps."""

    size: int
    depth: int = 1
    faults: tuple[tuple[int, str], ...] = ()
    group, flops, bytes = "toy", 1, 1

    @property
    def name(self):
        return f"toy {self.size}x{self.depth}"

    def contenders(self, inputs):
        out = inputs.empty(4)

        def call(i):
            fault = dict(self.faults if inputs.filled else ()).get(PLANNER(self.size, ARCH).warps)
            if fault == "crash":
                os._exit(9)
            if fault == "error":
                raise RuntimeError("out of resources")
            return [out[i] if fault == "idle" else out[i].fill_(-0.0 if fault == "bits" else 0.0)]

        return [Contender(OURS, Role.OURS, lambda: call, Check(None, None, 0))]


@pytest.fixture
def run(capsys):
    """`times` maps each toy to its microseconds by warps. "twin" is the default again, and a list runs over heats."""

    def tuned(times, seconds=60):
        named, heats = {toy.name: each for toy, each in times.items()}, []

        def timer(workload, replays, rounds, device):
            heats.append(workload)
            own = {1: 100, 2: 100, 3: 100, 4: 100} | named[workload]
            own |= {DEFAULT: own[1], TWIN: own.get("twin", own[1])}
            found = (own[name] if name in own else own[int(name.split("warps=")[1][0])] for name in replays)
            return [(each[heats.count(workload) - 1] if isinstance(each, list) else each) / 1e6 for each in found]

        with devices.cpu_as(ARCH):
            well = tune(list(times), ARCH, CPU, seconds, timer)
        return well, capsys.readouterr().out

    return tuned


def warps(*sizes):
    return [PLANNER(size, ARCH).warps for size in sizes]


def test_only_wins_beyond_the_noise_in_both_heats_are_kept(run):
    well, said = run(
        {
            Toy(1): {2: 90, 3: 80},
            Toy(2): {2: 99},
            Toy(3): {2: 90, "twin": 110},
            Toy(4): {2: [70, 100], 4: [95, 94]},
            Toy(5): {2: 70, "twin": 110},
        }
    )
    assert well and warps(1, 2, 3, 4, 5) == [3, 1, 1, 4, 2]
    assert "1.25 times" in PLANNER(1, ARCH).why
    for words in ("Timed 5 of 5", "within 5% of the best on 1, and within 15% on 3", "1.135 times", "for 3 of 5"):
        assert words in said


def test_a_plan_that_several_workloads_share_must_lose_on_none(run):
    run({Toy(1): {2: 40, 3: 90, 4: 30}, Toy(1, 2, ((4, "error"),)): {2: 105, 3: 101}})
    assert warps(1) == [3]


def test_attention_keeps_its_merge_however_much_faster_even_lengths_are_without():
    call = Attention(batch=32, queries=1, keys=512, q_heads=32, kv_heads=8, head_size=128, page_size=128)
    (slot,) = (slot for slot in Trial(Made(call)).slots(ARCH) if slot.op == "attention")
    default = PLANNERS["attention"].rule(slot.problem, ARCH)
    unmerged, deeper = replace(default, split=False), replace(default, stages=default.stages + 1)
    timing = Timing(1e-5, 0.02, {(slot, unmerged): 1.3, (slot, deeper): 1.1}, {})
    assert winner(slot, [timing]) == (deeper, pytest.approx(1.1))


def test_tuning_again_starts_from_the_rule_and_keeps_other_rows(run):
    run({Toy(1): {2: 50}, Toy(2): {2: 50}, Toy(3): {2: 50}})
    run({Toy(1): {2: 100}, Toy(2): {2: 50, 3: 40}})
    assert warps(1, 2, 3) == [1, 3, 2] and "2.50 times" in PLANNER(2, ARCH).why


@pytest.mark.parametrize(
    ("fault", "cause", "well"),
    [
        ("bits", "bits differ", False),
        ("idle", "bits differ", False),
        ("error", "resources", True),
        ("crash", "9", True),
    ],
)
def test_the_fastest_plan_is_rejected_if_it_is_faulty(run, fault, cause, well):
    ended_well, said = run({Toy(1, 1, ((2, fault),)): {2: 10, 3: 80}})
    (line,) = [line for line in said.splitlines() if line.startswith("rejected")]
    assert warps(1) == [3] and "warps=2" in line and cause in line and ended_well == well


def test_a_workload_whose_default_fails_decides_nothing(run):
    well, said = run({Toy(1): {2: 50}, Toy(1, 2, ((1, "error"),)): {}, Toy(2): {2: 50}})
    assert well and warps(1, 2) == [1, 2] and "not timed: toy 1x2: RuntimeError: out of resources" in said


def test_when_time_runs_out_only_what_was_wholly_timed_is_kept(run, monkeypatch):
    def clock():
        return 1000.0 if "tuned toy" in path.read_text() else 0.0

    path = tables.own_path(ARCH)
    tables.update(ARCH, {})
    monkeypatch.setattr(time, "monotonic", clock)  # time is up once the first row is saved
    _, said = run({Toy(1): {2: 50}, Toy(2): {2: 50}, Toy(1, 2): {2: 50}})
    assert warps(1, 2) == [1, 2] and "Timed 2 of 3 workloads; 1 were not reached" in said


def test_a_smaller_input_that_is_still_slower_is_reported(run):
    slow, cured = dict.fromkeys((1, 2, 3, 4), 130), dict.fromkeys((1, 2, 3), 150)
    _, said = run({Toy(1): cured, Toy(2): slow, Toy(3): {}, Toy(4): dict.fromkeys((1, 2, 3, 4), 99)})
    (line,) = [line for line in said.splitlines() if line.startswith("smaller")]
    assert line == "smaller yet slower: toy 2x1 takes 65.0 us, and toy 4x1 only 49.5"  # a replay is two calls


@interpreted
def test_real_ops_run_under_the_plans_that_were_tuned():
    arch, heads = devices.arch_of(CPU), {"q_heads": 1, "kv_heads": 1, "head_size": 16}
    calls = [
        Rope(tokens=3, cache=True, **heads),
        Norm(width=64),
        Embed(hidden=512),
        Linear(rows=1, columns=16, depth=32, format="q8_0"),
    ]

    def timer(workload, replays, rounds, device):
        return [0.5 if name == list(replays)[-1] else 1.0 for name in replays]

    assert tune(list(map(Made, calls)), arch, CPU, 600, timer)
    for _, planner, problem in (question for call in calls for question in call.questions(arch)):
        others = [plan for plan in planner.candidates(problem, arch) if plan != planner.rule(problem, arch)]
        assert planner(problem, arch) == others[-1]


def test_a_capture_needs_no_binary_that_has_not_run(monkeypatch):
    """One token's gate is two bytes, so each copy of it has another alignment."""
    launched, unseen = set(), []

    def note(kernel, arguments, launch):
        launched.add((arguments[-1], arguments[1].base.data_ptr() % 16))

    def record(recorder, call, copies):
        before = set(launched)
        outputs = [call(copy) for copy in range(copies)][-1]
        unseen.append(launched - before)
        return lambda: None, outputs

    monkeypatch.setattr(Recorder, "record", record)
    with devices.cpu_as(ARCH), watching(note):
        Trial(Made(Gate(width=64, shared=True))).measure(Order(CPU))
    assert len({alignment for _, alignment in launched}) == 2 and unseen == [set()] * 4


def test_a_model_is_tuned_at_every_size_of_decode_and_prefill_and_at_two_depths(tmp_path):
    model = read_model(str(write_tiny_model(tmp_path, max_position_embeddings=32768)))
    calls = [workload.call for workload in workloads.of_model(model, ARCH)]
    assert len(set(calls)) == len(calls)
    assert {call.rows for call in calls if isinstance(call, Linear) and call.paired} == {2**n for n in range(12)}
    depths = {(call.batch, call.queries, call.keys) for call in calls if isinstance(call, Attention)}
    assert depths >= {(1, 1, 512), (1, 1, 16384), (64, 1, 512), (64, 1, 4096), (1, 2048, 2048), (1, 2048, 16384)}


def test_each_row_of_the_shipped_table_names_a_candidate_of_a_workload(monkeypatch):
    monkeypatch.setattr(tables, "installed_triton", lambda: (3, 6))
    arch = CHIPS["sm_90"]
    rows = tables.read(tables.SHIPPED / "sm_90-132.json", arch).rows
    tuned = workloads.of_ops({row.op.partition("_")[0] for row in rows.values()})
    slots = {slot.key: slot for workload in tuned for slot in Trial(workload).slots(arch)}
    assert rows
    for key, row in rows.items():
        assert row.plan in map(tables.record, PLANNERS[row.op].candidates(slots[key].problem, arch)), key


def test_each_op_has_workloads_that_reach_its_planner():
    for op in workloads.OPS:
        assert op in {slot.op for slot in Trial(workloads.of_ops([op])[0]).slots(ARCH)}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--seconds 0", "above 0"),
        ("--seconds nan", "above 0"),
        ("--device cpu", "'cuda' or 'cuda:N'"),
        ("matmul", "neither an op nor a model"),
        ("norm rows=2", "needs width"),
        ("./model tokens=4", "[dtype=]"),
    ],
)
def test_bad_words_get_one_line(words, cause, capsys, own_tables):
    assert cli.run(["tune", *words.split()]) == 1
    assert cause in capsys.readouterr().err and not own_tables.exists()


def test_the_command_hands_on_the_workloads_that_its_words_name(tmp_path, monkeypatch):
    def tuned(*words, well=True):
        given = []
        monkeypatch.setattr("truetile.tools.tune.run.tune", lambda *arguments: given.extend(arguments) or well)
        assert cli.run(["tune", *map(str, words)]) == (0 if well else 1)
        return given

    monkeypatch.setattr(devices, "INTERPRETING", False)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("truetile.tools.tune.run.chip_on", lambda device: ARCH)
    one = tuned("norm", "width=64", "--device", "cuda:1", "--seconds", 5)
    assert one == [[Made(Norm(width=64))], ARCH, torch.device("cuda:1"), 5]
    assert tuned("embed", well=False)[0] == workloads.of_ops(["embed"])
    assert len(tuned()[0]) == sum(len(workloads.of_ops([op])) for op in CALLS)
    of_model = tuned(write_tiny_model(tmp_path), "dtype=fp16")[0]
    assert {each.call.dtype for each in of_model if each.group == "linear"} == {"float16"}


def test_without_a_gpu_nothing_is_written(own_tables):
    ended = python("-m", "truetile", "tune", "norm", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    assert ended.returncode == 1 and "need a GPU" in ended.stderr and ended.stderr.count("\n") == 1
    assert not own_tables.exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        Linear(rows=4, columns=4096, depth=2048, format="q4_k", paired=True),
        Moe(tokens=16, experts=16, top_k=2, hidden=512, intermediate=256),
        Attention(batch=4, queries=1, keys=2048, q_heads=8, kv_heads=2, head_size=128, page_size=128),
        Sample(rows=2, vocabulary=32000),
    ],
    ids=lambda call: call.op,
)
def test_on_a_gpu_every_plan_keeps_the_bits_and_explain_reads_the_table(call, device):
    said = output_of("-m", "truetile", "tune", *str(call).split())
    assert "Timed 1 of 1" in said and "rejected" not in said
    reread_tables()
    table = tables.own(devices.arch_of(device))
    report = json.loads(output_of("-m", "truetile", "explain", *str(call).split(), "--json"))
    assert report["arch"]["tables"][0] == str(table.path)
    assert any("truetile tune" in launch["why"] for launch in report["launches"]) == bool(table.rows)
