"""The harness's logic, on toy contenders and the CPU's clock."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from truetile import cli
from truetile.arch import lookup
from truetile.errors import InputError
from truetile.planning import Plan, Planner
from truetile.tools.bench import __main__ as command
from truetile.tools.bench import ranking, report, results, timing
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, geometric_mean, lowest, ratio
from truetile.tools.bench.run import run, select
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workers import Workers
from truetile.tools.bench.workload import CHECKED, Check, Contender, Order

CPU = torch.device("cpu")
PLANNER = Planner("toy", lambda *_: [Plan(warps=n) for n in (1, 2, 3, 4)], lambda *_: Plan(warps=1, why="it is first"))

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def doubled(x, out):
    """Ours: with 3 warps it fails to launch, and with 4 it moves a bit."""
    warps = PLANNER(0, lookup("sm_90")).warps
    if warps == 3:
        raise RuntimeError("out of\nshared memory")
    torch.mul(x, 2, out=out)
    if warps == 4:
        out.view(torch.int16)[0, 0] ^= 1


PEERS = {
    "slow": lambda x, out: (time.sleep(0.004), torch.mul(x, 2, out=out)),
    "wrong": lambda x, out: torch.mul(x, 2, out=out)[-1].mul_(1.1),
    "idle": lambda x, out: None,  # leaves the answer that an earlier contender wrote
    "missing": lambda x, out: __import__("no_such_library"),
    "crashing": lambda x, out: os._exit(9),
    "hanging": lambda x, out: time.sleep(600),
}


@dataclass(frozen=True)
class Toy(Contest):
    title: str
    peers: tuple[str, ...] = ("slow",)
    name = property(lambda self: self.title)
    group, flops, bytes = "toys", 1, 1

    def contenders(self, inputs):
        x, out = inputs.normal(4, 64), inputs.empty(4, 64)
        x[:, -1] *= 2.0**-20  # a small row must not hide behind large ones
        check = Check(lambda: 2 * x[CHECKED].double(), lambda outputs: outputs[0], tolerance=1e-2)

        def contender(name, role, work):
            return Contender(name, role, lambda: lambda i: (work(x[i], out[i]), [out[i]])[1], check)

        return [contender(OURS, Role.OURS, doubled), *(contender(name, Role.PEER, PEERS[name]) for name in self.peers)]


def toy_suite(*toys):
    return Suite(toys, lambda rows: [lowest("toys", 1.0, (ratio(rows.get(toy.name)) for toy in toys))])


def row_of(name="row", group="toys", **times):
    entries = {
        key: {"role": Role.OURS if key == OURS else Role.PEER} | ({"us": us} if us else {"failure": "it broke"})
        for key, us in times.items()
    }
    return {"name": name, "group": group, "flops": 10**6, "bytes": 10**6, "entries": entries}


def test_only_right_answers_are_timed():
    row = Toy("a", ("idle", "slow", "wrong", "missing")).measure(Order(CPU))
    entries = row["entries"]
    assert [name for name in entries if "us" in entries[name]] == [OURS, "slow"]
    assert all(entries[name]["failure"].startswith("wrong result") for name in ("idle", "wrong"))
    assert entries["missing"]["failure"] == "ModuleNotFoundError: No module named 'no_such_library'"
    assert entries[OURS]["plans"][0] | {"evidence": ""} == {
        "op": "toy",
        "plan": "warps=1 stages=1",
        "why": "it is first",
        "evidence": "",
    }
    assert entries["slow"]["us"] >= 4000 and ratio(row) == entries["slow"]["us"] / entries[OURS]["us"]
    assert row["rounds"] >= 3


def test_a_sweep_compares_bits_and_survives_a_failed_candidate():
    entries = Toy("a").measure(Order(CPU, sweep=True))["entries"]
    same, failed, moved = (entries[f"toy: warps={n} stages=1"] for n in (2, 3, 4))
    assert same["same_bits"] is True and same["us"] > 0
    assert failed["failure"] == "RuntimeError: out of shared memory"
    assert moved["same_bits"] is False


def test_contenders_take_turns_and_each_gets_its_median(monkeypatch):
    monkeypatch.setattr(timing, "durations", lambda replays, device: [replay() for replay in replays])
    order, times = [], {"a": iter([1, 9, 2]), "b": iter([5, 4, 90])}
    replays = [lambda name=name: (order.append(name), next(times[name]))[1] for name in times]
    assert timing.interleaved(replays, 3, CPU) == [2, 5]
    assert "".join(order) == "abbaab"


def test_a_ratio_is_to_the_fastest_peer_and_never_hides_a_missing_one():
    row = row_of(ours=2.0, fast=3.0, slow=8.0, broken=None)
    assert (ratio(row), ratio(row, ["slow"])) == (1.5, 4.0)
    assert ratio(row, ["fast", "broken"]) is ratio(row_of(ours=None, fast=3.0)) is ratio(None) is None


@pytest.mark.parametrize(
    ("judge", "values", "state", "value"),
    [
        (geometric_mean, [0.5, 8.0], "met", 2.0),
        (geometric_mean, [0.25, 1.0], "missed", 0.5),
        (geometric_mean, [0.5, None], "incomplete", 0.5),
        (lowest, [0.5, 8.0], "missed", 0.5),
        (lowest, [0.5, None], "missed", 0.5),
        (lowest, [2.0, None], "incomplete", 2.0),
        (lowest, [], "incomplete", None),
    ],
)
def test_verdicts(judge, values, state, value):
    verdict = judge("target", 1.0, values)
    assert (verdict["state"], verdict["value"]) == (state, value)


def test_a_crash_or_a_hang_costs_only_that_contender():
    toys = [Toy("hang", ("hanging", "slow")), *(Toy(name, ("crashing", "slow")) for name in "abc")]
    with closing(Workers(toys, CPU, 1, patience=3)) as workers:
        rows = list(workers.run(range(4), False, time.monotonic() + 60))
    assert [row["name"] for row in rows] == ["hang", "a", "b", "c"] and all(map(ratio, rows))
    assert rows[0]["entries"]["hanging"]["failure"] == "hung for 3 s"
    assert rows[1]["entries"]["crashing"]["failure"] == "its process ended with status 9"
    assert rows[3]["entries"]["crashing"]["failure"].startswith("dropped")


def test_a_peer_that_keeps_compiling_has_not_hung(tmp_path, monkeypatch):
    (source := tmp_path / "empty.ttir").write_text("module { tt.func public @empty() { tt.return } }")
    compile_one = partial(triton.compile, str(source), GPUTarget("hip", "gfx942", 64), {"enable_fp_fusion": False})
    compile_one()
    untried = [0.25] * 16

    def tuning(x, out):
        while untried:
            time.sleep(untried.pop())
            compile_one()
        torch.mul(x, 2, out=out)

    monkeypatch.setitem(PEERS, "tuning", tuning)
    with closing(Workers([Toy("a", ("tuning",))], CPU, 1, patience=3)) as workers:
        (row,) = workers.run([0], False, time.monotonic() + 60)
    assert row["entries"]["tuning"].get("failure") is None and ratio(row)


def test_a_suite_run_in_parts_makes_one_file(tmp_path, capsys):
    suites = {"rope": toy_suite(Toy("first"), Toy("second", ("slow", "missing")))}
    assert run(suites, tmp_path, command="one", only=["sec"], device="cpu")
    assert results.read(tmp_path / "rope.json")["verdicts"][0]["state"] == "incomplete"
    assert run(suites, tmp_path, command="two", shard=(0, 2), device="cpu")
    content = json.loads((tmp_path / "rope.json").read_text())
    commands = [(row["name"], content["runs"][row["run"]]["command"]) for row in content["rows"]]
    assert commands == [("first", "two"), ("second", "one")]
    assert content["verdicts"][0]["state"] == "met"
    assert content["verdicts"][0]["value"] == min(row["ratio"] for row in content["rows"])
    assert content["runs"][0]["bandwidth"] > 0 and content["runs"][0]["versions"]["torch"] == torch.__version__
    assert content["runs"][0]["matrix_rate"] > 0
    assert "FAILED missing, on second: ModuleNotFoundError" in capsys.readouterr().out


def test_a_sweep_that_moves_a_bit_fails_and_has_its_own_file(tmp_path, capsys):
    assert not run({"rope": toy_suite(Toy("a"))}, tmp_path, command="", sweep=True, device="cpu")
    assert [path.name for path in tmp_path.iterdir()] == ["rope-sweep.json"]
    assert "FAILED toy: warps=4 stages=1, on a: its bits differ" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "start"), [("ratios.svg", b"<?xml"), ("ratios.png", b"\x89PNG")])
def test_the_command_runs_a_suite_and_plots_it(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr("truetile.tools.bench.suites.load", lambda name: toy_suite(Toy("a"), Toy("b")))
    monkeypatch.setattr("truetile.tools.bench.run.run", partial(run, device="cpu"))
    assert cli.run(["bench", "op", "rope", "--out", str(tmp_path), "--only", "a", f"--plot={tmp_path / name}"]) == 0
    assert results.read(tmp_path / "rope.json")["runs"][0]["command"] == "truetile bench op rope --only a"
    assert (tmp_path / name).read_bytes().startswith(start)


def test_nothing_starts_after_the_deadline(tmp_path, capsys):
    run({"rope": toy_suite(Toy("a"))}, tmp_path, command="", seconds=1e-9, device="cpu")
    assert "rope: 0 of 1 workloads" in capsys.readouterr().out


def test_bad_input_is_one_line(tmp_path, capsys):
    with pytest.raises(InputError, match="--only 'z' is in no workload's name"):
        select({"rope": toy_suite(Toy("a"))}, ["a", "z"], (0, 1))
    (tmp_path / "linear.json").write_text('{"runs": [')
    for arguments, cause in (
        (["--shard", "4/4"], "--shard must be"),
        (["--seconds", "nan"], "--seconds must be"),
        (["--jobs", "0"], "--jobs must be"),
        (["--plot", "ratios.txt"], "--plot must be"),
        (["--out", str(tmp_path)], "linear.json is not a result file"),
        (["--out", str(tmp_path / "linear.json")], "cannot be made a folder"),
    ):
        assert command.main(["linear", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_without_a_gpu_it_says_so(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    arguments = [sys.executable, "-m", "truetile.tools.bench", "linear", "--out", str(tmp_path), "--jobs", "1"]
    ended = subprocess.run(arguments, env=hidden, capture_output=True, text=True)
    assert ended.returncode == 2 and ended.stderr.startswith("error: benchmarks need a GPU")


def write_results(folder, suites, **limits):
    machine = {"card": "Card 9", "versions": {"torch": "2"}, "bandwidth": 3e12, "command": "bench it"} | limits
    for name, rows in suites.items():
        file = results.ResultFile(folder / f"{name}.json", [row["name"] for row in rows])
        for row in rows:
            file.add(row, machine)
        file.write([lowest("all", 0.9, map(ratio, rows))])


def test_the_report_shows_losses_failures_and_the_card(tmp_path):
    suites = {
        "linear": [row_of("won", ours=1.0, peer=2.0), row_of("lost", ours=4.0, peer=2.0, other=None)],
        "dense": [row_of(f"case {i}", ours=40.0, peer=20.0 + i) for i in range(40)],
        "decode": [{"name": "model", "group": "decode", "tokens_a_second": 150, "bytes": 1e10, "late_compiles": 0}],
    }
    write_results(tmp_path, suites)
    page = tmp_path / "page.md"
    page.write_text(f"The method.\n\n{report.MARK}\nstale")
    report.write_report(tmp_path, page)
    text, plot = page.read_text(), (tmp_path / report.PLOT).read_text()
    assert text.startswith("The method.") and "stale" not in text and "## rope" not in text
    assert "has no result file for: rope, " in text
    assert "`bench it` on one Card 9 that read 3.00 TB/s" in text
    assert "| lost | 0.500 | 4.00 | 2.00 | failed | 0.25 | 0.25 |" in text and "- other failed on lost" in text
    assert "| all: lowest | 0.9 | 0.500 | 2 of 2 | missed |" in text
    assert "| toys | 40 | 0.943 | 0.500 | 1.475 | 20 |" in text and "| case 4 |" in text and "| case 5 |" not in text
    assert "| model | 150 | 1.50 | 0 |" in text and "dense: toys" in plot
    report.write_report(tmp_path, page)
    assert (page.read_text(), (tmp_path / report.PLOT).read_text()) == (text, plot)


def test_the_report_shows_whole_models_and_charts_only_real_peers(tmp_path):
    beside, free = (row_of("8B, tg4", "8B", ours=1e4, **{peer: 2e4}) | {"tokens": 4} for peer in ("llama.cpp", "free"))
    beside["entries"]["llama.cpp"]["setting"] = "-ub 512"
    launch = {"name": "matmul", "count": 4, "own_us": 36.0, "gap_us": 4.0, "overlap_us": 8.0}
    profiled = {"name": "8B, pp8", "group": "8B", "step_us": 80.0, "wall_us": 90.0, "launches": [launch]}
    suites = {"llama_cpp": [beside], "promise": [free], "profile": [profiled]}
    write_results(tmp_path, suites, matrix_rate=7e14)
    (page := tmp_path / "page.md").write_text(report.MARK)
    assert report.main(["--results", str(tmp_path), "--page", str(page)]) == 0
    text, plot = page.read_text(), (tmp_path / report.PLOT).read_text()
    assert "read 3.00 TB/s and multiplied at 700 TFLOP/s" in text
    assert "| 8B, tg4 | 2.000 | 400 | 200 | -ub 512 |" in text and "Tokens/s of free" in text
    assert "| matmul | 4 | 40.0 | 50.0% | 9.00 | 1.00 | 2.00 |" in text and "4 launches, and 4.00 us of" in text
    assert "llama_cpp: 8B" in plot and "promise" not in plot
    assert "| llama_cpp: 8B, tg4 |" in text and "| promise: 8B, tg4 |" not in text


def test_workloads_are_ranked_by_the_time_that_they_lose_to_the_limit(tmp_path, capsys):
    write_results(tmp_path, {"rope": [row_of("without a matrix rate", ours=900.0, peer=900.0)]})
    linear = [
        row_of("near", ours=100.0, peer=80.0) | {"flops": 95e6},
        row_of("far", ours=50.0, peer=100.0) | {"bytes": 30e6},
        row_of("broken", ours=None, peer=1.0),
    ]
    decode = {"name": "step", "group": "decode", "tokens_a_second": 2.5e4, "bytes": 60e6}
    write_results(tmp_path, {"linear": linear, "decode": [decode]}, matrix_rate=1e12)
    assert ranking.main(["--results", str(tmp_path)]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| linear: far | 50.0 | 40.0 | 20% memory | 2.000 | - |",
        "| decode: step | 40.0 | 20.0 | 50% memory | - | - |",
        "| linear: near | 100 | 5.00 | 95% matrix | 0.800 | 20.0 |",
        "| rope: without a matrix rate | 900 | - | - | 1.000 | - |",
        "",
        "missed      0.800 (at least 0.9; 2 of 3) linear: all: lowest",
        "incomplete      - (at least 0.9; 0 of 1) decode: all: lowest",
        "1 of 3 targets and aims are met.",
        "There is no result file for: quantised, moe, paged, dense, ragged, delta_net, llama_cpp, profile, promise.",
    ]
    assert ranking.main(["--results", str(tmp_path), "--each", "1"]) == 0
    printed = capsys.readouterr().out
    assert "linear: far" in printed and "decode: step" in printed and "linear: near" not in printed
    for arguments, cause in ((["--each", "0"], "--each must be"), (["--results", str(tmp_path / "x")], "holds no")):
        assert ranking.main(arguments) == 2 and cause in capsys.readouterr().err
