"""From a slab's words to its weights, on the device. Triton and Gluon kernels both call it.

Every tensor is [any, any, words or entries], and nothing moves along the first two axes, so nothing leaves its thread.
"""

from __future__ import annotations

from typing import Any

from truetile.formats.format import SUBNORMAL_FACTOR
from truetile.formats.language import (
    constexpr_function,
    interleave,
    jit,
    nvidia_generation,
    repeat,
    spread,
    tl,
    unpair,
    widen_pairs,
)


@constexpr_function
def field_count(decoder: Any) -> int:
    return len(decoder.layout.fields)


@constexpr_function
def field_of(decoder: Any, index: int) -> Any:
    return decoder.layout.fields[index]


@jit
def expand(words: tl.tuple, PAIRS: tl.constexpr, DECODER: tl.constexpr) -> tl.tensor:
    """The first PAIRS pairs of weights in each field's words, as [any, any, PAIRS, 2] in the activation type."""
    PLANES: tl.constexpr = DECODER.planes
    LOW: tl.constexpr = field_of(DECODER, 0)
    low = spread(words[0], PAIRS, LOW.bits)
    high = low & 0 if PLANES == 1 else _entries(words[1], PAIRS, field_of(DECODER, 1)) << LOW.bits
    fields = ()
    for index in tl.static_range(PLANES, field_count(DECODER)):
        fields += (_entries(words[index], PAIRS, field_of(DECODER, index)),)  # type: ignore[assignment]
    if DECODER.narrow and nvidia_generation() > 0:
        weights = _in_16_bits(low, high, fields[0], DECODER)  # type: ignore[misc]
    elif DECODER.subnormal and nvidia_generation() > 0 and PAIRS >= 4:
        weights = _in_32_bits(_as_subnormals(words[0]), fields, _subnormal_factor(), DECODER)
    elif DECODER.levels is None:
        weights = _in_32_bits(widen_pairs(low & LOW.mask | high), fields, DECODER.factor, DECODER)
    else:
        weights = _in_32_bits(widen_pairs(DECODER.levels(words[0], PAIRS)), fields, DECODER.factor, DECODER)
    return weights


@jit
def _entries(words: tl.tensor, PAIRS: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """A field's entries, each alone in a word."""
    return spread(words, (PAIRS * 8 + FIELD.span - 1) // FIELD.span, FIELD.bits) & FIELD.mask


@constexpr_function
def _subnormal_factor() -> float:
    return SUBNORMAL_FACTOR


@constexpr_function
def _subnormal_assembly() -> str:
    """One instruction takes a code from its byte: a permute for the low ones, and on another pipe a dot product."""
    steps = ["shl.b32 low, $8, 3", "and.b32 low, low, 0x78787878", "and.b32 high, $8, 0xf0f0f0f0"]
    for byte in range(4):
        steps.append(f"prmt.b32 ${2 * byte}, low, 0, 0x4{byte}44")
        steps.append(f"dp2a.{('lo', 'hi')[byte // 2]}.u32.u32 ${2 * byte + 1}, {0x8000 << byte % 2 * 16}, high, 0")
    return f"{{.reg .b32 low, high; {'; '.join(steps)};}}"


@jit
def _as_subnormals(words: tl.tensor) -> tl.tensor:
    """Every code of a plane of 4 bits, over SUBNORMAL_FACTOR, as [any, any, pairs, 2]."""
    codes = tl.inline_asm_elementwise(_subnormal_assembly(), "=r," * 8 + "r", [words], (tl.int32,) * 8, True, 1)
    first = interleave(interleave(codes[0], codes[2]), interleave(codes[1], codes[3]))
    second = interleave(interleave(codes[4], codes[6]), interleave(codes[5], codes[7]))
    return tl.join(first, second).to(tl.float32, bitcast=True)


@jit
def _in_32_bits(levels: tl.tensor, fields: tl.tuple, FACTOR: tl.constexpr, DECODER: tl.constexpr) -> tl.tensor:
    """`levels` holds pairs of float32, each `(level + zero) / FACTOR`. Undoing those powers of two is exact."""
    PAIRS: tl.constexpr = levels.shape[2]
    scaling = DECODER.scaling(fields, FACTOR)
    if DECODER.zero != 0:
        scaling = (scaling[0], scaling[0] * (-1.0 / FACTOR * DECODER.zero))
    scales = _for_each_weight(scaling[0], PAIRS)
    if len(scaling) == 1:
        weights = levels * scales
    elif DECODER.exact:
        weights = tl.fma(levels, scales, _for_each_weight(scaling[1], PAIRS))
    else:
        weights = levels * scales + _for_each_weight(scaling[1], PAIRS)
    return weights.to(DECODER.dtype)


@jit
def _for_each_weight(entries: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    entries = repeat(entries, PAIRS)
    return tl.join(entries, entries)


@constexpr_function
def _narrow_assembly(decoder: Any) -> str:
    """Set in the mantissa of 128 or 1024, a code adds itself to it, and the subtraction that follows is exact."""
    kind, base, one = ("bf16x2", 0x4300, 0x3F80) if decoder.dtype == tl.bfloat16 else ("f16x2", 0x6400, 0x3C00)
    return (
        f"{{.reg .b32 level, one, back; or.b32 level, $2, {base * 0x10001}; "
        f"lop3.b32 level, $1, {decoder.layout.planes[0].mask}, level, 0xea; "
        f"mov.b32 one, {one * 0x10001}; mov.b32 back, {(0x8000 | base | decoder.zero) * 0x10001}; "
        f"fma.rn.{kind} level, level, one, back; fma.rn.{kind} $0, level, $3, $4;}}"
    )


@jit
def _in_16_bits(low: tl.tensor, high: tl.tensor, scaling: tl.tensor, DECODER: tl.constexpr) -> tl.tensor:
    """Two weights an instruction. The host has proved that this rounds as `_in_32_bits` does."""
    scales = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x1010;", "=r,r", [scaling], tl.int32, True, 1)
    offsets = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x3232;", "=r,r", [scaling], tl.int32, True, 1)
    operands = (low, high, repeat(scales, low.shape[2]), repeat(offsets, low.shape[2]))
    weights = tl.inline_asm_elementwise(_narrow_assembly(DECODER), "=r,r,r,r,r", operands, tl.int32, True, 1)
    return unpair(weights, DECODER.dtype)
