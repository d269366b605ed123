"""What loads and stores share, whichever memory they use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from truetile.emulator.instructions.table import one_of
from truetile.emulator.memory import Array, GlobalMemory, OwnedMemory, piece_type
from truetile.emulator.numbers import sign_extended
from truetile.emulator.operands import set_field
from truetile.emulator.syntax import Operand
from truetile.emulator.waves import Step, Waves

SIZES = {
    name: size
    for size, names in {
        1: "byte ubyte sbyte b8 u8 i8",
        2: "short ushort sshort b16 u16 i16",
        4: "dword b32",
        8: "dwordx2 b64",
        12: "dwordx3 b96",
        16: "dwordx4 b128",
        32: "dwordx8 b256",
        64: "dwordx16 b512",
    }.items()
    for name in names.split()
}
SIZE = one_of(SIZES)
HALF = "(_d16|_d16_hi)?"
CACHE_HINTS = ("glc", "slc", "dlc", "sc0", "sc1", "nt", "nv", "th", "scope")


@dataclass(frozen=True)
class Access:
    """Where each lane reads or writes `size` bytes. A lane that is not among `lanes` reads zeros."""

    memory: GlobalMemory | OwnedMemory
    addresses: Array
    size: int
    lanes: Array | None  # None is all

    def read(self) -> Array:
        if self.lanes is None:
            return self.memory.read(self.addresses, self.size)
        pieces = np.zeros(self.lanes.shape, piece_type(self.size))
        pieces[self.lanes] = self.memory.read(self.addresses[self.lanes], self.size)
        return pieces

    def write(self, pieces: Array) -> None:
        if self.lanes is None:
            self.memory.write(self.addresses, pieces)
        else:
            self.memory.write(self.addresses[self.lanes], pieces[self.lanes])


Locate: TypeAlias = Callable[[Waves], Access]


def in_lds(waves: Waves, offsets: Array, size: int, lanes: Array | None) -> Access:
    lds = waves.memories.lds
    return Access(lds, lds.locate(waves.programs, offsets, size, lanes), size, lanes)


def unmasked(waves: Waves, addresses: Array) -> Array:
    """On gfx1250 Triton masks a lane by an LDS address of 2**31 - 1 or more, which the hardware passes over."""
    return waves.enabled() & (addresses < 2**31 - 1)


def words_of(pieces: Array) -> Array:
    """Pieces of whole words, as one array of lanes for each word."""
    return pieces.view(np.uint32).reshape(*pieces.shape, -1).transpose(2, 0, 1).copy()


def widened(pieces: Array, size_name: str) -> Array:
    """Bytes or halves as words."""
    words, signed = pieces.astype(np.uint32), size_name in ("sbyte", "sshort", "i8", "i16")
    return sign_extended(words, 8 * pieces.itemsize).view(np.uint32) if signed else words


def set_words(waves: Waves, first: int, pieces: Array) -> None:
    for index, words in enumerate(words_of(pieces), first):
        waves.set_vector(index, words)


def loading(locate: Locate, operand: Operand, size_name: str, half: str | None) -> Step:
    index = operand.index
    if SIZES[size_name] >= 4:
        return lambda waves: set_words(waves, index, locate(waves).read())
    if half is None:
        return lambda waves: waves.set_vector(index, widened(locate(waves).read(), size_name))
    write = set_field(operand, "b32", 16 * (half == "_d16_hi"), 16)
    return lambda waves: write(waves, widened(locate(waves).read(), size_name))


def storing(locate: Locate, operand: Operand, size_name: str, half: str | None) -> Step:
    span, dtype = operand.span, piece_type(SIZES[size_name])
    if dtype.itemsize > 4:
        return lambda waves: locate(waves).write(np.stack(waves.registers[span], 2).view(dtype)[:, :, 0])
    shift = 16 * (half == "_d16_hi" or operand.high)
    return lambda waves: locate(waves).write((waves.registers[span.start] >> shift).astype(dtype))
