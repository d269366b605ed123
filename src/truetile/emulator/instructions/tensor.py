"""gfx1250's tensor data mover (TDM), which copies a tile of two axes between global memory and LDS."""

import numpy as np

from truetile.emulator.instructions.access import CACHE_HINTS, Access
from truetile.emulator.instructions.table import builds
from truetile.emulator.syntax import Instruction, Operand
from truetile.emulator.target import EmulationError
from truetile.emulator.waves import Step, Waves


class _Group:
    """One wave's copy of a run of scalar registers, as a row of bits."""

    def __init__(self, waves: Waves, wave: int, operand: Operand) -> None:
        self.bits = sum(int(words[wave, 0]) << 32 * word for word, words in enumerate(waves.registers[operand.span]))

    def field(self, start: int, size: int) -> int:
        return self.bits >> start & (1 << size) - 1


@builds(r"tensor_(load_to|store_from)_lds")
def _move_tile(instruction: Instruction, way: str) -> Step:
    instruction.ignore(*CACHE_HINTS)
    groups = instruction.operands[:2]

    def step(waves: Waves) -> None:
        for wave in range(waves.shape[0]):
            if waves.running is None or waves.running[wave, 0]:
                place, shape = (_Group(waves, wave, operand) for operand in groups)
                if place.field(0, 2):  # its predicate
                    _copy(waves, wave, place, shape, loads=way == "load_to")

    return step


def _copy(waves: Waves, wave: int, place: _Group, shape: _Group, loads: bool) -> None:
    """What lies outside the tensor loads as zero, and is not stored."""
    if place.field(30, 2) or shape.field(18, 2) or shape.field(144, 16):
        raise EmulationError("gathers, iterates, signals or has a third axis, and none of those is emulated")
    size, columns, rows = 1 << shape.field(16, 2), shape.field(112, 16), max(shape.field(128, 16), 1)
    if columns == 0:
        return
    row, column = np.indices((rows, columns))
    inside = (column < shape.field(48, 32)) & (row < shape.field(80, 32))
    addresses = place.field(64, 57) + (row * shape.field(160, 48) + column) * size
    offsets = (row * columns + column) * size
    if loads and shape.field(20, 1):  # padding after every so many bytes
        offsets += offsets // (8 << shape.field(22, 3)) * 4 * (shape.field(25, 7) + 1)
    lds, lanes = waves.memories.lds, None if loads else inside
    near = Access(lds, lds.locate(waves.programs[wave], offsets + place.field(32, 32), size, lanes), size, lanes)
    far = Access(waves.memories.tensors, addresses, size, inside)
    source, destination = (far, near) if loads else (near, far)
    destination.write(source.read())
