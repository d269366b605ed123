"""Loads and stores in a program's shared memory."""

import numpy as np

from truetile.emulator.instructions.access import HALF, SIZE, SIZES, Locate, in_lds, loading, set_words, storing
from truetile.emulator.instructions.table import builds
from truetile.emulator.syntax import Instruction, Operand
from truetile.emulator.waves import Step, Waves


def _at(address: Operand, offset: int, size: int) -> Locate:
    index = address.index
    return lambda waves: in_lds(waves, waves.registers[index] + offset, size, waves.lanes)


@builds(f"ds_(?:read|load)_{SIZE}{HALF}")
def _load(instruction: Instruction, size_name: str, half: str | None) -> Step:
    data, address = instruction.operands
    return loading(_at(address, instruction.modifier("offset", 0), SIZES[size_name]), data, size_name, half)


@builds(f"ds_(?:write|store)_{SIZE}{HALF}")
def _store(instruction: Instruction, size_name: str, half: str | None) -> Step:
    address, data = instruction.operands
    return storing(_at(address, instruction.modifier("offset", 0), SIZES[size_name]), data, size_name, half)


def _at_two(instruction: Instruction, address: Operand, strided: str | None, size: int) -> list[Locate]:
    unit = size * (64 if strided else 1)
    return [_at(address, instruction.modifier(name, 0) * unit, size) for name in ("offset0", "offset1")]


@builds(r"ds_(?:read2|load_2addr)(st64|_stride64)?_(b32|b64)")
def _load_two(instruction: Instruction, strided: str | None, size_name: str) -> Step:
    (data, address), size = instruction.operands, SIZES[size_name]
    places = _at_two(instruction, address, strided, size)

    def step(waves: Waves) -> None:
        for number, pieces in enumerate([locate(waves).read() for locate in places]):
            set_words(waves, data.index + number * size // 4, pieces)

    return step


@builds(r"ds_(?:write2|store_2addr)(st64|_stride64)?_(b32|b64)")
def _store_two(instruction: Instruction, strided: str | None, size_name: str) -> Step:
    address, *data = instruction.operands
    places = _at_two(instruction, address, strided, SIZES[size_name])
    first, second = (storing(locate, operand, size_name, None) for locate, operand in zip(places, data, strict=True))

    def step(waves: Waves) -> None:
        first(waves)
        second(waves)

    return step


@builds(r"ds_(read_b64_tr_b16|load_tr16_b128)")
def _load_transposed(instruction: Instruction, name: str) -> Step:
    """A group of lanes loads a tile of halves by rows, and each lane keeps a column."""
    (data, address), (rows, columns) = instruction.operands, (4, 16) if name == "read_b64_tr_b16" else (8, 8)
    locate = _at(address, instruction.modifier("offset", 0), 2 * rows)

    def step(waves: Waves) -> None:
        pieces = locate(waves).read()
        turned = pieces.view(np.uint16).reshape(-1, rows, columns).transpose(0, 2, 1).copy()
        set_words(waves, data.index, turned.view(pieces.dtype).reshape(waves.shape))

    return step
