"""Loads, stores and atomics in global memory and in scratch."""

import numpy as np

from truetile.emulator.instructions.access import (
    CACHE_HINTS,
    HALF,
    SIZE,
    SIZES,
    Access,
    Locate,
    in_lds,
    loading,
    storing,
    unmasked,
    widened,
    words_of,
)
from truetile.emulator.instructions.functions import INTEGER, Functions
from truetile.emulator.instructions.table import builds, one_of
from truetile.emulator.memory import Array
from truetile.emulator.numbers import TYPES, width
from truetile.emulator.operands import bits_of, set_value, value_of
from truetile.emulator.syntax import M0, Instruction, Operand
from truetile.emulator.target import EmulationError
from truetile.emulator.waves import Step, Waves

SCRATCH_RESOURCE = 0x5C4A7C00  # the last word of the buffer resource through which older chips reach scratch

_SPACE = "(buffer|global|scratch)"
_ATOMICS: Functions = {"swap": lambda old, new: new} | {
    name: INTEGER[name] for name in ("add", "sub", "and", "or", "xor", "min", "max")
}


def _locating(instruction: Instruction, space: str, operands: list[Operand], size: int) -> Locate:
    instruction.ignore(*CACHE_HINTS)
    offset = instruction.modifier("offset", 0)
    if space == "buffer":
        return _in_buffer(instruction, operands, offset, size)
    scale = size if instruction.modifier("scale_offset") else 1
    if space == "scratch":
        lane, base = (bits_of(operand) for operand in operands)
        return lambda waves: _in_scratch(waves, lane(waves) * scale + base(waves) + offset % 2**32, size)
    kind = "i64" if operands[0].count == 2 else "i32" if instruction.target.name == "gfx1250" else "u32"
    lane, base = value_of(operands[0], kind), value_of(operands[1], "i64")

    def locate(waves: Waves) -> Access:
        addresses = lane(waves).astype(np.int64, copy=False) * scale + (base(waves) + offset)
        return Access(waves.memories.tensors, addresses, size, waves.lanes)

    return locate


def _in_scratch(waves: Waves, offsets: Array, size: int) -> Access:
    scratch = waves.memories.scratch
    return Access(scratch, scratch.locate(waves.threads, offsets, size, waves.lanes), size, waves.lanes)


