"""The suite beside llama.cpp, with stand-ins for its programs whose times are known, and with the real ones."""

import math
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from truetile.errors import DeviceError
from truetile.models import shapes
from truetile.models.weights import parameter_count
from truetile.tools.bench import results
from truetile.tools.bench.models import comparison, llama_cpp
from truetile.tools.bench.models.__main__ import PROGRAM, main
from truetile.tools.bench.models.llama_cpp import LlamaCpp
from truetile.tools.bench.models.model import DENSE, HYBRID, MOE, Model, row_name
from truetile.tools.bench.results import OURS, Role
from truetile.tools.model_bench.trials import Trial

pytestmark = [pytest.mark.usefixtures("references"), pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")]

WRITER = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "random_gguf.py"))
# Each setting's first run is the fastest, so counting it would show. The best micro-batch is 1,024.
STAND_IN = """
import json, os, sys, time
words, fault = sys.argv[1:], os.environ.get("FAULT")
with open(os.path.join(os.path.dirname(sys.argv[0]), "calls"), "a") as calls:
    print(os.environ.get("LAUNCHED", "-"), *words, file=calls)
values = lambda flag: [word for before, word in zip(words, words[1:]) if before == flag]
if "--list-devices" in words:
    sys.exit(print("Available devices:\\n  " + os.environ.get("DEVICES", "BLAS: MKL")))
if fault in words:
    sys.exit("out of memory")
if fault == "hanging":
    time.sleep(60)
if fault in ("silent", "foreign"):
    sys.exit(print('{"speed": 1}' * (fault == "foreign")))
for size in map(int, values("-ub")):
    later = [1000 * (abs(size - 1024) + 100 + 10 * run) for run in range(1, int(values("-r")[0]))]
    print(json.dumps({"build_commit": "abc", "n_ubatch": size, "samples_ns": [1, *later]}))
for run, _ in enumerate("".join(values("-npl")).split(",") if "-npl" in words else ()):
    print("main: loaded")
    print(json.dumps({"t_pp": 9.0, "t_tg": run * (0.25 if "--kv-unified" in words else 0.5)}))
"""


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "programs").mkdir()
    for name in ("llama-bench", "llama-batched-bench"):
        write_program(folder / name, f"#!{sys.executable} -IS{STAND_IN}")
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("models") / f"{name}.gguf") for name in ("dense", "moe")]
    for path, experts in zip(paths, (0, 8), strict=True):
        WRITER["write"](path, 1, 256, 256, 4, experts, 256)
    return paths


def calls_of(folder):
    return (folder / "calls").read_text().splitlines()


def test_a_prompt_gets_the_best_micro_batch_with_flash_attention_on_the_gpu(folder):
    entry = LlamaCpp(folder, 3, on_gpu=True).time("m.gguf", Trial(4096, 0, 64))
    assert (entry["us"], entry["setting"], entry["commit"]) == (120, "-ub 1024", "abc")
    assert list(entry["settings"]) == [f"-ub {size}" for size in (4096, 2048, 1024, 512, 256)]
    (call,) = calls_of(folder)
    assert "-m m.gguf -ngl 999 -fa 1 -b 4096 " in call and " -p 4096 -n 0 -d 64 -r 4 " in call


def test_streams_get_the_better_cache_and_only_their_generation_counts(folder):
    entry = LlamaCpp(folder, 3, on_gpu=True).time("m.gguf", comparison.THIRTY_TWO)
    assert (entry["us"], entry["setting"]) == (500_000, "--kv-unified")
    assert all("-fa on -c 8192 " in call and "-npp 128 -ntg 64 -npl 32,32,32,32 " in call for call in calls_of(folder))


def test_a_setting_that_fails_costs_no_other_and_is_named(folder, monkeypatch):
    monkeypatch.setenv("FAULT", "1024")
    entry = LlamaCpp(folder, 1, on_gpu=True).time("m.gguf", Trial(1000, 0))
    assert (entry["us"], entry["setting"]) == (622, "-ub 512; it failed with -ub 1024")
    assert entry["settings"]["-ub 1024"].endswith("ended with status 1: out of memory")


@pytest.mark.parametrize(
    ("fault", "cause"), [("-m", "out of memory"), ("silent", "0 results"), ("foreign", "n_ubatch"), ("hanging", "over")]
)
def test_a_peer_that_gives_no_time_has_failed(folder, monkeypatch, fault, cause):
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(llama_cpp, "LONGEST_SECONDS", 0.2 if fault == "hanging" else 60)
    entry = LlamaCpp(folder, 1, on_gpu=True).time("m.gguf", comparison.TG)
    assert list(entry) == ["failure"] and cause in entry["failure"]


def test_a_build_without_the_gpu_is_refused_and_a_launcher_is_used(folder):
    with pytest.raises(DeviceError, match="sees no GPU"):
        LlamaCpp(folder, 1, on_gpu=True).expect_ready()
    write_program(folder / "run", f'#!/bin/sh\nLAUNCHED=launched DEVICES="CUDA0: Card" exec "{folder}/$@"')
    LlamaCpp(folder, 1, on_gpu=True).expect_ready()
    assert calls_of(folder) == ["- --list-devices", "launched --list-devices"]


def run_beside(programs, out, *words):
    flags = ["--llama-cpp", str(programs), "--out", str(out), "--device", "cpu", "--shrink", "512"]
    return main(["llama_cpp", *flags, "--repetitions", "1", *words])


