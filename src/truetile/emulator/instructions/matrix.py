"""MFMA and WMMA: a wave multiplies two tiles that are spread over its lanes."""

import numpy as np

from truetile.emulator.instructions.table import builds
from truetile.emulator.memory import Array
from truetile.emulator.numbers import TYPES, from_bits
from truetile.emulator.operands import value_of
from truetile.emulator.syntax import Instruction, Operand
from truetile.emulator.target import EmulationError
from truetile.emulator.waves import Step, Waves


@builds(r"v_(?:mfma|wmma)_f32_(16x16|32x32)x(\d+)_?(f32|f16|bf16)(?:_1k)?")
def _multiply(instruction: Instruction, shape: str, depth: str, kind: str) -> Step:
    """The products and the addend are summed in float64, and rounded once."""
    instruction.ignore("matrix_a_reuse", "matrix_b_reuse")
    (out, a, b, addend), target, size = instruction.operands, instruction.target, int(shape[:2])
    groups, doubled = target.lanes // size, target.generation == 11
    if out.count * groups != size or a.count * (1 if kind == "f32" else 2) * groups != int(depth) << doubled:
        raise NotImplementedError("the shape of")

    # Lane `l` holds part of row `l % size` of A, of that column of B, and of that column of the result.
    register, (group, column) = np.arange(out.count)[:, None], np.divmod(np.arange(target.lanes), size)
    if target.generation == 9:
        row = (register // 4 * groups + group) * 4 + register % 4
    else:
        row = 2 * register + group if doubled else 8 * group + register
    places, constant = row * size + column, value_of(addend, "f32")

    def tile(waves: Waves, operand: Operand) -> Array:
        words = np.array(waves.registers[operand.span]).reshape(operand.count, -1, groups, size)
        if doubled:
            differs = (words[:, :, 0] != words[:, :, 1]).any((0, 2))
            if (differs if waves.running is None else differs & waves.running[:, 0]).any():
                raise EmulationError("needs the same operands in both halves of a wave, and they differ")
            words = words[:, :, :1]
        rows = np.ascontiguousarray(words.transpose(1, 3, 2, 0)).reshape(waves.shape[0], size, -1)
        return (from_bits(rows.view(np.uint16), kind) if kind == "bf16" else rows.view(TYPES[kind])).astype(np.float64)

    def step(waves: Waves) -> None:
        product = tile(waves, a) @ tile(waves, b).transpose(0, 2, 1)
        sums = product.reshape(waves.shape[0], -1).take(places, 1).transpose(1, 0, 2)
        sums += constant(waves) if addend.first is None else np.array(waves.registers[addend.span]).view(np.float32)
        words = sums.astype(np.float32, order="C").view(np.uint32)
        if waves.running is not None:  # EXEC does not count
            words = np.where(waves.running, words, waves.registers[out.span])
        waves.registers[out.span] = words

    return step
