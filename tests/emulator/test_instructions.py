"""Single instructions, against answers worked out from their definitions."""

import struct

import numpy as np
import pytest
import torch

from truetile.arch import lookup
from truetile.emulator import EmulationError
from truetile.emulator.instructions import decode
from truetile.emulator.memory import GlobalMemory, OwnedMemory
from truetile.emulator.numbers import fp8_values, to_bits, to_fp8
from truetile.emulator.syntax import SCC, parse
from truetile.emulator.target import target_of
from truetile.emulator.waves import Memories, Waves

CDNA, RDNA = "gfx942", "gfx1151"
LANES = np.arange(64)
INF, NAN = float("inf"), float("nan")


def word(value):
    return struct.unpack("I", struct.pack("f", value))[0] if isinstance(value, float) else value % 2**32


def execute(chip, code, given):
    """Run lines on one wave whose v0 is the lane's number, and return a reader of its registers."""
    target = target_of(lookup(chip))
    memories = Memories(GlobalMemory([]), OwnedMemory("LDS", 1, 4096), OwnedMemory("scratch", target.lanes, 16))
    waves = Waves(np.zeros((1, 1), int), LANES[None, : target.lanes], memories)

    def index(name):
        return SCC if name == "scc" else parse(f"op {name}", target).operands[0].index

    for name, value in ({"v0": LANES[: target.lanes]} | given).items():
        put = waves.set_vector if name[0] == "v" and name[1].isdigit() else waves.set_scalar
        put(index(name), np.array(word(value), np.uint32, ndmin=2))
    with np.errstate(all="ignore"):
        for line in code.split("; "):
            decode(line, target)(waves)
    return lambda name: waves.registers[index(name)][0]


def case(chip, code, **registers):
    """A register named `v1` is given, and one named `v1_` is expected."""
    return pytest.param(chip, code, registers, id=code[:60])


SCALAR = [
    case(CDNA, "s_add_u32 s0, s0, 1; s_addc_u32 s1, s1, 0", s0=-1, s1=4, s0_=0, s1_=5, scc_=0),
    case(CDNA, "s_sub_u32 s0, 0, 1; s_subb_u32 s1, 4, 0", s0_=-1, s1_=3, scc_=0),
    case(CDNA, "s_add_i32 s0, s0, 1", s0=2**31 - 1, s0_=2**31, scc_=1),
    case(CDNA, "s_movk_i32 s0, 0xff80; s_mulk_i32 s0, 0x3", s0_=-384),
    case(CDNA, "s_cmpk_lt_u32 s0, 0x8000; s_cselect_b32 s1, 7, 9; s_cmpk_lt_i32 s0, 0x8000", s0=5, s1_=7, scc_=0),
    case(CDNA, "s_bfe_i32 s1, s0, 0x40004; s_bfe_u32 s2, s0, 0x40004", s0=0x1A0, s1_=-6, s2_=10, scc_=1),
    case(CDNA, "s_ashr_i64 s[0:1], s[0:1], 36", s0=0, s1=-32, s0_=-2, s1_=-1),
    case(CDNA, "s_lshl_b32 s0, 1, 33; s_mul_hi_i32 s1, -2, 3; s_mul_hi_u32 s2, -2, 3", s0_=2, s1_=-1, s2_=2),
    case(CDNA, "s_flbit_i32_b32 s0, 5; s_ff1_i32_b64 s1, 0; s_flbit_i32 s2, -5; s_brev_b32 s3, 6",
         s0_=29, s1_=-1, s2_=29, s3_=0x60000000),
    case(RDNA, "s_and_saveexec_b32 s1, 6; v_mov_b32 v1, 9", v1=0, s1_=-1, scc_=1, v1_=9 * np.isin(LANES, (1, 2))),
    case(RDNA, "s_cvt_f32_u32 s0, -1; s_mul_f32 s0, s0, 0.5; s_cvt_i32_f32 s1, s0", s0_=2.0**31, s1_=2**31 - 1),
]  # fmt: skip

