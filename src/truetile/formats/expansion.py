"""From a slab's words to its weights, on the device. Triton and Gluon kernels both call it.

Every tensor is [any, any, words or entries], and nothing moves along the first two axes, so nothing leaves its thread.
"""

from __future__ import annotations

from typing import Any

from truetile.formats.language import constexpr_function, interleave, jit, repeat, tl, unpair
from truetile.runtime.device import INTERPRETING


@constexpr_function
def field_count(decoder: Any) -> int:
    return len(decoder.layout.fields)


@constexpr_function
def field_of(decoder: Any, index: int) -> Any:
    return decoder.layout.fields[index]


@constexpr_function
def nvidia_generation() -> int:
    """The compute capability being compiled for, such as 90, or 0 for any other target."""
    target = None if INTERPRETING else tl.target_info.current_target()
    return target.arch if target is not None and target.backend == "cuda" else 0


@jit
def expand(words: tl.tuple, PAIRS: tl.constexpr, DECODER: tl.constexpr) -> tl.tensor:
    """The first PAIRS pairs of weights in each field's words, as [any, any, PAIRS, 2] in the activation type."""
    PLANES: tl.constexpr = DECODER.planes
    pairs = _entries(words[0], PAIRS, field_of(DECODER, 0))
    if PLANES == 2:
        pairs |= _entries(words[1], PAIRS, field_of(DECODER, 1)) << field_of(DECODER, 0).bits
    fields = ()
    for index in tl.static_range(PLANES, field_count(DECODER)):
        fields += (_entries(words[index], PAIRS, field_of(DECODER, index)),)  # type: ignore[assignment]
    if DECODER.narrow and nvidia_generation() > 0:
        weights = _in_16_bits(pairs, fields[0], DECODER)  # type: ignore[misc]
    else:
        weights = _in_32_bits(pairs, fields, DECODER).to(DECODER.dtype)
    return weights


@jit
def _entries(words: tl.tensor, PAIRS: tl.constexpr, FIELD: tl.constexpr) -> tl.tensor:
    """A field's entries, each alone in a word."""
    EACH: tl.constexpr = (PAIRS * 8 + FIELD.span - 1) // FIELD.span // words.shape[2]
    for level in tl.static_range(1, 5):
        if EACH >> level > 0:
            words = interleave(words, words >> (EACH >> level) * FIELD.bits)
    if FIELD.bits < 32:
        words &= ((1 << FIELD.bits) - 1) * (1 if FIELD.lanes == 1 else 0x10001)
    return words


@jit
def _in_32_bits(pairs: tl.tensor, fields: tl.tuple, DECODER: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = pairs.shape[2]
    scaling = DECODER.scaling(fields)
    scales, offsets = scaling[0], scaling[1] if len(scaling) == 2 else None
    if DECODER.levels is not None:
        levels = DECODER.levels(pairs)
    else:
        # Read as a float16, a code is itself times 2^-24. Widening that is cheaper than converting an integer.
        levels = unpair(pairs, tl.float16).to(tl.float32)
        if DECODER.zero != 0:
            offsets = scales * -DECODER.zero
        scales *= 16777216.0
    scales = _for_each_weight(scales, PAIRS)
    if offsets is None:
        weights = levels * scales
    elif DECODER.exact:
        weights = tl.fma(levels, scales, _for_each_weight(offsets, PAIRS))
    else:
        weights = levels * scales + _for_each_weight(offsets, PAIRS)
    return weights


@jit
def _for_each_weight(entries: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    entries = repeat(entries, PAIRS)
    return tl.join(entries, entries)


@constexpr_function
def _narrow_assembly(decoder: Any) -> str:
    """Set in the mantissa of 128 or 1024, a code adds itself to it. The subtraction that follows is exact."""
    kind, base, one = ("bf16x2", 0x4300, 0x3F80) if decoder.dtype == tl.bfloat16 else ("f16x2", 0x6400, 0x3C00)
    return (
        f"{{.reg .b32 level, one, base; or.b32 level, $1, {base * 0x10001}; mov.b32 one, {one * 0x10001}; "
        f"mov.b32 base, {(0x8000 | base | decoder.zero) * 0x10001}; fma.rn.{kind} level, level, one, base; "
        f"fma.rn.{kind} $0, level, $2, $3;}}"
    )


@jit
def _in_16_bits(pairs: tl.tensor, scaling: tl.tensor, DECODER: tl.constexpr) -> tl.tensor:
    """Two weights an instruction. The host has proved that this rounds as `_in_32_bits` does."""
    scales = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x1010;", "=r,r", [scaling], tl.int32, True, 1)
    offsets = tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, 0x3232;", "=r,r", [scaling], tl.int32, True, 1)
    operands = [pairs, repeat(scales, pairs.shape[2]), repeat(offsets, pairs.shape[2])]
    weights = tl.inline_asm_elementwise(_narrow_assembly(DECODER), "=r,r,r,r", operands, tl.int32, True, 1)
    return unpair(weights, DECODER.dtype)
