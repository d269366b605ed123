"""Every kernel compiles for AMD and NVIDIA chips, and is fit to launch there. No GPU is needed."""

import json
from types import SimpleNamespace

import pytest
from processes import output_of, python

from truetile.arch import lookup
from truetile.runtime.compiling import Binary
from truetile.runtime.device import triton_version
from truetile.tools.assembly import faults, waits_first
from truetile.tools.offline import DEFAULT_CHIPS, kernels_in_source

REACHED = """
from truetile.arch import lookup
from truetile.ops.registry import all_cases
from truetile.tools.offline import DEFAULT_CHIPS, kernels_reached
for chip in DEFAULT_CHIPS:
    print(*kernels_reached(all_cases(), lookup(chip)))
"""


@pytest.mark.parametrize("chip", DEFAULT_CHIPS)
def test_every_case_compiles_and_fits(chip):
    finished = python("-m", "truetile.tools.offline", "--arch", chip, "--json")
    reports = [json.loads(line) for line in finished.stdout.splitlines()]
    assert [report for report in reports if report["faults"]] == []
    assert finished.returncode == 0, finished.stderr
    assert reports
    assert all(report["registers"] > 0 and report["shared_bytes"] <= lookup(chip).shared_bytes for report in reports)


def test_every_kernel_is_reached_by_a_case_and_awaits_its_inputs():
    in_source = kernels_in_source()
    assert "truetile.ops.sample.kernels.sample_rows" in in_source
    assert set(output_of("-c", REACHED).split()) == in_source


def test_planted_faults_are_found():
    found = json.loads(output_of("-m", "planted_kernels"))
    assert found["sm_90/sound"] == found["gfx942/sound"] == found["gfx1151/sound"] == ""
    assert "shared memory" in found["sm_90/oversize"]
    assert "shared memory" in found["gfx942/oversize"]
    assert "griddepcontrol.wait" in found["sm_90/loads_early"]
    assert "griddepcontrol.wait" in found["sm_90/waits_on_one_path"]
    if triton_version() == (3, 6):  # by 3.9 the compiler widens the product itself
        assert "v_dot2_bf16_bf16" in found["gfx1151/multiplies_in_bf16"]


def test_a_truncating_multiply_is_a_fault():
    binary = Binary(
        SimpleNamespace(metadata=SimpleNamespace(shared=0), asm={"amdgcn": "v_dot2_bf16_bf16 v1, v1, v2, 0"})
    )
    assert "truncates" in " ".join(faults(binary, lookup("gfx1201")))


@pytest.mark.parametrize(
    ("body", "waits"),
    [
        ("bra.uni $B;|$A:|st.global.b32 [a], b;|ret;|$B:|griddepcontrol.wait;|bra.uni $A;", True),
        ("@p bra $A;|griddepcontrol.wait;|ret;|$A:|barrier.sync 1;|ld.global.b32 a, [b];|ret;", True),
        ("@p ret;|cp.async.cg.shared.global [a], [b], 16;|griddepcontrol.wait;", False),
        ("cp.async.bulk.prefetch.L2.global [a], 64;|griddepcontrol.wait;", True),
        ("// griddepcontrol.wait;|ret;", False),
    ],
)
def test_the_wait_is_sought_along_paths_and_not_down_the_page(body, waits):
    assert waits_first(".entry kernel()\n" + body.replace("|", "\n")) == waits