INTEGER = [
    case(CDNA, "v_add_co_u32_e32 v1, vcc, -2, v0", v1_=LANES - 2, vcc_lo_=-4, vcc_hi_=-1),
    case(RDNA, "v_subrev_co_ci_u32_e64 v1, s0, 1, v0, s2", s2=2, s0_=3, v1_=LANES - 1 - (LANES == 1)),
    case(CDNA, "v_sub_u32_e64 v1, v0, 9 clamp", v1_=np.maximum(LANES - 9, 0)),
    case(CDNA, "v_mad_i64_i32 v[2:3], s[0:1], v1, 3, 1", v1=-(2**31), v2_=2**31 + 1, v3_=-2),
    case(CDNA, "v_mul_i32_i24_e32 v2, 2, v1; v_mul_u32_u24_e32 v3, 2, v1", v1=0x7FFFFFFF, v2_=-2, v3_=0x1FFFFFE),
    case(CDNA, "v_perm_b32 v1, s0, v2, s1", s0=0x87654321, v2=0xAABBCCDD, s1=0x0B0C0601, v1_=0xFF0065CC),
    case(CDNA, "v_bfe_i32 v2, v1, 4, 4; v_bfe_u32 v3, v1, 4, 0", v1=0xF0, v2_=-1, v3_=0),
    case(CDNA, "v_alignbit_b32 v1, 1, v1, 4", v1=0x20, v1_=0x10000002),
    case(CDNA, "v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, -1, v1", v1_=LANES),
    case("gfx950", "v_bitop3_b32 v1, v1, v2, v3 bitop3:0x6c", v1=0xF0, v2=0xCC, v3=0xAA, v1_=0x6C),
    case(CDNA, "v_add_u16_e32 v1, 1, v1", v1=0x5FFFF, v1_=0),
    case(RDNA, "v_add_nc_u16 v1.l, v1.l, 1; v_mov_b16_e32 v2.h, v1.h", v1=0x5FFFF, v2=7, v1_=0x50000, v2_=0x50007),
    case(CDNA, "v_add_u32_sdwa v2, sext(v1), v1 dst_sel:WORD_1 dst_unused:UNUSED_PRESERVE src0_sel:BYTE_1 "
         "src1_sel:BYTE_0", v1=0xFE01, v2=0x12345678, v2_=0xFFFF5678),
    case(RDNA, "v_dual_mov_b32 v1, v2 :: v_dual_add_nc_u32 v2, 1, v1", v1=3, v2=8, v1_=8, v2_=4),
    case(RDNA, "v_cmpx_gt_u32_e32 3, v0; v_cmp_ne_u32_e64 s0, 1, v0", exec_lo_=7, s0_=5),
    case("gfx1250", "v_mov_b32_e32 v1 /*v257*/, 4; v_add_nc_u32_e32 v2, v1, v1 /*v257*/", v1=1, v1_=1, v2_=5),
]  # fmt: skip

