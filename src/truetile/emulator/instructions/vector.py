"""Arithmetic within each lane."""

from functools import reduce

import numpy as np

from truetile.emulator.instructions.functions import COMPARISONS, FLOAT, INTEGER
from truetile.emulator.instructions.table import builds, one_of
from truetile.emulator.memory import Array
from truetile.emulator.numbers import TYPES, saturated, sign_extended
from truetile.emulator.operands import applying, lanewise, mask_of, result, set_mask, sources, value_of
from truetile.emulator.syntax import EXEC, VCC, Instruction
from truetile.emulator.waves import Step, Waves


@builds(f"v_{one_of(INTEGER)}_([biu](?:16|32|64))")
def _integer(instruction: Instruction, name: str, kind: str) -> Step:
    function = INTEGER[name]
    if name in ("add", "sub", "subrev") and kind[1:] != "64" and instruction.modifier("clamp"):
        return lanewise(instruction, lambda a, b: saturated(function(a.astype(np.int64), b), kind), kind)
    return lanewise(instruction, function, kind)


@builds(f"(?:v|s|v_s)_{one_of(FLOAT)}_(f16|f32|f64)")
def _float(instruction: Instruction, name: str, kind: str) -> Step:
    return lanewise(instruction, FLOAT[name], kind)


@builds(r"[vs]_(fma|ma)c_(f16|f32|f64)")
def _accumulate(instruction: Instruction, name: str, kind: str) -> Step:
    reads = [*sources(instruction, [kind, kind]), value_of(instruction.operands[0], kind)]
    return applying(FLOAT["fma" if name == "fma" else "mad"], result(instruction, kind), reads)


@builds(r"v_ldexp_(f32|f64)")
def _scale(instruction: Instruction, kind: str) -> Step:
    return lanewise(instruction, np.ldexp, kind, kind, "i32")


@builds(r"v_frexp_exp_i32_(f32|f64)")
def _exponent(instruction: Instruction, kind: str) -> Step:
    return lanewise(instruction, lambda a: np.frexp(a)[1], "i32", kind)


@builds(r"v_div_scale_(f32|f64)")
def _begin_division(instruction: Instruction, kind: str) -> Step:
    """It never scales, because `div_fixup` needs no help."""
    write, flag = result(instruction, kind), set_mask(instruction.operands[1])
    read, unscaled = value_of(instruction.operands[2], kind), np.zeros((1, 1), np.bool_)

    def step(waves: Waves) -> None:
        write(waves, read(waves))
        flag(waves, unscaled)

    return step


@builds(r"v_(mul|mul_hi|mad)_[iu]32_([iu])24")
def _multiply_24(instruction: Instruction, name: str, sign: str) -> Step:
    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        a, b = (sign_extended(each, 24) if sign == "i" else each & 0xFFFFFF for each in (a, b))
        return a.astype(np.int64) * b >> 32 if name == "mul_hi" else (a * b).view(np.uint32) + c

    return lanewise(instruction, function, "u32")


@builds(r"v_mad(?:_co)?_([iu](?:32|64))_([iu](?:16|32))")
def _multiply_wide(instruction: Instruction, wide: str, narrow: str) -> Step:
    skip = len(instruction.operands) - 3
    reads, write = sources(instruction, [narrow, narrow, wide], skip), result(instruction, wide)
    if skip == 1 or instruction.operands[1].first is None:
        return applying(lambda a, b, c: a.astype(TYPES[wide]) * b + c, write, reads)
    flag = set_mask(instruction.operands[1])

    def step(waves: Waves) -> None:
        a, b, c = (read(waves) for read in reads)
        product = a.astype(TYPES[wide]) * b
        total = product + c
        write(waves, total)
        flag(waves, total < c if wide == "u64" else np.where((product < 0) == (c < 0), c, total) < 0)  # the 65th bit

    return step


@builds(r"v_(add|sub)[cb]?(rev)?_co(?:_ci)?_u32")
def _add_with_carry(instruction: Instruction, name: str, swapped: str | None) -> Step:
    carry = mask_of(instruction.operands.pop()) if len(instruction.operands) == 5 else None
    first, second = sources(instruction, ["u32", "u32"], skip=2)[:: -1 if swapped else 1]
    write, flag, function = result(instruction, "u32"), set_mask(instruction.operands[1]), INTEGER[name]

    def step(waves: Waves) -> None:
        exact = function(first(waves).astype(np.int64), second(waves))
        if carry is not None:
            exact = function(exact, carry(waves))
        write(waves, exact)
        flag(waves, exact >> 32 != 0)

    return step


@builds(r"v_cndmask_(b16|b32)")
def _select(instruction: Instruction, kind: str) -> Step:
    mask = instruction.operands.pop() if len(instruction.operands) == 4 else instruction.mask(VCC)
    return applying(np.where, result(instruction, kind), [mask_of(mask), *sources(instruction, [kind, kind])[::-1]])


@builds(f"v_cmp(x)?_{one_of([*COMPARISONS, 'class'])}_([iuf](?:16|32|64))")
def _compare(instruction: Instruction, to_exec: str | None, name: str, kind: str) -> Step:
    if to_exec and len(instruction.operands) == 3:
        raise NotImplementedError("a second result in")
    write = set_mask(instruction.mask(EXEC) if to_exec else instruction.operands[0])
    reads = sources(instruction, [kind, "u32" if name == "class" else kind], skip=0 if to_exec else 1)
    return applying(_is_of_class if name == "class" else COMPARISONS[name], write, reads)


def _is_of_class(values: Array, classes: Array) -> Array:
    """Bits 0 and 1 are NaN. Then come infinite, normal, subnormal and zero below zero, and the reverse above."""
    size = np.abs(values)
    rank = (size > 0).astype(np.uint32) + (size >= np.finfo(values.dtype).tiny) + np.isinf(size)
    return classes >> np.where(np.isnan(values), 1, np.where(np.signbit(values), 5 - rank, 6 + rank)) & 1 == 1


@builds(r"v_bitop[23]_(b16|b32)")
def _truth_table(instruction: Instruction, kind: str) -> Step:
    rows = [row for row in range(8) if instruction.modifier("bitop3", 0) >> row & 1]

    def function(a: Array, b: Array, c: Array | None = None) -> Array:
        c = a & 0 if c is None else c
        choices = (~a, a), (~b, b), (~c, c)
        terms = (choices[0][row >> 2] & choices[1][row >> 1 & 1] & choices[2][row & 1] for row in rows)
        return reduce(np.bitwise_or, terms, a & 0)

    return lanewise(instruction, function, kind)


@builds(r"v_swap_(b16|b32)")
def _swap(instruction: Instruction, kind: str) -> Step:
    reads, writes = sources(instruction, [kind, kind], skip=0), []
    for _ in range(2):
        instruction.operands.reverse()
        writes.append(result(instruction, kind))

    def step(waves: Waves) -> None:
        for write, values in zip(writes, [read(waves) for read in reads], strict=True):
            write(waves, values)

    return step
