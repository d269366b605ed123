"""Turns operands and their modifiers into functions that read and write typed values."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from truetile.emulator.memory import Array
from truetile.emulator.numbers import TYPES, from_bits, sign_extended, to_bits, width
from truetile.emulator.permutes import DataParallel
from truetile.emulator.syntax import Instruction, Operand
from truetile.emulator.waves import Step, Waves

Read: TypeAlias = Callable[[Waves], Array]
Write: TypeAlias = Callable[[Waves, Array], None]

_FIELDS = {f"BYTE_{byte}": (8 * byte, 8) for byte in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}
# Thousands of instructions name the same few operands, and share their readers and writers.
_shared = lru_cache(maxsize=2**13)


def then(read: Read, change: Callable[[Array], Array]) -> Read:
    return lambda waves: change(read(waves))


@_shared
def bits_of(operand: Operand, kind: str = "b32", word: int = 0) -> Read:
    """An operand's bits from its register number `word`, as uint32, or as uint64 for a type of 64 bits."""
    if operand.first is None:
        constant = _constant(operand.constant, kind)
        return lambda waves: constant
    index = operand.first + word
    if width(kind) < 64:
        return lambda waves: waves.registers[index]
    if operand.count == 1:
        return lambda waves: waves.registers[index].astype(np.uint64)
    return lambda waves: waves.registers[index + 1].astype(np.uint64) << 32 | waves.registers[index]


def _constant(value: float, kind: str) -> Array:
    if isinstance(value, float):
        return to_bits(np.array([[value]]), kind if kind == "bf16" else f"f{width(kind)}")
    if width(kind) < 64:
        return np.array([[value % 2**32]], np.uint32)
    if kind == "f64" and 64 < value < 2**32:  # a literal of 32 bits is a double's upper half
        value <<= 32
    return np.array([[value % 2**64]], np.uint64)


@_shared
def value_of(operand: Operand, kind: str, *, high: bool = False, bits: Read | None = None) -> Read:
    """An operand as a type, with its negation and absolute value."""
    read = bits or bits_of(operand, kind)
    if operand.high and width(kind) != 16:
        raise NotImplementedError("the half register in")
    if width(kind) == 16 and (high or operand.high):
        read = then(read, lambda words: words >> 16)
    sign = 1 << width(kind) - 1
    if operand.absolute:
        read = then(read, lambda words: words & sign - 1)
    if operand.negated:
        read = then(read, lambda words: words ^ sign)
    if kind in ("b32", "u32", "b64", "u64"):
        return read
    if width(kind) == 16:
        return lambda waves: from_bits(read(waves), kind)
    dtype = TYPES[kind]
    return lambda waves: read(waves).view(dtype)


def sources(instruction: Instruction, kinds: Sequence[str], skip: int = 1) -> list[Read]:
    """The operands after the first `skip`, with the instruction's selections of lanes, halves and bytes."""
    reads = []
    for number, (operand, kind) in enumerate(zip(instruction.operands[skip:], kinds, strict=True)):
        bits, high = bits_of(operand, kind), False
        if instruction.modifiers:
            if number == 0 and (parallel := DataParallel.of(instruction)):
                bits = parallel.reading(bits)
            if (field := instruction.modifier(f"src{number}_sel", "DWORD")) != "DWORD":
                bits = _field(bits, *_FIELDS[field], extended=operand.extended)
            high = width(kind) == 16 and instruction.modifier("op_sel", [0] * 4)[number]
        reads.append(value_of(operand, kind, high=high, bits=bits))
    return reads


def _field(read: Read, start: int, size: int, *, extended: bool) -> Read:
    if extended:
        return then(read, lambda words: sign_extended(words >> start, size).view(np.uint32))
    return then(read, lambda words: words >> start & (1 << size) - 1)


@_shared
def mask_of(operand: Operand) -> Read:
    """A scalar operand as a truth value for each lane."""
    if operand.first is None:
        return lambda waves: (int(operand.constant) >> np.arange(waves.shape[1]) & 1).astype(np.bool_)[None]
    index = operand.first
    return lambda waves: waves.mask(index)


@_shared
def set_mask(operand: Operand) -> Write:
    index = operand.first
    return (lambda waves, truths: None) if index is None else (lambda waves, truths: waves.set_mask(index, truths))


@_shared
def set_value(operand: Operand, kind: str) -> Write:
    """Write whole registers."""
    if operand.first is None:
        return lambda waves, values: None
    index, put = operand.first, Waves.set_vector if operand.is_vector else Waves.set_scalar
    if width(kind) == 32:
        dtype = TYPES[kind]
        return lambda waves, values: put(waves, index, values.astype(dtype, copy=False).view(np.uint32))
    if width(kind) == 16:
        return lambda waves, values: put(waves, index, to_bits(values, kind))

    def write_pair(waves: Waves, values: Array) -> None:
        bits = to_bits(values, kind)
        put(waves, index, bits.astype(np.uint32))
        put(waves, index + 1, (bits >> 32).astype(np.uint32))

    return write_pair


@_shared
def set_field(operand: Operand, kind: str, start: int, size: int, *, keep: bool = True) -> Write:
    """Write some bits of a vector register, and keep or clear the rest."""
    index, field = operand.index, (1 << size) - 1 << start

    def write(waves: Waves, values: Array) -> None:
        bits = to_bits(values, kind) << start & field
        waves.set_vector(index, bits | waves.registers[index] & (field ^ 0xFFFFFFFF) if keep else bits)

    return write


def result(instruction: Instruction, kind: str) -> Write:
    """Write the first operand, as the instruction's modifiers say."""
    operand = instruction.operands[0]
    field, unused = instruction.modifier("dst_sel", "DWORD"), instruction.modifier("dst_unused")
    if field != "DWORD":
        keep = {"UNUSED_PAD": False, "UNUSED_PRESERVE": True}[unused]
        write = set_field(operand, kind, *_FIELDS[field], keep=keep)
    elif width(kind) == 16 and operand.is_vector and unused is None:
        high = operand.high or instruction.modifier("op_sel", [0])[-1]
        # On gfx9 only the instructions that can select a half keep the other one.
        selects = len(instruction.operands) == 4 and "legacy" not in instruction.name
        write = set_field(operand, kind, 16 * high, 16, keep=instruction.target.generation > 9 or selects)
    else:
        write = set_value(operand, kind)
    if parallel := DataParallel.of(instruction):
        write = parallel.writing(write)
    if "f" in kind and instruction.modifier("clamp"):
        return lambda waves, values: write(waves, np.fmin(np.fmax(values, 0), 1))
    return write


def applying(function: Callable[..., Array], write: Write, reads: Sequence[Read]) -> Step:
    """The common lengths are written out, because this is the inner loop."""
    match reads:
        case [a]:
            return lambda waves: write(waves, function(a(waves)))
        case [a, b]:
            return lambda waves: write(waves, function(a(waves), b(waves)))
        case [a, b, c]:
            return lambda waves: write(waves, function(a(waves), b(waves), c(waves)))
    return lambda waves: write(waves, function(*(read(waves) for read in reads)))


def lanewise(instruction: Instruction, function: Callable[..., Array], kind: str, *kinds: str) -> Step:
    """Set the first operand, of type `kind`, to a function of the rest, which have `kinds` or else that type too."""
    reads = sources(instruction, kinds or [kind] * (len(instruction.operands) - 1))
    return applying(function, result(instruction, kind), reads)
