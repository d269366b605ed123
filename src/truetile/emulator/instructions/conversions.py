"""Conversions between number formats."""

from dataclasses import replace

import numpy as np

from truetile.emulator.instructions.table import builds
from truetile.emulator.memory import Array
from truetile.emulator.numbers import fp8_values, saturated, to_bits, to_fp8
from truetile.emulator.operands import applying, bits_of, lanewise, result, set_field, sources, value_of
from truetile.emulator.syntax import MODE, Instruction
from truetile.emulator.waves import Step, Waves


@builds(r"[vs]_cvt_([iuf](?:16|32|64))_(bf16|[iuf](?:16|32|64))")
def _convert(instruction: Instruction, to: str, kind: str) -> Step:
    return lanewise(instruction, lambda a: saturated(a, to) if "f" in kind and "f" not in to else a, to, kind)


@builds(r"s_cvt_hi_f32_f16")
def _convert_high(instruction: Instruction) -> Step:
    return applying(lambda a: a, result(instruction, "f32"), [value_of(instruction.operands[1], "f16", high=True)])


@builds(r"v_cvt_f32_ubyte([0-3])")
def _convert_byte(instruction: Instruction, byte: str) -> Step:
    return lanewise(instruction, lambda a: a >> 8 * int(byte) & 255, "f32", "u32")


@builds(r"v_cvt_pk_(f16|bf16)_f32|v_pack_b32_f16")
def _convert_pair(instruction: Instruction, to: str | None) -> Step:
    half, kind = to or "f16", "f32" if to else "f16"
    return lanewise(instruction, lambda low, high: to_bits(low, half) | to_bits(high, half) << 16, "b32", kind, kind)


@builds(r"v_cvt_pkrtz_f16_f32|[vs]_cvt_pk_rtz_f16_f32")
def _truncate_pair(instruction: Instruction) -> Step:
    def truncated(values: Array) -> Array:
        nearest = values.astype(np.float16)
        return to_bits(nearest, "f16") - (np.abs(nearest) > np.abs(values))

    return lanewise(instruction, lambda low, high: truncated(low) | truncated(high) << 16, "b32", "f32", "f32")


def _is_fnuz(instruction: Instruction) -> bool:
    return instruction.target.name == "gfx942"


def _saturates(waves: Waves) -> Array:
    return waves.registers[MODE] >> 23 & 1 == 1


def _power_of_two(scale: Array) -> Array:
    """Only a scale's exponent counts."""
    return np.ldexp(1.0, (scale >> 23 & 255).view(np.int32) - 127)


@builds(r"v_cvt(_scalef32)?(_pk)?_(f32|f16|bf16)_(fp8|bf8)")
def _from_fp8(instruction: Instruction, scaled: str | None, pair: str | None, to: str, kind: str) -> Step:
    first, source, table = *instruction.operands[:2], fp8_values(kind, _is_fnuz(instruction))
    if to != "f32" and not pair:
        raise NotImplementedError("the instruction")
    picks = instruction.modifier("op_sel", [0, 0])
    start = 16 * (picks[0] or source.high) if pair else 8 * instruction.modifier("byte_sel", picks[0] + 2 * picks[1])
    instruction.operands[1] = replace(source, high=False)
    codes, *scale = sources(instruction, ["b32", "f32"] if scaled else ["b32"])

    def step(waves: Waves) -> None:
        words, factor = codes(waves) >> start, _power_of_two(scale[0](waves).view(np.uint32)) if scale else 1
        bits = [to_bits(table[words >> 8 * byte & 255] * factor, to) for byte in range(2 if pair else 1)]
        for word, values in enumerate(bits if to == "f32" else [bits[0] | bits[1] << 16]):
            waves.set_vector(first.index + word, values)

    return step


@builds(r"v_cvt(_scalef32)?_pk_(fp8|bf8)_f32")
def _to_fp8(instruction: Instruction, scaled: str | None, kind: str) -> Step:
    first, fnuz = instruction.operands[0], _is_fnuz(instruction)
    write = set_field(first, "b32", 16 * (first.high or instruction.modifier("op_sel", [0])[-1]), 16)
    reads, scale = [value_of(each, "f32") for each in instruction.operands[1:3]], bits_of(instruction.operands[-1])

    def step(waves: Waves) -> None:
        factor, saturate = _power_of_two(scale(waves)) if scaled else 1, _saturates(waves)
        low, high = (to_fp8(read(waves) / factor, kind, fnuz, saturate) for read in reads)
        write(waves, low | high << 8)

    return step


@builds(r"v_cvt_scale_pk8_(f32|f16|bf16)_(fp8|bf8)")
def _from_eight_fp8(instruction: Instruction, to: str, kind: str) -> Step:
    first, source, scale = instruction.operands
    if scale.first is not None:
        raise NotImplementedError("a scale in a register in")
    table = to_bits(fp8_values(kind, False) * 2.0 ** (int(scale.constant) % 256 - 127), to)

    def step(waves: Waves) -> None:
        bits = [table[words >> start & 255] for words in waves.registers[source.span] for start in (0, 8, 16, 24)]
        for word in range(first.count):
            waves.set_vector(
                first.index + word, bits[word] if to == "f32" else bits[2 * word] | bits[2 * word + 1] << 16
            )

    return step


@builds(r"v_cvt_scalef32_pk8_(fp8|bf8)_f32")
def _to_eight_fp8(instruction: Instruction, kind: str) -> Step:
    (first, source, _), scale = instruction.operands, bits_of(instruction.operands[2])

    def step(waves: Waves) -> None:
        values = np.array(waves.registers[source.span]).view(np.float32) / _power_of_two(scale(waves))
        codes = to_fp8(values, kind, False, _saturates(waves))
        for word, (a, b, c, d) in enumerate((codes[:4], codes[4:])):
            waves.set_vector(first.index + word, a | b << 8 | c << 16 | d << 24)

    return step