def test_models_and_parts_of_a_run_share_one_file(folder, models, tmp_path, capsys):
    assert run_beside(folder, tmp_path, "-m", models[0], "-m", models[1], "--only", "pp8") == 0
    assert run_beside(folder, tmp_path, "-m", models[0], "--only", "8 streams") == 0
    content = results.read(tmp_path / "llama_cpp.json")
    rows = content["rows"]
    assert [(row["name"], row["tokens"]) for row in rows] == [
        ("dense, pp8", 8),
        ("moe, pp8", 8),
        ("dense, tg1 @ d1, 8 streams", 8),
    ]
    assert [row["entries"]["llama.cpp"]["us"] for row in rows] == [622, 622, 250_000]
    assert all(row["ratio"] == round(row["entries"]["llama.cpp"]["us"] / row["entries"][OURS]["us"], 4) for row in rows)
    assert {verdict["state"] for verdict in content["verdicts"]} == {"incomplete"}  # they are about other models
    assert content["runs"][-1]["command"].startswith(f"{PROGRAM} llama_cpp --llama-cpp programs --device cpu")
    assert "llama.cpp 32.0 tokens/s (--kv-unified)" in capsys.readouterr().out


@pytest.mark.skipif(shutil.which("llama-batched-bench") is None, reason="needs llama.cpp")
def test_the_real_programs_take_every_setting(models):
    peer = LlamaCpp(Path(shutil.which("llama-batched-bench")).parent, 1, on_gpu=False)
    peer.expect_ready()
    for trial, settings in ((Trial(257, 0, 4), 2), (Trial(0, 2), 1), (Trial(0, 2, 2, 3), 2)):
        times = list(peer.time(models[0], trial)["settings"].values())
        assert len(times) == settings and all(isinstance(time, int | float) and time > 0 for time in times), times


def test_bad_input_is_one_line(folder, models, tmp_path, capsys):
    for words, cause in (
        (["-m", models[0], "-m", models[0]], "would share their rows"),
        (["-m", "random:qwen3-8b"], "needs a GGUF file"),
        (["-m", str(tmp_path / "absent.gguf")], "absent.gguf"),
        (["-m", models[0], "--llama-cpp", str(tmp_path)], "lacks the program llama-bench"),
        (["-m", models[0], "--only", "pp7"], "is in no workload's name"),
        (["-m", models[0], "--repetitions", "0"], "--repetitions must be"),
    ):
        assert run_beside(folder, tmp_path, *words) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert main(["llama_cpp", "-m", models[0]]) == 2 and "needs --llama-cpp" in capsys.readouterr().err


def test_a_file_is_known_by_its_shape_and_type_whatever_its_name(models, monkeypatch):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
    monkeypatch.setitem(shapes.SHAPES, "small", shapes.SHAPES["qwen3-8b"] | sizes | {"vocab_size": 256})
    titles = [Model(name).title for name in (*models, "random:qwen3-8b:q4_k_m")]
    assert titles == ["small Q4_K_M", "moe", DENSE]


@pytest.mark.parametrize("shape", WRITER["SHAPES"])
def test_a_written_file_has_the_shape_that_its_targets_are_about(shape, monkeypatch):
    sizes, file = [], WRITER["RandomFile"]
    monkeypatch.setattr(file, "matrix", lambda self, name, kind, *shape: sizes.append(shape))
    monkeypatch.setattr(file, "floats", lambda self, name, mean, spread, *shape: sizes.append(shape))
    monkeypatch.setattr(file, "ones", lambda self, name, size: sizes.append([size]))
    monkeypatch.setattr(file, "save", lambda self: None)
    WRITER["write"]("unwritten.gguf", *WRITER["SHAPES"][shape])
    assert sum(map(math.prod, sizes)) == parameter_count(shapes.named_shape(shape))


@pytest.mark.parametrize(
    ("title", "trial", "ratio", "missed"),
    [
        (MOE, comparison.TG, 1.3, []),
        (DENSE, comparison.TG, 1.3, [1.6]),
        (MOE, comparison.DEEP_TG, 1.29, [1.3]),
        (MOE, Trial(512, 0, 16_384), 1.99, [2.0]),
        (MOE, comparison.LONG_PP, 2.4, [3.0]),
        (DENSE, comparison.LONG_PP, 2.4, [2.5, 3.0]),
        (DENSE, comparison.EIGHT, 1.39, [1.4]),
        (MOE, comparison.THIRTY_TWO, 1.99, [2.0]),
        (HYBRID, comparison.TG, 1.19, [1.2]),
    ],
)
def test_each_target_is_about_its_own_tests(title, trial, ratio, missed):
    rows = rows_that_meet_all() | {row_name(title, trial): row_with(ratio)}
    assert [each["bound"] for each in comparison.verdicts(rows) if each["state"] != "met"] == missed


def test_too_much_memory_is_a_miss_and_a_failed_peer_is_no_win():
    rows = rows_that_meet_all()
    rows[row_name(HYBRID, comparison.LONG_PP)]["peak_bytes"] = 116
    rows[row_name(MOE, comparison.EIGHT)]["entries"]["llama.cpp"] = {"role": Role.PEER, "failure": "it broke"}
    unmet = [(each["bound"], each["state"]) for each in comparison.verdicts(rows) if each["state"] != "met"]
    assert unmet == [(1.4, "incomplete"), (0.8696, "missed")]


def row_with(ratio):
    entries = {OURS: {"role": Role.OURS, "us": 1.0}, "llama.cpp": {"role": Role.PEER, "us": ratio}}
    return {"entries": entries, "file_bytes": 100, "peak_bytes": 114}


def rows_that_meet_all():
    """One for each workload that the suite lists."""
    models = (Model(f"random:{title.replace(' ', ':')}") for title in (DENSE, MOE, HYBRID))
    return {each.name: row_with(9.0) for model in models for each in comparison.suite(model, None).workloads}
