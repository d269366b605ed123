"""Loads and stores in a program's shared memory."""

from collections.abc import Callable

import numpy as np

from truetile.emulator.instructions.access import (
    HALF,
    SIZE,
    SIZES,
    Access,
    Locate,
    in_lds,
    loading,
    set_words,
    storing,
    unmasked,
)
from truetile.emulator.instructions.table import builds, one_of
from truetile.emulator.memory import Array
from truetile.emulator.syntax import Instruction, Operand
from truetile.emulator.waves import Step, Waves

# An item's bytes, how many a lane loads, and from which lane each lane then takes each of its items.
_TRANSPOSED: dict[str, tuple[int, int, Callable[[Array, Array], Array]]] = {
    "read_b64_tr_b16": (2, 4, lambda lane, item: lane & ~15 | item << 2 | lane >> 2 & 3),
    "read_b64_tr_b8": (1, 8, lambda lane, item: lane & ~15 | item << 1 | lane >> 3 & 1),
    "load_tr16_b128": (2, 8, lambda lane, item: lane & ~7 | item),
    "load_tr8_b64": (1, 8, lambda lane, item: lane & ~15 | item >> 2 << 3 | lane >> 1 & 4 | item & 3),
}


def _at(instruction: Instruction, address: Operand, size: int, field: str = "offset", unit: int = 1) -> Locate:
    index, offset, masks = address.index, instruction.modifier(field, 0) * unit, instruction.target.name == "gfx1250"

    def locate(waves: Waves) -> Access:
        addresses = waves.registers[index]
        return in_lds(waves, addresses + offset, size, unmasked(waves, addresses) if masks else waves.lanes)

    return locate


@builds(f"ds_(?:read|load)_{SIZE}{HALF}")
def _load(instruction: Instruction, size_name: str, half: str | None) -> Step:
    data, address = instruction.operands
    return loading(_at(instruction, address, SIZES[size_name]), data, size_name, half)


@builds(f"ds_(?:write|store)_{SIZE}{HALF}")
def _store(instruction: Instruction, size_name: str, half: str | None) -> Step:
    address, data = instruction.operands
    return storing(_at(instruction, address, SIZES[size_name]), data, size_name, half)


def _at_two(instruction: Instruction, address: Operand, strided: str | None, size: int) -> list[Locate]:
    unit = size * (64 if strided else 1)
    return [_at(instruction, address, size, field, unit) for field in ("offset0", "offset1")]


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


@builds(f"ds_{one_of(_TRANSPOSED)}")
def _load_transposed(instruction: Instruction, name: str) -> Step:
    """A group of lanes loads a tile by rows, and each lane keeps a column."""
    (data, address), (item_bytes, items, source) = instruction.operands, _TRANSPOSED[name]
    locate, lane = _at(instruction, address, items * item_bytes), np.arange(instruction.target.lanes)[:, None]
    order = (source(lane, np.arange(items)) * items + lane % items).ravel()

    def step(waves: Waves) -> None:
        pieces = locate(waves).read()
        set_words(waves, data.index, pieces.view(f"u{item_bytes}").take(order, 1).view(pieces.dtype))

    return step
