"""Arithmetic on pairs: two halves of a register, or two registers."""

import numpy as np

from truetile.emulator.instructions.functions import FLOAT, INTEGER
from truetile.emulator.instructions.table import builds, one_of
from truetile.emulator.memory import Array
from truetile.emulator.numbers import fma, to_bits, width
from truetile.emulator.operands import Read, applying, bits_of, result, set_field, then, value_of
from truetile.emulator.syntax import Instruction
from truetile.emulator.waves import Step, Waves


def _halves(instruction: Instruction, kind: str, half: int, count: int) -> list[Read]:
    """What the first `count` sources give to the low or the high half of the result."""
    picks = instruction.modifier(("op_sel", "op_sel_hi")[half], [half] * 3)
    negations = instruction.modifier(("neg_lo", "neg_hi")[half], [0] * 3)
    reads = []
    for operand, pick, negated in zip(instruction.operands[1 : 1 + count], picks, negations, strict=False):
        bits = bits_of(operand, kind, pick if width(kind) == 32 else 0)
        read = value_of(operand, kind, high=pick, bits=bits)
        reads.append(then(read, np.negative) if negated else read)
    return reads


@builds(f"v_pk_{one_of(sorted({*FLOAT, *INTEGER} - {'mov'}))}_(bf16|[biuf]16|f32)")
def _pairwise(instruction: Instruction, name: str, kind: str) -> Step:
    function, index = (FLOAT if "f" in kind else INTEGER)[name], instruction.operands[0].index
    halves = [_halves(instruction, kind, half, len(instruction.operands) - 1) for half in (0, 1)]

    def step(waves: Waves) -> None:
        low, high = [to_bits(function(*[read(waves) for read in reads]), kind) for reads in halves]
        if kind == "f32":
            waves.set_vector(index, low)
            waves.set_vector(index + 1, high)
        else:
            waves.set_vector(index, low | high << 16)

    return step


@builds(r"v_pk_mov_b32")
def _move_pair(instruction: Instruction) -> Step:
    instruction.ignore("op_sel_hi")
    reads, index = _halves(instruction, "b32", 0, 2), instruction.operands[0].index

    def step(waves: Waves) -> None:
        for word, values in enumerate([read(waves) for read in reads]):
            waves.set_vector(index + word, values)

    return step


@builds(r"v_fma_mix(lo|hi|_f32)(?:_(f16|bf16))?")
def _mixed(instruction: Instruction, place: str, narrow: str | None) -> Step:
    """Each source is a float32, or a half that `op_sel` picks."""
    narrow = narrow or "f16"
    forms = instruction.modifier("op_sel_hi", [0] * 3), instruction.modifier("op_sel", [0] * 3)
    reads = [
        value_of(operand, narrow if is_narrow else "f32", high=high)
        for operand, is_narrow, high in zip(instruction.operands[1:], *forms, strict=True)
    ]
    if place == "_f32":
        return applying(fma, result(instruction, "f32"), reads)
    write = set_field(instruction.operands[0], narrow, 16 * (place == "hi"), 16)
    return applying(lambda a, b, c: fma(a, b, c).astype(np.float32), write, reads)


@builds(r"v_dot2(?:c|acc)?_(f32|bf16)_(f16|bf16)")
def _dot(instruction: Instruction, wide: str, kind: str) -> Step:
    if wide == "bf16":  # `op_sel` picks only the addend's half and the result's
        reads = [value_of(each, kind, high=high) for high in (False, True) for each in instruction.operands[1:3]]
        addend = value_of(instruction.operands[3], wide, high=instruction.modifier("op_sel", [0] * 4)[2])
    elif any(instruction.modifiers.get(name, [0] * 3)[2] for name in ("neg_lo", "neg_hi")):
        raise NotImplementedError("a negated addend in")
    else:
        reads = [*_halves(instruction, kind, 0, 2), *_halves(instruction, kind, 1, 2)]
        addend = value_of(instruction.operands[3 if len(instruction.operands) == 4 else 0], wide)

    def function(a_low: Array, b_low: Array, a_high: Array, b_high: Array, c: Array) -> Array:
        total = np.multiply(a_low, b_low, dtype=np.float64) + np.multiply(a_high, b_high, dtype=np.float64) + c
        return total if wide == "f32" else (to_bits(total, "f32") & 0xFFFF0000).view(np.float32)  # it truncates

    return applying(function, result(instruction, wide), [*reads, addend])
