"""The scalar unit's integer instructions. Its floats go through the vector unit's."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from truetile.emulator.instructions.functions import (
    BITWISE,
    COMPARISONS,
    field_of,
    leading_zeros,
    reversed_bits,
    trailing_zeros,
)
from truetile.emulator.instructions.table import builds, one_of
from truetile.emulator.memory import Array
from truetile.emulator.numbers import TYPES, sign_extended, width
from truetile.emulator.operands import applying, bits_of, lanewise, set_value, sources, value_of
from truetile.emulator.syntax import EXEC, MODE, SCC, Instruction, Operand
from truetile.emulator.waves import Step, Waves

_SCC = Operand(SCC)
_HARDWARE_FIELD = re.compile(r"\(HW_REG_(?:WAVE_)?(\w+), (\d+), (\d+)\)")
_MODE_BITS = 1 << 23 | 1 << 25  # conversions saturate; and how a faulting load is replayed, which changes no value


def _flagged(instruction: Instruction, function: Callable[..., tuple[Array, Array]], kind: str, *kinds: str) -> Step:
    """As `lanewise`, for a function that also gives SCC."""
    write, reads = set_value(instruction.operands[0], kind), sources(instruction, kinds)

    def step(waves: Waves) -> None:
        value, flag = function(*[read(waves) for read in reads])
        write(waves, value)
        waves.set_scalar(SCC, flag.astype(np.uint32))

    return step


def _noting_nonzero(instruction: Instruction, function: Callable[..., Array], kind: str, *kinds: str) -> Step:
    return _flagged(instruction, lambda *values: (value := function(*values), value != 0), kind, *kinds)


def _with(instruction: Instruction, *operands: Operand) -> Instruction:
    return replace(instruction, operands=list(operands))


def _short(operand: Operand, kind: str) -> Operand:
    """A constant of 16 bits, extended as its type is."""
    value = int(operand.constant) & 0xFFFF
    return Operand(constant=value - (value >> 15 << 16) * (kind == "i32"))


@builds(r"s_(mov|add|mul)k(?:_co)?_i32")
def _with_short_constant(instruction: Instruction, name: str) -> Step:
    register, constant = instruction.operands[0], _short(instruction.operands[1], "i32")
    if name == "mov":
        return lanewise(_with(instruction, register, constant), lambda a: a, "b32")
    whole = _with(instruction, register, register, constant)
    return _add(whole, "add", None, "i32") if name == "add" else lanewise(whole, np.multiply, "i32")


@builds(r"s_(add|sub)(c|b|_co_ci)?(?:_co)?_([iu]32)")
def _add(instruction: Instruction, name: str, carries: str | None, kind: str) -> Step:
    def function(a: Array, b: Array, carry: Array | int = 0) -> tuple[Array, Array]:
        exact = a.astype(np.int64) + b + carry if name == "add" else a.astype(np.int64) - b - carry
        wrapped = exact.astype(TYPES[kind])
        return wrapped, wrapped != exact

    operands = instruction.operands + [_SCC] * bool(carries)
    return _flagged(_with(instruction, *operands), function, kind, *[kind] * (len(operands) - 1))


@builds(r"s_lshl([1-4])_add_u32")
def _shift_and_add(instruction: Instruction, by: str) -> Step:
    def function(a: Array, b: Array) -> tuple[Array, Array]:
        exact = (a.astype(np.int64) << int(by)) + b
        return exact, exact >= 2**32

    return _flagged(instruction, function, "u32", "u32", "u32")


_PLAIN: dict[str, tuple[Callable[..., Array], str]] = {  # these leave SCC alone
    "mov_b32": (lambda a: a, "b32"),
    "mov_b64": (lambda a: a, "b64"),
    "mul_i32": (np.multiply, "i32"),
    "mul_u64": (np.multiply, "u64"),
    "add_u64": (np.add, "u64"),
    "sub_u64": (np.subtract, "u64"),
    "mul_hi_u32": (lambda a, b: a.astype(np.uint64) * b >> 32, "u32"),
    "mul_hi_i32": (lambda a, b: a.astype(np.int64) * b >> 32, "i32"),
    "sext_i32_i8": (lambda a: sign_extended(a, 8), "b32"),
    "sext_i32_i16": (lambda a: sign_extended(a, 16), "b32"),
    "brev_b32": (reversed_bits, "b32"),
    "bfm_b32": (lambda size, start: (1 << (size & 31)) - 1 << (start & 31), "b32"),
    "pack_ll_b32_b16": (lambda a, b: a & 0xFFFF | b << 16, "b32"),
    "pack_lh_b32_b16": (lambda a, b: a & 0xFFFF | b & 0xFFFF0000, "b32"),
    "pack_hl_b32_b16": (lambda a, b: a >> 16 | b << 16, "b32"),
    "pack_hh_b32_b16": (lambda a, b: a >> 16 | b & 0xFFFF0000, "b32"),
}


@builds(f"s_{one_of(_PLAIN)}")
def _plain(instruction: Instruction, name: str) -> Step:
    return lanewise(instruction, *_PLAIN[name])


@builds(r"s_(flbit|clz|ff1|ctz)_i32_[bu](32|64)")
def _find_bit(instruction: Instruction, name: str, size: str) -> Step:
    return lanewise(instruction, leading_zeros if name in ("flbit", "clz") else trailing_zeros, "i32", f"b{size}")


@builds(r"s_(?:flbit|cls)_i32(_i64)?")
def _count_sign_bits(instruction: Instruction, wide: str | None) -> Step:
    return lanewise(instruction, leading_zeros, "i32", "i64" if wide else "i32")


@builds(r"s_bcnt1_i32_(b32|b64)")
def _count_bits(instruction: Instruction, kind: str) -> Step:
    return _noting_nonzero(instruction, np.bitwise_count, "u32", kind)


@builds(f"s_{one_of(BITWISE)}_(b32|b64)")
def _bitwise(instruction: Instruction, name: str, kind: str) -> Step:
    return _noting_nonzero(instruction, BITWISE[name], kind, *[kind] * (len(instruction.operands) - 1))


@builds(f"s_{one_of(BITWISE)}_saveexec_(b32|b64)")
def _save_exec(instruction: Instruction, name: str, kind: str) -> Step:
    (saved, source), mask = instruction.operands, instruction.mask(EXEC)
    change = _bitwise(_with(instruction, mask, source, mask), name, kind)
    read, write = bits_of(mask, kind), set_value(saved, kind)

    def step(waves: Waves) -> None:
        before = read(waves)
        change(waves)
        write(waves, before)

    return step


@builds(r"s_(lshl|lshr|ashr)_([bi](?:32|64))")
def _shift(instruction: Instruction, name: str, kind: str) -> Step:
    shift, most = np.left_shift if name == "lshl" else np.right_shift, width(kind) - 1
    return _noting_nonzero(instruction, lambda a, by: shift(a, (by & most).astype(a.dtype)), kind, kind, "u32")


@builds(r"s_bfe_([iu](?:32|64))")
def _extract(instruction: Instruction, kind: str) -> Step:
    return _noting_nonzero(instruction, lambda a, b: field_of(a, b & width(kind) - 1, b >> 16 & 127), kind, kind, "u32")


@builds(r"s_abs_i32")
def _absolute(instruction: Instruction) -> Step:
    return _noting_nonzero(instruction, np.abs, "i32", "i32")


@builds(r"s_(min|max)_([iu]32)")
def _extreme(instruction: Instruction, name: str, kind: str) -> Step:
    pick, wins = (np.minimum, np.less) if name == "min" else (np.maximum, np.greater_equal)
    return _flagged(instruction, lambda a, b: (pick(a, b), wins(a, b)), kind, kind, kind)


@builds(r"s_cselect_(b32|b64)")
def _select(instruction: Instruction, kind: str) -> Step:
    first, *choices = instruction.operands
    return lanewise(_with(instruction, first, _SCC, *choices), np.where, kind, "b32", kind, kind)


@builds(r"s_bitset([01])_(b32|b64)")
def _set_bit(instruction: Instruction, value: str, kind: str) -> Step:
    def function(a: Array, which: Array) -> Array:
        bit = 1 << (which & width(kind) - 1).astype(a.dtype)
        return a | bit if value == "1" else a & ~bit

    return lanewise(_with(instruction, instruction.operands[0], *instruction.operands), function, kind, kind, "u32")


@builds(f"s_cmp(k)?_{one_of(COMPARISONS)}_([iuf](?:16|32|64))")
def _compare(instruction: Instruction, short: str | None, name: str, kind: str) -> Step:
    a, b = instruction.operands
    reads = [value_of(a, kind), value_of(_short(b, kind) if short else b, kind)]
    return applying(COMPARISONS[name], set_value(_SCC, "b32"), reads)


@builds(r"s_bitcmp([01])_(b32|b64)")
def _test_bit(instruction: Instruction, value: str, kind: str) -> Step:
    reads, most = sources(instruction, [kind, "u32"], skip=0), width(kind) - 1
    return applying(lambda a, which: a >> (which & most) & 1 == int(value), set_value(_SCC, "b32"), reads)


@builds(r"s_setreg_imm32_b32")
def _set_mode(instruction: Instruction) -> Step:
    name, start, size = _hardware_field(instruction)
    field, value = (1 << size) - 1 << start, int(instruction.operands[0].constant) << start
    if name == "SCHED_MODE":
        return lambda waves: None
    if name != "MODE" or field & ~_MODE_BITS:
        raise NotImplementedError("the hardware register in")
    return lambda waves: waves.set_scalar(MODE, waves.registers[MODE] & (field ^ 0xFFFFFFFF) | value & field)


@builds(r"s_getreg_b32")
def _get_cluster(instruction: Instruction) -> Step:
    """gfx1250 asks which cluster of programs a wave is in. Zero is none."""
    if _hardware_field(instruction) != ("IB_STS2", 6, 4):
        raise NotImplementedError("the hardware register in")
    return lanewise(_with(instruction, instruction.operands[0], Operand()), lambda a: a, "b32")


def _hardware_field(instruction: Instruction) -> tuple[str, int, int]:
    found = _HARDWARE_FIELD.fullmatch(instruction.modifier("hwreg", ""))
    return (found[1], int(found[2]), int(found[3])) if found else ("", 0, 0)
