"""Every kernel is registered and fits its chip, and `check` says so. No GPU is needed."""

import json
from pathlib import Path

import pytest
from processes import output_of, python
from registered_kernels import kernels_in_source

import truetile
from truetile.runtime.device import triton_version

PACKAGE = Path(truetile.__file__).parent
NEWEST = triton_version() >= (3, 9)

REACHED = """
from registered_kernels import kernels_reached
from truetile.arch import lookup
from truetile.ops.registry import all_cases
for chip in ("gfx1151", "sm_90"):
    print(*kernels_reached(all_cases().values(), lookup(chip)))
"""
SHORT_QUERIES = """
import sys, torch, truetile
from truetile.arch import lookup
from truetile.runtime.compiling import compiling_for
q, k = torch.zeros(1, 8, 1, 32).bfloat16(), torch.zeros(1, 256, 1, 32).bfloat16()
with compiling_for(lookup(sys.argv[1])) as binaries:
    truetile.attention(q, k, k)
print(binaries[0].assembly)
"""
LONG_PROMPT = """
import torch, truetile
from truetile.arch import lookup
from truetile.formats.synthetic import random_weight
from truetile.runtime.compiling import compiling_for
from truetile.tools.check.assembly import delays, faults, usage
arch = lookup("sm_90")
def operands(rows, columns, depth):
    weight = random_weight("Q4_K", 16, depth, torch.bfloat16, torch.device("cpu"))
    weight.shape, weight.words = (columns, depth), weight.words.new_empty(weight.format.layout.shape(columns, depth))
    return torch.empty(rows, depth, dtype=torch.bfloat16), weight
with compiling_for(arch) as binaries:
    x, weight = operands(512, 12288, 256)
    truetile.gate_up(x, weight, weight)
    for sizes in ((512, 6144, 4096), (128, 4096, 4096), (2048, 4096, 4096)):
        truetile.linear(*operands(*sizes))
    truetile.linear(*operands(*sizes), out_dtype=torch.float32)
for each in binaries:
    print(each.name, *faults(each, arch), *delays(each, arch, usage(each, arch), True))
"""
KEYS = """
import sys
from truetile.ops.attention.hopper.kernel import attend_scheduled
from truetile.ops.attention.kernels import attend
print(sorted(kernel.cache_key for kernel in (attend, attend_scheduled)[:: int(sys.argv[1])]))
"""
# All of Hopper, whose Gluon kernels nothing else compiles. Elsewhere, each op or the cases nearest to spilling.
SUBSET = {
    "sm_90": "",
    "sm_86": "attention/ragged attention/paged-mixed linear/unaligned norm/residual-three",
    "gfx1151": "attention/paged-prefill-256 attention/paged-window embed gate/heads linear/packed_split "
    "moe/one_token_packed norm/residual rope/cache-qk sample/mixed",
    "gfx942": "attention/paged-decode-512 linear/prefill moe/routed norm/residual-three",
}


def test_every_kernel_is_reached_by_a_case():
    ours = {name for name in kernels_in_source(PACKAGE) if not name.startswith("truetile.tools.check.planted.")}
    assert "truetile.ops.sample.kernels.sample_rows" in ours
    assert set(output_of("-c", REACHED).split()) == ours


def test_a_kernel_has_one_key_on_disk_whatever_ran_before_it():
    assert output_of("-c", KEYS, 1) == output_of("-c", KEYS, -1)


def test_a_kernel_is_found_by_its_launch_or_by_its_wait(tmp_path):
    (tmp_path / "one.py").write_text(
        "@triton.jit\ndef waits(): await_inputs()\n@gluon.jit()\ndef runs(): helps()\n"
        "@triton.jit\ndef helps(): await_inputs()"
    )
    (tmp_path / "two.py").write_text("def runs(): launch(one.runs, 1)")
    assert kernels_in_source(tmp_path) == {f"{tmp_path.name}.one.waits", f"{tmp_path.name}.one.runs"}


@pytest.mark.long
@pytest.mark.parametrize("chip", SUBSET)
def test_default_plans_pass_and_every_control_is_caught(chip, tmp_path):
    ops, file = SUBSET[chip].split(), tmp_path / "receipt.json"
    finished = python("-m", "truetile", "check", *ops, "--arch", chip, "--plans", 0, "--json", "--receipt", file)
    receipt = json.loads(finished.stdout)
    summary, gates = receipt["summary"], 4 if chip.startswith("gfx") else 1
    failed = {result["case"] for result in receipt["results"] if any(result["faults"].values())}
    assert not failed, finished.stderr
    assert summary["passed"] == gates * len(receipt["results"]) > 0
    assert summary["controls_caught"] == summary["controls"], finished.stderr
    assert len({control["gate"] for control in receipt["controls"]}) == gates
    assert summary["executed_on"] == ("emulator" if gates == 4 else "none")
    assert finished.returncode == 0
    assert f"SUMMARY PASS arch={chip}" in finished.stderr
    assert json.loads(file.read_text()) == receipt and receipt["format"] == 1


@pytest.mark.skipif(triton_version() >= (3, 7), reason="Triton 3.6 leaves these the fewest registers")
@pytest.mark.parametrize(
    ("chip", "case", "kernel"),
    [
        ("sm_86", "attention/paged-decode-512", "attend"),
        ("sm_100", "attention/paged-fp8", "attend"),
        ("sm_120", "norm/residual-three-chunks", "rms_norm_kernel"),
    ],
)
def test_the_tightest_tiles_fit_on_the_oldest_triton(chip, case, kernel):
    finished = python("-m", "truetile.tools.offline", case, "--arch", chip)
    assert finished.returncode == 0 and f" {kernel} " in finished.stdout, finished.stdout + finished.stderr


def test_a_prompts_matmuls_in_q4_k_fit_hopper_and_do_not_spill():
    kernels = ["matmul_scheduled"] * 3 + ["fold_partials", "unpack_tiles"] + ["matmul_segmented"] * 2
    assert output_of("-c", LONG_PROMPT).splitlines() == kernels


def test_the_offline_tool_reports_each_binary():
    lines = output_of("-m", "truetile.tools.offline", "embed/bf16", "--arch", "gfx1151", "--json").splitlines()
    (report,) = map(json.loads, lines)
    assert report["kernel"] == "embed_rows" and report["registers"] > 0 and report["faults"] == []


@pytest.mark.skipif(not NEWEST, reason="gfx1250 needs a newer Triton")
def test_gfx1250_attends_with_the_copy_engine_and_wmma():
    assembly = output_of("-c", SHORT_QUERIES, "gfx1250")
    assert "tensor_load_to_lds" in assembly and "v_wmma_f32_16x16x32_bf16" in assembly


def test_short_queries_carry_the_streaming_hint():
    loads = [line.split() for line in output_of("-c", SHORT_QUERIES, "gfx942").splitlines() if "_load_dwordx4" in line]
    assert any("nt" in load for load in loads)


@pytest.mark.gpu
def test_check_runs_on_the_gpu():
    receipt = json.loads(output_of("-m", "truetile", "check", "embed", "--json"))
    assert receipt["summary"]["executed_on"] == "gpu" and receipt["card"]
