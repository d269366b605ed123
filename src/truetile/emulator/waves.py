"""The state of many waves, which execute each instruction together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from truetile.emulator.memory import POISON, Array, GlobalMemory, OwnedMemory
from truetile.emulator.syntax import EXEC, MODE, REGISTERS, SCC, VECTOR


@dataclass(frozen=True)
class Memories:
    tensors: GlobalMemory
    lds: OwnedMemory
    scratch: OwnedMemory


class Waves:
    """A register is a uint32 array with a row for each wave, and one column if scalar or a column for each lane.

    Such an array is never changed, only replaced. So a move copies nothing, and a source outlives its overwriting.
    """

    def __init__(self, programs: Array, threads: Array, memories: Memories) -> None:
        self.memories = memories
        self.programs = programs  # a column: whose LDS each wave uses
        self.threads = threads  # whose scratch each lane uses
        self.shape = count, _ = threads.shape
        self.block = np.zeros(count, np.int64)  # which block of code each wave runs next
        self.waiting = np.zeros(count, np.bool_)  # at a barrier
        self.registers: list[Array] = [np.full((count, 1), POISON, np.uint32)] * VECTOR
        self.registers += [np.full(self.shape, POISON, np.uint32)] * (REGISTERS - VECTOR)
        self.registers[EXEC] = self.registers[EXEC + 1] = np.full((count, 1), 0xFFFFFFFF, np.uint32)
        self.registers[SCC] = self.registers[MODE] = np.zeros((count, 1), np.uint32)
        self.running: Array | None = None  # a column of the waves that are at this instruction; None is all
        self.lanes: Array | None = None  # the lanes that EXEC enables in those waves; None is all

    def run_only(self, waves: Array | None) -> None:
        if waves is not None or self.running is not None:
            self.running = None if waves is None else waves[:, None]
            self._find_lanes()

    def keep_only(self, waves: Array) -> None:
        """Forget the others, which have ended."""
        distinct = {id(register): register for register in self.registers}
        kept = {key: register[waves] for key, register in distinct.items()}
        self.registers = [kept[id(register)] for register in self.registers]
        self.programs, self.threads = self.programs[waves], self.threads[waves]
        self.block, self.waiting = self.block[waves], self.waiting[waves]
        self.shape, self.running = self.threads.shape, None
        self._find_lanes()

    def set_scalar(self, index: int, words: Array) -> None:
        if self.running is not None:
            words = np.where(self.running, words, self.registers[index])
        elif len(words) != self.shape[0]:
            words = words.repeat(self.shape[0], 0)
        self.registers[index] = words
        if index in (EXEC, EXEC + 1):
            self._find_lanes()

    def set_vector(self, index: int, words: Array) -> None:
        if self.lanes is not None:
            words = np.where(self.lanes, words, self.registers[index])
        elif words.shape != self.shape:
            words = self.spread(words)
        self.registers[index] = words

    def spread(self, values: Array) -> Array:
        """Give a scalar or a constant to every lane."""
        if values.shape == self.shape:
            return values
        spread = np.empty(self.shape, values.dtype)
        spread[...] = values
        return spread

    def enabled(self) -> Array:
        return np.ones(self.shape, np.bool_) if self.lanes is None else self.lanes

    def mask(self, index: int) -> Array:
        """The scalar registers from `index`, as a truth value for each lane."""
        words = self.registers[index] if self.shape[1] == 32 else np.concatenate(self.registers[index : index + 2], 1)
        return np.unpackbits(words.view(np.uint8), 1, bitorder="little").view(np.bool_)

    def set_mask(self, index: int, truths: Array) -> None:
        """Write a bit for each lane. A disabled lane's is zero."""
        truths = self.spread(truths) if self.lanes is None else truths & self.lanes
        words = np.packbits(np.ascontiguousarray(truths), 1, bitorder="little").view(np.uint32)
        for word in range(words.shape[1]):
            self.set_scalar(index + word, words[:, word : word + 1])

    def _find_lanes(self) -> None:
        lanes = self.mask(EXEC) if self.running is None else self.mask(EXEC) & self.running
        self.lanes = None if lanes.all() else lanes


Step: TypeAlias = Callable[[Waves], None]
