"""IQ4_NL: 32 codes of 4 bits, which stand for unevenly spaced levels, and a scale."""

from __future__ import annotations

import torch

from truetile.formats.format import Format, Levels
from truetile.formats.gguf.blocks import Quantised, unpack, word
from truetile.formats.language import constexpr_function, interleave, jit, nvidia_generation, spread, tl
from truetile.formats.scalings import single

_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@constexpr_function
def _table_word(index: int) -> int:
    """Four levels, each plus 128 in a byte, as an int32."""
    return int.from_bytes(bytes(level + 128 for level in _TABLE[4 * index :][:4]), "little", signed=True)


@constexpr_function
def _look_up_assembly() -> str:
    """A byte permute looks four codes up in half of the table, and another picks a half for each."""
    first, second, third, fourth = (_table_word(index) & 0xFFFFFFFF for index in range(4))
    look_up = (
        f"prmt.b32 lower, {first}, {second}, index; prmt.b32 upper, {third}, {fourth}, index; "
        "prmt.b32 {}, lower, upper, pick;"
    )
    return (
        "{.reg .b32 index, pick, lower, upper, even, odd; and.b32 index, $2, 0x77777777; "
        f"shr.u32 pick, $2, 1; lop3.b32 pick, pick, 0x44444444, 0x32103210, 0xea; {look_up.format('even')} "
        f"shr.u32 index, index, 16; shr.u32 pick, pick, 16; {look_up.format('odd')} "
        "prmt.b32 $0, even, odd, 0x5410; prmt.b32 $1, even, odd, 0x7632;}"
    )


@jit
def _look_up(codes: tl.tensor) -> tl.tensor:
    later = (codes & 4) != 0
    lower, upper = tl.where(later, _table_word(1), _table_word(0)), tl.where(later, _table_word(3), _table_word(2))
    return tl.where((codes & 8) != 0, upper, lower) >> ((codes & 3) << 3) & 255


@jit
def _levels(words: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    if nvidia_generation() > 0 and PAIRS >= 4:
        early, late = tl.inline_asm_elementwise(_look_up_assembly(), "=r,=r,r", [words], (tl.int32, tl.int32), True, 1)
        pairs = spread(interleave(early, late), PAIRS, 8) & 0xFF00FF
    else:
        codes = spread(words, PAIRS, 4)
        pairs = _look_up(codes) | _look_up(codes >> 16) << 16
    return pairs


def _split(scale: torch.Tensor, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return unpack(codes, 4, 16), word(scale)


LEVELS = Levels(_TABLE, _levels, zero=128)
TYPE = Quantised(Format("IQ4_NL", 4, single(32), levels=LEVELS), (2, 16), _split)
