"""Instructions that move values between the lanes of a wave."""

import numpy as np

from truetile.emulator.instructions.table import builds
from truetile.emulator.memory import Array
from truetile.emulator.operands import applying, bits_of, lanewise, set_value, sources
from truetile.emulator.syntax import EXEC, Instruction
from truetile.emulator.waves import Step, Waves


def _gather(waves: Waves, values: Array, lanes: Array) -> Array:
    """Each wave's values at its own `lanes`."""
    count, width = waves.shape
    return waves.spread(values).take(np.arange(0, count * width, width)[:, None] + lanes)


def _from_enabled(waves: Waves, values: Array) -> Array:
    """A disabled lane offers zero."""
    return values if waves.lanes is None else values * waves.lanes


@builds(r"v_readfirstlane_b32")
def _read_first(instruction: Instruction) -> Step:
    write, (read,) = set_value(instruction.operands[0], "b32"), sources(instruction, ["b32"])
    return lambda waves: write(waves, _gather(waves, read(waves), waves.mask(EXEC).argmax(1)[:, None]))


@builds(r"v_readlane_b32")
def _read_lane(instruction: Instruction) -> Step:
    write, (read, lane) = set_value(instruction.operands[0], "b32"), sources(instruction, ["b32", "u32"])
    return lambda waves: write(waves, _gather(waves, read(waves), lane(waves) % waves.shape[1]))


@builds(r"v_writelane_b32")
def _write_lane(instruction: Instruction) -> Step:
    """It ignores EXEC."""
    index, (read, lane) = instruction.operands[0].index, sources(instruction, ["b32", "u32"])
    numbers = np.arange(instruction.target.lanes)

    def step(waves: Waves) -> None:
        chosen = (lane(waves) % len(numbers) == numbers) & (True if waves.running is None else waves.running)
        waves.registers[index] = np.where(chosen, read(waves), waves.registers[index])

    return step


@builds(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_below(instruction: Instruction, half: str) -> Step:
    below = (1 << np.clip(np.arange(instruction.target.lanes) - 32 * (half == "hi"), 0, 32)) - 1
    return lanewise(instruction, lambda mask, start: np.bitwise_count(mask & below) + start, "u32")


@builds(r"v_permlane(x)?16_b32")
def _permute_rows(instruction: Instruction, across: str | None) -> Step:
    """Each lane picks one of its row of 16, or of the row beside it, by four bits of two scalars."""
    index, (read, low, high) = instruction.operands[0].index, sources(instruction, ["b32"] * 3)
    reads_disabled, zero_for_none = instruction.modifier("op_sel", [0, 0])[:2]
    lane = np.arange(instruction.target.lanes)
    row = lane & ~15 ^ (16 if across else 0)

    def step(waves: Waves) -> None:
        source = row + (np.where(lane % 16 < 8, low(waves), high(waves)) >> lane % 8 * 4 & 15)
        values = _gather(waves, read(waves), source)
        if waves.lanes is not None and not reads_disabled:
            values = np.where(_gather(waves, waves.lanes, source), values, waves.registers[index] * (1 - zero_for_none))
        waves.set_vector(index, values)

    return step


@builds(r"v_permlane(16|32)_swap_b32")
def _swap_rows(instruction: Instruction, size: str) -> Step:
    """The first register's odd rows change places with the second's even ones."""
    first, second = (operand.index for operand in instruction.operands)
    lane = np.arange(instruction.target.lanes)
    odd, other = lane & int(size) != 0, lane ^ int(size)

    def step(waves: Waves) -> None:
        a, b = waves.registers[first], waves.registers[second]
        waves.set_vector(first, np.where(odd, b.take(other, 1), a))
        waves.set_vector(second, np.where(odd, b, a.take(other, 1)))

    return step


@builds(r"ds_bpermute_b32")
def _permute(instruction: Instruction) -> Step:
    index, (address, read) = instruction.operands[0].index, sources(instruction, ["u32", "b32"])
    offset = instruction.modifier("offset", 0)

    def step(waves: Waves) -> None:
        source = (address(waves) + offset >> 2) % waves.shape[1]
        waves.set_vector(index, _gather(waves, _from_enabled(waves, read(waves)), source))

    return step


@builds(r"ds_swizzle_b32")
def _swizzle(instruction: Instruction) -> Step:
    form, *values = str(instruction.modifier("offset")).removeprefix("swizzle(").removesuffix(")").split(",")
    lane, read = np.arange(instruction.target.lanes), bits_of(instruction.operands[1])
    match form:
        case "SWAP":
            source = lane ^ int(values[0])
        case "REVERSE":
            source = lane ^ int(values[0]) - 1
        case "BROADCAST":
            source = lane & -int(values[0]) | int(values[1])
        case "QUAD_PERM":
            source = lane & ~3 | np.array([int(value) for value in values])[lane & 3]
        case "BITMASK_PERM":  # a letter for each bit of the lane's number: clear, set, pass or invert
            source = lane & 32
            for bit, letter in enumerate(reversed(values[0].strip('"'))):
                source = source | (lane & 0, lane | -1, lane, ~lane)["01pi".index(letter)] & 1 << bit
        case _:
            raise NotImplementedError("the pattern in")
    write = set_value(instruction.operands[0], "b32")
    return applying(lambda offered: offered.take(source, 1), write, [lambda waves: _from_enabled(waves, read(waves))])
