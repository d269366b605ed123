"""Small programs in assembly: branches, barriers, and the bounds of each memory."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from truetile.arch import lookup
from truetile.emulator import EmulationError, emulating, schedule
from truetile.emulator.dispatch import dispatch
from truetile.emulator.memory import POISON, GlobalMemory
from truetile.emulator.target import target_of
from truetile.errors import DeviceError, UnsupportedError
from truetile.runtime.device import INTERPRETING

ARCH = lookup("gfx1100")

# s2 is the program, s[4:5] and s[6:7] are the tensors, and v1 is the thread's offset in a tensor of int32.
PROLOGUE = "s_load_b128 s[4:7], s[0:1], 0x0; v_lshl_add_u32 v1, s2, 6, v0; v_lshlrev_b32 v1, 2, v1"
DESCRIPTOR = """
.amdhsa_kernel planted
.amdhsa_group_segment_fixed_size 0
.amdhsa_private_segment_fixed_size 8
.amdhsa_kernarg_size 16
.amdhsa_user_sgpr_count 2
.amdhsa_user_sgpr_kernarg_segment_ptr 1
.amdhsa_system_sgpr_workgroup_id_x 1
.amdhsa_system_sgpr_workgroup_id_y 0
.amdhsa_system_sgpr_workgroup_id_z 0
"""


def run(code, programs=1, *, in_step=False, shared_bytes=256):
    """Run programs of two waves, and return the first of their two tensors."""
    tensors = torch.zeros(programs, 64, dtype=torch.int32), torch.full((1,), 77, dtype=torch.int32)
    packet = SimpleNamespace(
        name="planted",
        assembly=f"{PROLOGUE}; {code}; s_endpgm".replace("; ", "\n") + DESCRIPTOR,
        programs=programs,
        warps=2,
        shared_bytes=shared_bytes,
        arguments=struct.pack("PP", *(tensor.data_ptr() for tensor in tensors)),
        tensors=tensors,
    )
    dispatch(packet, ARCH, target_of(ARCH), in_step)
    return tensors[0]


@pytest.mark.parametrize("in_step", [False, True])
def test_programs_that_loop_unequally_or_leave_early_each_get_their_own_answer(in_step):
    """Program p passes its threads' numbers round by one, p % 5 times. There are more programs than run at once."""
    found = run(
        "s_mul_hi_u32 s3, s2, 0x33333334; s_mul_i32 s3, s3, 5; s_sub_u32 s3, s2, s3; s_cmp_eq_u32 s3, 0; "
        "s_cbranch_scc1 .end; v_lshlrev_b32 v2, 2, v0; v_add_nc_u32 v3, 4, v2; v_and_b32 v3, 0xff, v3; "
        ".loop:; ds_store_b32 v2, v0; s_barrier; ds_load_b32 v0, v3; s_barrier; "
        "s_sub_u32 s3, s3, 1; s_cmp_lg_u32 s3, 0; s_cbranch_scc1 .loop; global_store_b32 v1, v0, s[4:5]; .end:",
        300,
        in_step=in_step,
    )
    turns = torch.arange(300)[:, None] % 5
    assert torch.equal(found, (torch.arange(64) + turns) % 64 * (turns > 0))


@pytest.mark.parametrize(
    "get, add, carry, jump",
    [
        ("s_getpc_b64", "s_add_u32", "s_addc_u32", "s_setpc_b64"),
        ("s_get_pc_i64", "s_add_co_u32", "s_add_co_ci_u32", "s_set_pc_i64"),
    ],
)
def test_a_far_jump_reaches_its_label(get, add, carry, jump):
    found = run(
        f"{get} s[8:9]; .Lpost_getpc0:; {add} s8, s8, (.far-.Lpost_getpc0)&4294967295; "
        f"{carry} s9, s9, (.far-.Lpost_getpc0)>>32; {jump} s[8:9]; "
        "v_mov_b32 v0, 0; .far:; global_store_b32 v1, v0, s[4:5]"
    )
    assert found.tolist() == [list(range(64))]