FLOAT = [
    # The exact sum is 2**-70 under a tie. Rounded to float64 first, it would go up to the even neighbour.
    case(CDNA, "v_fma_f32 v1, v1, v2, v3", v1=1 + 2.0**-23, v2=2.0**-24 - 2.0**-47, v3=1 + 2.0**-23, v1_=1 + 2.0**-23),
    case(CDNA, "v_fma_f32 v1, -|v1|, 2.0, 1.0; v_fmamk_f32 v2, v1, 0x40400000, v1", v1=-3.0, v1_=-5.0, v2_=-20.0),
    case(CDNA, "v_max_f32_e32 v3, v1, v2; v_min_f32_e32 v4, v2, v1", v1=-0.0, v2=0.0, v3_=0.0, v4_=-0.0),
    case(CDNA, "v_max_f32_e32 v2, 1.0, v1; v_cmp_nlt_f32_e32 vcc, v1, v1", v1=NAN, v2_=1.0, vcc_hi_=-1),
    case(CDNA, "v_exp_f32_e32 v1, v1; v_log_f32_e32 v2, 1; v_sin_f32_e32 v3, v3",
         v1=-127.0, v3=2.25, v1_=0.0, v2_=-INF, v3_=1.0),
    case(CDNA, "v_cvt_u32_f32_e32 v2, -1.0; v_cvt_i32_f32_e32 v3, v1; v_rndne_f32_e32 v4, v1",
         v1=-2.5, v2_=0, v3_=-2, v4_=-2.0),
    case(RDNA, "v_cmp_class_f32_e64 s0, v1, 0x10; v_cmp_class_f32_e64 s1, v1, 0x3ef", v1=2**31 + 1, s0_=-1, s1_=0),
    case(CDNA, "v_pk_mul_f32 v[2:3], v[2:3], v[4:5] op_sel:[1,0] op_sel_hi:[0,0] neg_hi:[0,1]",
         v2=2.0, v3=3.0, v4=5.0, v2_=15.0, v3_=-10.0),
    case(RDNA, "v_pk_add_f16 v1, v1, 1.0 op_sel_hi:[1,0]", v1=0x40003C00, v1_=0x42004000),
    case(RDNA, "v_fma_mix_f32 v2, v1, v1, 0.5 op_sel:[1,0,0] op_sel_hi:[1,1,0]", v1=0x40004200, v2_=6.5),
    case(RDNA, "v_dot2_bf16_bf16 v2, v1, v1, 0", v1=0x3FC1, v2=0, v2_=0x4011),  # to nearest it would be 0x4012
    case(CDNA, "v_add_f64 v[2:3], 1.0, 0x40080000; v_cvt_f32_f64_e32 v1, v[2:3]", v1_=4.0),
    case(RDNA, "v_cvt_pk_rtz_f16_f32_e32 v1, v1, v2", v1=1.9999, v2=-1e9, v1_=0xFBFF3FFF),
    case(CDNA, "v_cvt_f32_fp8_e32 v1, 0x40", v1_=1.0),
    case("gfx1201", "v_cvt_f32_fp8_e64 v1, 0x4000 byte_sel:1", v1_=2.0),
]  # fmt: skip

ACROSS_LANES = [
    case(CDNA, "v_mov_b32_dpp v1, v0 row_shr:2 row_mask:0xf bank_mask:0xf",
         v1=99, v1_=np.where(LANES % 16 < 2, 99, LANES - 2)),
    case(CDNA, "v_add_u32_dpp v1, v0, v0 row_shl:8 row_mask:0xf bank_mask:0xf bound_ctrl:1",
         v1_=np.where(LANES % 16 < 8, 2 * LANES + 8, LANES)),
    case(CDNA, "v_mov_b32_dpp v1, v0 row_bcast:15 row_mask:0xa bank_mask:0xf", v1=0, v1_=np.repeat([0, 15, 0, 47], 16)),
    case(CDNA, "v_mov_b32_dpp v1, v0 quad_perm:[2,3,0,1] row_mask:0xf bank_mask:0x1",
         v1=0, v1_=(LANES ^ 2) * (LANES % 16 < 4)),
    case(RDNA, "v_permlanex16_b32 v1, v0, s0, 0xfedcba98 op_sel:[1,0]", s0=0x76543210, v1_=LANES ^ 16),
    case("gfx950", "v_permlane32_swap_b32_e32 v0, v1",
         v1=LANES + 100, v0_=LANES % 32 + 100 * (LANES > 31), v1_=LANES % 32 + 32 + 100 * (LANES > 31)),
    case(CDNA, "ds_bpermute_b32 v1, v1, v0 offset:4", v1=4 * LANES, v1_=(LANES + 1) % 64),
    case(CDNA, "ds_swizzle_b32 v1, v0 offset:swizzle(SWAP,16)", v1_=LANES ^ 16),
    case(RDNA, "s_mov_b32 exec_lo, 24; v_readfirstlane_b32 s0, v0; v_writelane_b32 v0, 50, 9; v_readlane_b32 s1, v0, 9",
         s0_=3, s1_=50),
    case(CDNA, "ds_write2st64_b32 v1, v0, v1 offset1:2; ds_read_b32 v2, v1 offset:512", v1=4 * LANES, v2_=4 * LANES),
    case(RDNA, "ds_store_b32 v1, v2; ds_load_i8 v3, v1 offset:1; ds_load_u16_d16_hi v2, v1",
         v1=8, v2=0x8001, v3_=-128, v2_=0x80018001),
    case(RDNA, "scratch_store_b32 off, v0, off offset:4; scratch_load_b64 v[2:3], off, off", v2_=0x7FC07FC0, v3_=LANES),
]  # fmt: skip


