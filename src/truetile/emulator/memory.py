"""Memories that many lanes access at once. An access outside them raises."""

import ctypes
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from truetile.emulator.target import EmulationError

Array: TypeAlias = NDArray[Any]

POISON = 0x7FC07FC0  # what nothing has written: NaN as fp32, fp16 and bf16, and a wild integer


class Region:
    """Bytes that can be read and written in pieces of any size, at any alignment."""

    def __init__(self, data: Array) -> None:
        self.data = data
        self._pieces: dict[int, Array] = {}

    def pieces(self, size: int) -> Array:
        """A view whose item `i` is the `size` bytes from byte `i`."""
        if size not in self._pieces:
            count = max(len(self.data) - size + 1, 0)
            self._pieces[size] = np.ndarray((count,), piece_type(size), self.data, strides=(1,))
        return self._pieces[size]


def piece_type(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _bytes_at(address: int, size: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


class GlobalMemory:
    """The launch's tensors, at their own addresses in this process."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        merged: list[list[int]] = []  # two storages may overlap, as slices of one mapped file do
        for start, size in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], start + size)
            elif size:
                merged.append([start, start + size])
        self._starts = [start for start, _ in merged]
        self._regions = [Region(_bytes_at(start, end - start)) for start, end in merged]

    def read(self, addresses: Array, size: int) -> Array:
        found = np.empty(addresses.shape, piece_type(size))
        for which, pieces, offsets in self._locate(addresses, size, "reads"):
            found[which] = pieces[offsets]
        return found

    def write(self, addresses: Array, values: Array) -> None:
        for which, pieces, offsets in self._locate(addresses, values.itemsize, "writes"):
            pieces[offsets] = values[which]

    def _locate(self, addresses: Array, size: int, verb: str) -> Iterator[tuple[Any, Array, Array]]:
        if addresses.size == 0:
            return
        lowest, highest = int(addresses.min()), int(addresses.max())
        number = bisect_right(self._starts, lowest) - 1
        if number >= 0:
            start, region = self._starts[number], self._regions[number]
            last = start + len(region.data) - size
            if highest <= last:
                yield ..., region.pieces(size), addresses - start
                return
            if lowest <= last:
                for part in (within := addresses <= last, ~within):
                    for which, pieces, offsets in self._locate(addresses[part], size, verb):
                        yield tuple(axis[which] for axis in part.nonzero()), pieces, offsets
                return
        where = f"at byte {lowest - start} of a tensor of {len(region.data)}" if number >= 0 else f"at {lowest:#x}"
        raise EmulationError(f"{verb} {size} bytes outside the launch's tensors, {where}")


class OwnedMemory:
    """Equal blocks, each with its own addresses from zero: a program's LDS, or a lane's scratch."""

    def __init__(self, name: str, owners: int, size: int) -> None:
        self.name, self.size, self._stride = name, size, -(-size // 4) * 4
        self._region = Region(np.full(owners * self._stride // 4, POISON, np.uint32).view(np.uint8))

    def read(self, addresses: Array, size: int) -> Array:
        return self._region.pieces(size)[addresses]

    def write(self, addresses: Array, values: Array) -> None:
        self._region.pieces(values.itemsize)[addresses] = values

    def locate(self, owners: Array, offsets: Array, size: int, lanes: Array | None) -> Array:
        """The addresses of unsigned `offsets` in their owners' blocks. Only `lanes`, or all, need be in range."""
        highest = int(offsets.max() if lanes is None else np.where(lanes, offsets, 0).max())
        if highest + size > self.size and (lanes is None or lanes.any()):
            raise EmulationError(f"touches {size} bytes at byte {highest} of {self.name}, which has {self.size}")
        return owners * self._stride + offsets