def test_a_missing_barrier_shows_unless_the_waves_run_in_step():
    code = (
        "v_lshlrev_b32 v2, 2, v0; ds_store_b32 v2, v0; {}; "
        "v_xor_b32 v2, 0x80, v2; ds_load_b32 v0, v2; global_store_b32 v1, v0, s[4:5]"
    )
    swapped = [thread ^ 32 for thread in range(64)]
    assert run(code.format("s_barrier"))[0].tolist() == swapped
    assert run(code.format("s_nop 0"))[0].tolist() == [POISON] * 32 + swapped[32:]
    assert run(code.format("s_nop 0"), in_step=True)[0].tolist() == swapped


def test_each_lane_of_an_atomic_sees_the_ones_before():
    code = "v_mov_b32 v2, 0; v_mov_b32 v3, 2; global_atomic_add_u32 v3, v2, v3, s[6:7] glc"
    assert sorted(run(f"{code}; global_store_b32 v1, v3, s[4:5]", 3).flatten().tolist()) == list(range(77, 461, 2))


def test_a_buffer_reads_zero_and_drops_stores_past_its_length():
    found = run(
        "s_mov_b64 s[8:9], s[6:7]; s_mov_b64 s[10:11], 4; s_mov_b64 s[6:7], 12; "
        "buffer_load_b32 v2, v1, s[8:11], 0 offen; v_add_nc_u32 v2, 1, v2; buffer_store_b32 v2, v1, s[4:7], 0 offen"
    )
    assert found[0].tolist() == [78, 1, 1] + [0] * 61


def test_lanes_may_point_into_different_tensors():
    found = run(
        "v_cmp_eq_u32 vcc_lo, 5, v0; v_mov_b32 v2, s6; v_mov_b32 v3, s7; v_cndmask_b32 v2, s4, v2; "
        "v_cndmask_b32 v3, s5, v3; global_load_b32 v2, v[2:3], off; global_store_b32 v1, v2, s[4:5]"
    )
    assert found[0].tolist() == [77 * (thread == 5) for thread in range(64)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("global_store_b32 v1, v0, s[4:5] offset:1", "writes 4 bytes outside .* at byte 253 of a tensor of 256"),
        ("global_load_b32 v1, v1, s[4:5] offset:-4", "reads 4 bytes outside the launch's tensors"),
        ("global_load_b32 v1, v[8:9], off", "reads 4 bytes outside the launch's tensors"),
        ("s_load_b64 s[8:9], s[6:7], 0x0", "reads 8 bytes outside"),
        ("s_load_b32 s8, s[4:5], 0x2", "misaligned"),
        ("ds_store_b64 v1, v[0:1]", "8 bytes at byte 252 of LDS, which has 256"),
        ("scratch_load_b32 v1, off, off offset:8", "at byte 8 of scratch, which has 8"),
        ("s_branch .past; s_endpgm; v_sad_u8 v1, v1, v1, v1; .past:", "`v_sad_u8 v1, v1, v1, v1` is not emulated"),
        (".again:; s_branch .again", "has not ended"),
    ],
)
def test_a_program_that_goes_astray_is_stopped(code, message, monkeypatch):
    monkeypatch.setattr(schedule, "MOST_STEPS", 100)
    with pytest.raises(EmulationError, match=f"^planted on gfx1100: .*{message}"):
        run(code)


def test_a_disabled_lane_may_point_anywhere():
    found = run("v_cmpx_gt_u32 63, v0; ds_store_b64 v1, v[0:1]; global_store_b32 v1, v0, s[4:5] offset:4")
    assert found[0].tolist() == [0, *range(63)]


def test_a_storage_within_another_hides_none_of_it():
    words = np.arange(8, dtype=np.uint32)
    memory = GlobalMemory([(words.ctypes.data, 32), (words.ctypes.data + 4, 4)])
    assert memory.read(words.ctypes.data + np.array([4, 28]), 4).tolist() == [1, 7]


def test_more_lds_than_the_chip_has_is_refused():
    with pytest.raises(EmulationError, match="needs 65540 bytes of LDS"):
        run("s_nop 0", shared_bytes=2**16 + 4)


@pytest.mark.parametrize("chip", ["sm_90", "gfx1103"])
def test_only_the_listed_amd_chips_are_emulated(chip):
    with pytest.raises(UnsupportedError, match="choose one of gfx90a"), emulating(lookup(chip)):
        pass


@pytest.mark.skipif(not INTERPRETING, reason="a GPU runs the tests")
def test_the_interpreter_cannot_emulate():
    with pytest.raises(DeviceError, match="unset it"), emulating(ARCH):
        pass