@pytest.mark.parametrize(("chip", "code", "registers"), [*SCALAR, *INTEGER, *FLOAT, *ACROSS_LANES])
def test_known_answers(chip, code, registers):
    read = execute(chip, code, {name: value for name, value in registers.items() if not name.endswith("_")})
    expected = {name[:-1]: value for name, value in registers.items() if name.endswith("_")}
    assert expected
    for name, value in expected.items():
        found = read(name)
        assert found.tolist() == np.broadcast_to(word(value), 64)[: len(found)].tolist(), name


@pytest.mark.parametrize(
    "line",
    [
        "v_sad_u8 v1, v2, v3, v4",
        "v_add_f32_e64 v1, v2, v3 mul:2",
        "v_add_f32_e64 v1, v2, src_shared_base",
        "v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], 0 blgp:1",
        "v_mfma_f32_16x16x4_f16 a[0:15], v[0:1], v[2:3], 0",
        "buffer_load_dword v1, v2, s[0:3], 0 idxen",
        "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 3",
        "s_trap 2",
    ],
)
def test_what_is_not_modelled_is_refused_by_name(line):
    with pytest.raises(EmulationError, match="is not emulated") as caught:
        decode(line, target_of(lookup(CDNA)))
    assert line in str(caught.value)


def test_gfx11_refuses_matrix_operands_that_differ_between_the_halves_of_a_wave():
    with pytest.raises(EmulationError, match="both halves"):
        execute("gfx1100", "v_wmma_f32_16x16x16_f16 v[16:23], v[0:7], v[8:15], 0", {})


@pytest.mark.parametrize(
    ("kind", "fnuz", "dtype"),
    [
        ("fp8", False, torch.float8_e4m3fn),
        ("bf8", False, torch.float8_e5m2),
        ("fp8", True, torch.float8_e4m3fnuz),
        ("bf8", True, torch.float8_e5m2fnuz),
    ],
)
def test_fp8_is_torchs(kind, fnuz, dtype):
    np.testing.assert_array_equal(fp8_values(kind, fnuz), torch.arange(256, dtype=torch.uint8).view(dtype).float())
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values, largest = halves[halves.abs() <= torch.finfo(dtype).max], torch.finfo(dtype).max
    np.testing.assert_array_equal(to_fp8(values.numpy(), kind, fnuz, False), values.to(dtype).view(torch.uint8))
    held, overflowed = (fp8_values(kind, fnuz)[to_fp8(np.array([1e9]), kind, fnuz, each)] for each in (True, False))
    assert held == largest and not np.isfinite(overflowed)


def test_bf16_rounds_as_torch_does():
    words = np.arange(0x7F80, dtype=np.uint32)[:, None] << 16 | np.array([0x7FFF, 0x8000, 0x8001], np.uint32)
    values = words.view(np.float32)
    np.testing.assert_array_equal(to_bits(values, "bf16"), torch.tensor(values).bfloat16().view(torch.int16))


def test_constants_that_python_holds_equal_keep_their_own_bits():
    read = execute(RDNA, "s_mov_b32 s0, 1; s_mov_b32 s1, 1.0; s_mov_b32 s2, 0.0; s_mov_b32 s3, -0.0", {})
    assert [read(f"s{number}")[0] for number in range(4)] == [1, word(1.0), 0, 2**31]
