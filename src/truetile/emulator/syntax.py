"""Reads one line of AMDGCN assembly."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from truetile.emulator.target import Target

# All registers are numbered in one range: the scalar ones as the hardware does, SCC, MODE, then the vector ones.
VCC, TTMP, M0, EXEC, SCC, MODE = 106, 108, 124, 126, 128, 129
VECTOR, ACCUMULATOR, REGISTERS = 130, 130 + 1024, 130 + 1024 + 256

_FILES = {"s": 0, "ttmp": TTMP, "v": VECTOR, "a": ACCUMULATOR}
_NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "src_scc": (SCC, 1),
}
_REGISTER = re.compile(r"(v|s|a|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?")
_INTEGER, _REAL = re.compile(r"-?(0x[0-9a-f]+|\d+)"), re.compile(r"-?\d+\.\d+")
_WRAPPERS: dict[str, dict[str, Any]] = {
    r"-(.+)|neg\((.+)\)": {"negated": True},
    r"\|(.+)\||abs\((.+)\)": {"absolute": True},
    r"sext\((.+)\)": {"extended": True},
    r"lit(?:64)?\((.+)\)": {},
}
_WORD = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_SPELLING = re.compile(r"(?<=^v)_dual|_nc(?=_)|_num(?=_)|(_e32|_e64|_sdwa|_dpp)+$")
# gfx1250 reaches registers past v255 through a mode, and the compiler notes in a comment which one is meant.
_HIGH_REGISTER = re.compile(r"v(?:\d+|\[\d+:\d+\])(?:\.[lh])?(\|?) /\*(v[^*]+)\*/")


@dataclass(frozen=True, eq=False)
class Operand:
    """A run of registers, or with `first` None a constant.

    Each spelling is parsed into one object, which is equal only to itself: the constants 1 and 1.0 have other bits.
    """

    first: int | None = None
    count: int = 1
    constant: int | float = 0
    high: bool = False  # the upper 16 bits
    negated: bool = False
    absolute: bool = False
    extended: bool = False  # a selected byte or word is sign-extended

    @property
    def index(self) -> int:
        if self.first is None:
            raise NotImplementedError("a constant where a register belongs")
        return self.first

    @property
    def span(self) -> slice:
        return slice(self.index, self.index + self.count)

    @property
    def is_vector(self) -> bool:
        return self.first is not None and self.first >= VECTOR


@dataclass
class Instruction:
    """A name without its encoding, with operands and modifiers. A modifier that nothing asks for is refused."""

    target: Target
    name: str
    operands: list[Operand]
    modifiers: dict[str, Any]
    unread: set[str] = field(default_factory=set)

    def modifier(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return self.modifiers.get(name, default)

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def mask(self, first: int) -> Operand:
        """VCC or EXEC, at this chip's width."""
        return Operand(first, self.target.lanes // 32)


def parse(text: str, target: Target) -> Instruction:
    name, *words = _WORD.findall(_HIGH_REGISTER.sub(r"\2\1", text) if "/*" in text else text)
    operands, modifiers = [], {}
    for word in words:
        if (operand := _operand(word)) is not None:
            operands.append(operand)
        else:
            key, value = (word[:5], word[5:]) if word.startswith("hwreg(") else word.partition(":")[::2]
            modifiers[key] = _value(value)
    return Instruction(target, _SPELLING.sub("", name), operands, modifiers, set(modifiers))


def _value(text: str) -> Any:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if _INTEGER.fullmatch(text) else text or True


@cache
def _operand(word: str) -> Operand | None:
    if found := _REGISTER.fullmatch(word):
        file, only, first, last, half = found.groups()
        return Operand(_FILES[file] + int(only or first), 1 if only else int(last) - int(first) + 1, high=half == ".h")
    if word in _NAMED:
        return Operand(*_NAMED[word])
    if word in ("null", "off"):
        return Operand()
    if _INTEGER.fullmatch(word):
        return Operand(constant=int(word, 0))
    if _REAL.fullmatch(word):
        return Operand(constant=float(word))
    for pattern, change in _WRAPPERS.items():
        if (found := re.fullmatch(pattern, word)) and (inner := _operand(found[found.lastindex or 0])):
            return replace(inner, **change)
    return None
