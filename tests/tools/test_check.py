"""The parts of `check` that need no compiler: the guards, the reading of assembly, the verdict and the refusals."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from truetile import cli
from truetile.arch import lookup
from truetile.formats.dense import Strided
from truetile.ops.case import Trial
from truetile.runtime import device as devices
from truetile.runtime import launch as launching
from truetile.runtime.compiling import Binary
from truetile.tools.check import run, site
from truetile.tools.check.assembly import disagreements, faults
from truetile.tools.check.barriers import abandons_barrier
from truetile.tools.check.controls import controls_for, doubling
from truetile.tools.check.gates import Gate, run_gates
from truetile.tools.check.guards import Guard
from truetile.tools.check.loops import spills_in_main_loop
from truetile.tools.check.waits import leaves_operands_in_flight, waits_first

RUN_CONTROLS = [control for control in controls_for(lookup("sm_90")) if control.gate is not Gate.FITS]


def test_the_sound_twin_of_the_controls_passes(device):
    assert not any(run_gates(doubling("", device, devices.arch_of(device)), repeats=1).values())


@pytest.mark.parametrize("control", RUN_CONTROLS, ids=lambda control: control.name)
def test_a_control_turns_its_gate_red(control, device):
    found = run_gates(control.build(device, devices.arch_of(device)))
    assert any(control.words in fault for fault in found[control.gate])
    if control.gate is Gate.BITS:
        assert not found[Gate.RIGHT] and not found[Gate.MEMORY]


def guarded(kernel, *arguments):
    """The faults of a Python function that stands in for a kernel."""
    guard = Guard()
    guard.run(lambda: launching._watcher.get()(SimpleNamespace(fn=kernel), arguments, kernel), 0xFF)
    return guard.faults


@pytest.mark.parametrize("offset", [-1, 8, 1000])
def test_a_write_beyond_a_storage_is_seen_and_lands_nowhere(offset):
    out = torch.zeros(8)
    assert guarded(lambda out: out.as_strided((), (), out.storage_offset() + offset).fill_(1), out)
    assert not out.any()


def test_tensors_in_tuples_and_descriptors_move_together_and_their_writes_come_back():
    whole = torch.arange(64.0).view(4, 16)
    left, right = whole[:, :4], whole[:, 8:12]

    def kernel(source, tiles, broadcast):
        assert source.base.data_ptr() != left.data_ptr() and tiles.base.data_ptr() - source.base.data_ptr() == 32
        assert source.base.as_strided((4,), (1,), source.base.storage_offset() + 4).isnan().all()
        tiles.base.copy_(source.base + broadcast)

    arguments = Strided(left, 16, 1), TensorDescriptor.from_tensor(right, [4, 4]), torch.ones(1).expand(4, 4)
    assert guarded(kernel, *arguments) == []
    assert torch.equal(right, left + 1) and whole[3, 15] == 63


@pytest.mark.parametrize(
    ("code", "spills"),
    [
        ("scratch_store_b32|.LBB0_1:|v_wmma|scratch_load_b32|s_cbranch_scc1 .LBB0_1|scratch_load_b32|s_endpgm", 1),
        (".LBB0_1:|v_mfma|buffer_load_dword ; 4-byte Folded Reload|buffer_load_dword|s_branch .LBB0_1|s_endpgm", 1),
        (".LBB0_1:|v_wmma|s_cbranch_scc0 .LBB0_2|scratch_load_b32|.LBB0_2:|s_cbranch_scc1 .LBB0_1|s_endpgm", 0),
        ("s_nop|.LBB0_1:|scratch_load|v_wmma|.LBB0_2:|v_wmma|s_cbranch_scc1 .LBB0_2|s_branch .LBB0_1|s_endpgm", 0),
        (".LBB0_1:|v_fma_f32|scratch_load|.LBB0_2:|s_cbranch_execnz .LBB0_2|s_cbranch_scc1 .LBB0_1|s_endpgm", 1),
        ("scratch_store_b32|v_wmma|scratch_load_b32|s_endpgm", 0),
        (".L_x_1:|/*0010*/ @P1 LDL R1, [R1] ;|/*0020*/ HMMA.16816 ;|STL.64 [R1], R2 ;|@P0 BRA `(.L_x_1) ;|EXIT ;", 2),
    ],
)
def test_a_spill_counts_if_every_step_of_the_main_loop_pays_for_it(code, spills):
    assert spills_in_main_loop(code.replace("|", "\n")) == spills


def binary_of(assembly, width=4):
    graph = f"%1 = tt.dot %a, %b : tensor<16x16xbf16, #ttg.dot_op<{{kWidth = {width}}}>>"
    return Binary(SimpleNamespace(metadata=SimpleNamespace(shared=0), asm={"amdgcn": assembly, "ttgir": graph}))


@pytest.mark.parametrize(
    ("chip", "instruction", "words"),
    [
        ("gfx942", "v_mfma_f32_16x16x16_bf16", None),
        ("gfx942", "v_mfma_f32_32x32x8_bf16", "unexpected"),
        ("gfx942", "v_mfma_f32_16x16x8_xf32", "unexpected"),
        ("gfx1151", "v_wmma_bf16_16x16x16_bf16", "unexpected"),
        ("gfx1151", "v_fma_f32", "no matrix instruction"),
        ("gfx1030", "v_fma_f32", None),
    ],
)
def test_the_matrix_instruction_is_the_one_that_the_numerics_expect(chip, instruction, words):
    found = list(faults(binary_of(instruction), lookup(chip)))
    assert [words in fault for fault in found] == ([] if words is None else [True])


def test_plans_must_agree_on_the_instruction_and_the_packing():
    usual, arch = binary_of("v_mfma_f32_16x16x16_bf16"), lookup("gfx950")
    assert not any(disagreements([usual, usual], arch))
    assert any(disagreements([usual, binary_of("v_mfma_f32_16x16x16_bf16", 8)], arch))
    assert any(disagreements([usual, binary_of("v_mfma_f32_16x16x32_bf16")], arch))


@pytest.mark.parametrize(
    ("body", "waits"),
    [
        ("bra.uni $B;|$A:|st.global.b32 [a], b;|ret;|$B:|griddepcontrol.wait;|bra.uni $A;", True),
        ("@p bra $A;|griddepcontrol.wait;|ret;|$A:|barrier.sync 1;|ld.global.b32 a, [b];|ret;", True),
        ("@p ret;|cp.async.cg.shared.global [a], [b], 16;|griddepcontrol.wait;", False),
        ("cp.async.bulk.prefetch.L2.global [a], 64;|griddepcontrol.wait;", True),
        ("ld.global.cv.b32 a, [b];|prefetch.global.L2 [a];|griddepcontrol.wait;", False),
        ("ld.global.cg.b32 a, [b];|griddepcontrol.wait;", False),
        ("// griddepcontrol.wait;|ret;", False),
    ],
)
def test_the_wait_is_sought_along_paths_and_not_down_the_page(body, waits):
    assert waits_first(".entry kernel()\n" + body.replace("|", "\n")) == waits


@pytest.mark.parametrize(
    ("body", "in_flight"),
    [
        ("$A:|wgmma.mma_async.sync {d}, {a}, b;|wgmma.wait_group.sync.aligned 7;|@p bra $A;|ret;", True),
        ("$A:|wgmma.mma_async.sync {d}, {a}, b;|@q bra $A;|wgmma.wait_group.sync.aligned 0;|@p bra $A;|ret;", True),
        ("$A:|wgmma.mma_async.sync {d}, {a}, b;|wgmma.wait_group.sync.aligned 0;|@p bra $A;|ret;", False),
        ("$A:|wgmma.mma_async.sync {d}, a, b;|wgmma.wait_group.sync.aligned 1;|@p bra $A;|ret;", False),
    ],
)
def test_a_wgmma_on_registers_must_end_before_its_loop_repeats(body, in_flight):
    assert leaves_operands_in_flight(".entry kernel()\n" + body.replace("|", "\n")) == in_flight


@pytest.mark.parametrize(
    ("rest", "abandoned"),
    [
        ("", True),
        ("%2 = ttg.memdesc_index %turns[%c0]|ttng.inval_barrier %2", False),
        ("ttg.warp_specialize(%full, %turns)|default {|}|partition0(%arg0, %arg1)", False),
        ("ttg.warp_specialize(%full)|default {|ttng.wait_barrier %1, %c0|}|partition0(%arg0)", False),
        ("ttg.warp_specialize(%full)|default {|}|partition0(%turns) {|ttng.wait_barrier %1, %c0", True),
        ("ttng.wait_barrier %1, %c0|ttg.warp_specialize(%turns_0)|default {|}|partition0(%arg0)", True),
    ],
)
def test_a_barrier_must_keep_its_memory(rest, abandoned):
    made = "%turns = ttg.local_alloc|%1 = ttg.memdesc_index %turns[%c0]|ttng.init_barrier %1, 1 : !ttg.memdesc|"
    assert abandons_barrier((made + rest).replace("|", "\n")) == abandoned


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(site, "INTERPRETING", False)
    devices._as_triton_sees.cache_clear()
    yield
    devices._as_triton_sees.cache_clear()


@pytest.mark.parametrize(
    ("arguments", "triton", "words"),
    [
        ("ropes --arch gfx1151", (3, 9), "use one of attention, delta_net, embed"),
        ("rope --arch gfx1", (3, 9), "use one of gfx90a"),
        ("rope --arch gfx1030", (3, 9), "Triton 3.6 to 3.8"),
        ("rope --arch gfx1250", (3, 7), "Triton 3.8 or later"),
        ("rope --arch gfx1151", None, "none is installed"),
        ("rope --arch gfx1151 --receipt no/such/folder", (3, 9), "cannot be written"),
        ("rope --arch gfx1151 --receipt .", (3, 9), "cannot be written"),
        ("rope", (3, 9), "--arch gfx1151"),
    ],
)
def test_a_refusal_is_one_line(arguments, triton, words, compiled, monkeypatch, capsys):
    monkeypatch.setattr(devices, "triton_version", lambda: triton)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.run(["check", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and words in err


@pytest.mark.parametrize("trouble", [None, "wrong answer", "crash", "missed control"])
def test_any_failure_or_missed_control_fails_the_run(trouble, compiled, monkeypatch, capsys, tmp_path):
    """The trials here launch nothing, so nothing needs compiling."""

    def answer():
        if trouble == "crash":
            raise OSError("cannot open '/home/someone/.triton/x' or ~/someone")
        return [torch.ones(1)]

    def trial(expected):
        return Trial(answer, lambda: [torch.full((1,), expected)], 0)

    control = replace(RUN_CONTROLS[0], build=lambda *_: trial(1 if trouble == "missed control" else 2))
    case = SimpleNamespace(build=lambda _: trial(2 if trouble == "wrong answer" else 1), aligned=True)
    monkeypatch.setattr("truetile.ops.registry.select_cases", lambda _: {"op/case": case})
    monkeypatch.setattr("truetile.runtime.compiling.INTERPRETING", False)
    monkeypatch.setattr(run, "controls_for", lambda _: [control])
    file = tmp_path / "receipt.json"
    assert cli.run(["check", "--arch", "gfx1151", "--receipt", str(file)]) == (trouble is not None)
    assert capsys.readouterr().out.splitlines()[-1].startswith("SUMMARY FAIL" if trouble else "SUMMARY PASS")
    summary = json.loads(file.read_text())["summary"]
    assert summary["failed"] == (trouble in ("wrong answer", "crash"))
    assert summary["controls_caught"] == (trouble in (None, "wrong answer"))
    assert "someone" not in file.read_text()
