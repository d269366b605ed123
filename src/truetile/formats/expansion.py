"""From a slab's words to its weights, on the device. Triton and Gluon kernels both call it.

Every tensor is [any, any, words or entries], and nothing moves along the first two axes, so nothing leaves its thread.
"""

from __future__ import annotations

from typing import Any

from truetile.formats.language import (
    constexpr_function,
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
    elif DECODER.levels is None:
        weights = _in_32_bits(low & LOW.mask | high, fields, DECODER)
    else:
        weights = _in_32_bits(DECODER.levels(words[0], PAIRS), fields, DECODER)
    return weights


@jit
def _entries(words: tl.tensor, PAIRS: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """A field's entries, each alone in a word."""
    return spread(words, (PAIRS * 8 + FIELD.span - 1) // FIELD.span, FIELD.bits) & FIELD.mask


@jit
def _in_32_bits(pairs: tl.tensor, fields: tl.tuple, DECODER: tl.constexpr) -> tl.tensor:
    """`pairs` holds two float16 a word, each `(level + zero) / factor`. Undoing those powers of two is exact."""
    PAIRS: tl.constexpr = pairs.shape[2]
    levels, scaling = widen_pairs(pairs), DECODER.scaling(fields, DECODER.factor)
    if DECODER.zero != 0:
        scaling = (scaling[0], scaling[0] * (-1.0 / DECODER.factor * DECODER.zero))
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
