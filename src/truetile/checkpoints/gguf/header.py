"""A check of a GGUF header, in bounded time and memory, that makes it safe to hand to the `gguf` package.

That package's reader believes every count, and spends seconds on a vocabulary. So this walk also keeps the arrays.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from truetile.checkpoints.folder import refuse_lfs_pointer
from truetile.errors import CheckpointError, UnsupportedError
from truetile.formats.gguf import TYPES

# Each is several times what the largest published file has.
_MOST_BYTES, _MOST_KEYS, _MOST_TENSORS, _MOST_ITEMS = 2**27, 2**12, 2**14, 2**22
_LONGEST_NAME, _MOST_AXES = 1024, 4

_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


@dataclass(frozen=True)
class Array:
    items: list[Any]
    size: int  # in bytes, from its item type on


def check_header(path: Path) -> dict[int, Array]:
    """Refuse a file whose header or tensors do not fit in it. Returns the metadata's arrays, by offset."""
    with path.open("rb") as file:
        start = file.read(24)
        refuse_lfs_pointer(path, start)
        if not start.startswith(b"GGUF"):
            raise CheckpointError(f"{path} does not start with GGUF, so it is corrupt or another kind: fetch it again")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Walk(path, data).run()


class _Walk:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.end = path, data, 4, min(len(data), _MOST_BYTES)
        self.items_left = _MOST_ITEMS
        self.arrays: dict[int, Array] = {}

    def run(self) -> dict[int, Array]:
        if (version := self.number("I")) not in (2, 3):
            kind = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise UnsupportedError(f"{self.path} is a {kind} GGUF: use a little-endian file of version 2 or 3")
        tensors, keys = self.count("tensors", _MOST_TENSORS), self.count("keys", _MOST_KEYS)
        alignment = 32
        for _ in range(keys):
            key, value = self.name(), self.value()
            if key == "general.alignment":
                if type(value) is not int or value < 4 or value.bit_count() != 1:
                    self.refuse(f"general.alignment is {value!r:.40}")
                alignment = value
        spans = sorted(self.tensor() for _ in range(tensors))
        data_start, reached = self.at + -self.at % alignment, 0
        for start, end, name in spans:
            if start % alignment or start < reached:
                self.refuse(f"tensor {name} is misaligned or overlaps another")
            reached = end
        if spans and data_start + reached > len(self.data):
            self.refuse(f"it has {len(self.data):,} bytes and its tensors need {data_start + reached:,}")
        return self.arrays

    def refuse(self, why: str) -> NoReturn:
        raise CheckpointError(f"{self.path} is truncated or corrupt ({why}): delete it and fetch it again")

    def take(self, size: int) -> int:
        """Step over some bytes, and return where they start."""
        if self.at + size > self.end:
            self.refuse(f"its header claims {size:,} bytes at byte {self.at:,}")
        self.at += size
        return self.at - size

    def number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self.data, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            self.refuse(f"its header claims {count:,} {what}")
        return count

    def name(self) -> str:
        start = self.take(self.count("bytes in a name", _LONGEST_NAME))
        name = self.data[start : self.at].decode(errors="surrogateescape")
        if not name.isprintable():
            self.refuse(f"the name at byte {start:,} is not text")
        return name

    def code(self, kind: int) -> str:
        if kind not in _SCALARS:
            self.refuse(f"a value of type {kind} lies before byte {self.at:,}")
        return _SCALARS[GGUFValueType(kind)]

    def value(self) -> Any:
        """Step over a value, and return it if it is a number."""
        kind, start = self.number("I"), self.at
        if kind == GGUFValueType.STRING:
            self.take(self.number("Q"))
        elif kind == GGUFValueType.ARRAY:
            self.arrays[start] = Array(self.items(), self.at - start)
        else:
            return self.number(self.code(kind))
        return None

    def items(self) -> list[Any]:
        kind, count = self.number("I"), self.count("items in an array", self.items_left)
        self.items_left -= count
        if kind != GGUFValueType.STRING:
            layout = f"<{count}{self.code(kind)}"
            return list(struct.unpack_from(layout, self.data, self.take(struct.calcsize(layout))))
        data, take, length, strings = self.data, self.take, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = take(length(data, take(8))[0])
            strings.append(data[start : self.at].decode(errors="replace"))
        return strings

    def tensor(self) -> tuple[int, int, str]:
        """Where a tensor starts and ends within the data, and its name."""
        name = self.name()
        sizes = [self.number("Q") for _ in range(self.count("axes in a tensor", _MOST_AXES, "I"))]
        kind, start = self.number("I"), self.number("Q")
        if _TYPE_NAMES.get(kind) not in TYPES:
            raise UnsupportedError(
                f"tensor {name} of {self.path} has type {_TYPE_NAMES.get(kind, kind)}, which is not supported: "
                f"use a file with only {', '.join(TYPES)}"
            )
        block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        if not sizes or not all(sizes) or sizes[0] % block:
            self.refuse(f"tensor {name} of type {_TYPE_NAMES[kind]} has shape {tuple(reversed(sizes))}")
        return start, start + math.prod(sizes) // block * block_bytes, name