def _in_buffer(instruction: Instruction, operands: list[Operand], offset: int, size: int) -> Locate:
    """A resource of four scalars holds a base and a length. Triton masks a lane by an offset past that length."""
    instruction.ignore("offen")
    (lane, resource, uniform), wide = operands, instruction.target.name == "gfx1250"
    read_lane, read_uniform, last = bits_of(lane), bits_of(uniform), resource.index + 3
    read_low, read_high = bits_of(resource, "u64"), bits_of(resource, "u64", 2)

    def locate(waves: Waves) -> Access:
        offsets = waves.spread(read_lane(waves) + offset)
        if (waves.registers[last] == SCRATCH_RESOURCE).all():  # where a scalar offset counts all lanes' bytes
            return _in_scratch(waves, offsets + read_uniform(waves) // waves.shape[1], size)
        low, high = read_low(waves), read_high(waves)
        base = (low & 2 ** (57 if wide else 48) - 1).view(np.int64)
        length = ((low >> 57 | high << 7) & 2**45 - 1 if wide else high & 2**32 - 1).view(np.int64)
        inside = offsets <= length - size
        lanes = waves.lanes if inside.all() else inside & waves.enabled()
        return Access(waves.memories.tensors, base + read_uniform(waves) + offsets, size, lanes)

    return locate


def _data_and_address(space: str, operands: list[Operand]) -> tuple[Operand, list[Operand]]:
    """Of a store. Only a buffer's names its data first."""
    return (operands[0], operands[1:]) if space == "buffer" else (operands[1], [operands[0], operands[2]])


@builds(f"{_SPACE}_load{HALF}_{SIZE}{HALF}")
def _load(instruction: Instruction, space: str, before: str | None, size_name: str, after: str | None) -> Step:
    if instruction.modifier("lds"):
        return _load_to_lds(instruction, space, size_name)
    data, *address = instruction.operands
    return loading(_locating(instruction, space, address, SIZES[size_name]), data, size_name, before or after)


@builds(f"{_SPACE}_store{HALF}_{SIZE}{HALF}")
def _store(instruction: Instruction, space: str, before: str | None, size_name: str, after: str | None) -> Step:
    data, address = _data_and_address(space, instruction.operands)
    return storing(_locating(instruction, space, address, SIZES[size_name]), data, size_name, before or after)


@builds(r"(global)_load_lds_(dword|dwordx4)")
def _load_to_lds(instruction: Instruction, space: str, size_name: str) -> Step:
    """The lanes' pieces land side by side, from the address in M0."""
    size = SIZES[size_name]
    if size not in (4, 16):
        raise NotImplementedError("the size of")
    locate = _locating(instruction, space, instruction.operands, size)
    places = np.arange(instruction.target.lanes, dtype=np.uint32) * size + instruction.modifier("offset", 0)
    return lambda waves: in_lds(waves, waves.registers[M0] + places, size, waves.lanes).write(locate(waves).read())


@builds(f"global_(load_async_to|store_async_from)_lds_{SIZE}")
def _copy(instruction: Instruction, way: str, size_name: str) -> Step:
    operands, size, offset = instruction.operands, SIZES[size_name], instruction.modifier("offset", 0)
    loads = way == "load_async_to"
    local, address = (operands[0], operands[1:]) if loads else _data_and_address("global", operands)
    locate = _locating(instruction, "global", address, size)

    def step(waves: Waves) -> None:
        offsets, far = waves.registers[local.index] + offset % 2**32, locate(waves)
        lanes = unmasked(waves, waves.registers[local.index])
        near, far = in_lds(waves, offsets, size, lanes), Access(far.memory, far.addresses, size, lanes)
        source, destination = (far, near) if loads else (near, far)
        destination.write(source.read())

    return step


@builds(f"(buffer|global)_atomic_([su])?{one_of(_ATOMICS)}(?:_([biu](?:32|64)|x2))?")
def _atomic(instruction: Instruction, space: str, sign: str | None, name: str, suffix: str | None) -> Step:
    """Lanes take their turns in order."""
    kind = suffix if suffix in TYPES else ("i" if sign == "s" else "u") + ("64" if suffix else "32")
    operands, modifiers = instruction.operands, instruction.modifiers
    returns = "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", "")
    data, address = _data_and_address(space, operands[1:] if returns and space == "global" else operands)
    locate, read = _locating(instruction, space, address, width(kind) // 8), value_of(data, kind)
    write = set_value(operands[0] if returns else Operand(), kind)

    def step(waves: Waves) -> None:
        access, values, found = locate(waves), read(waves), np.zeros(waves.shape, TYPES[kind])
        for wave, lane in np.argwhere(waves.enabled() if access.lanes is None else access.lanes):
            one = wave, slice(lane, lane + 1)
            found[one] = (old := access.memory.read(access.addresses[one], access.size)).view(found.dtype)
            access.memory.write(access.addresses[one], _ATOMICS[name](found[one], values[one]).view(old.dtype))
        write(waves, found)

    return step


@builds(f"s_load_{SIZE}")
def _load_scalars(instruction: Instruction, size_name: str) -> Step:
    instruction.ignore(*CACHE_HINTS)
    (data, base, extra), size = instruction.operands, SIZES[size_name]
    read_base, read_extra = value_of(base, "i64"), value_of(extra, "i64" if extra.first is None else "u32")
    scale, offset = size if instruction.modifier("scale_offset") else 1, instruction.modifier("offset", 0)

    def step(waves: Waves) -> None:
        addresses = read_base(waves) + read_extra(waves).astype(np.int64) * scale + offset
        if ((addresses if waves.running is None else addresses[waves.running]) % min(size, 4)).any():
            raise EmulationError("is misaligned, and the hardware would drop the address's low bits")
        pieces = Access(waves.memories.tensors, addresses, size, waves.running).read()
        for index, words in enumerate(words_of(pieces) if size >= 4 else [widened(pieces, size_name)], data.index):
            waves.set_scalar(index, words)

    return step
