"""The warps that keep a hidden value from reaching a row.

The copy engine loads whole tiles, a hidden key has weight 0, and 0 x NaN is NaN. So in a tile that some row sees only
part of, values that are not finite become zeros before the matrix unit reads them. The first such key is passed on,
and the rows that do see it still come out as NaN.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from truetile.ops.attention.arguments import Sizes, revealed
from truetile.ops.attention.hopper.channels import (
    COLUMNS,
    NO_MORE,
    Channels,
    receive,
    seen_until,
    tiles_until,
    write_word,
)
from truetile.ops.attention.items import locate
from truetile.runtime.barriers import signal, slot_of, wait
from truetile.runtime.gluon import reinterpret

WARPS = gl.constexpr(2)
NO_KEY = gl.constexpr(2**30)
_WORDS = gl.constexpr(COLUMNS // 2)  # a row of a block, in pairs of values
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [WARPS.value, 1], [1, 0]))


@gluon.jit
def scrub(work: gl.tensor, channels: Channels, disguised: Sizes, TRAITS: gl.constexpr, PLAN: gl.constexpr) -> None:
    TILE: gl.constexpr = TRAITS.numerics.key_tile
    sizes = revealed(disguised)
    nth_item, nth_tile = gl.to_tensor(0), gl.to_tensor(0)
    index = receive(channels.items, nth_item)
    while index != NO_MORE:
        item = locate(index, work, sizes, TRAITS, PLAN)
        tiles, open_end = tiles_until(item, item.end, TRAITS), seen_until(item.position, item, sizes, TRAITS)
        spoilt = gl.to_tensor(NO_KEY)
        for tile in range(tiles):
            start, slot = item.begin + tile * TILE, wait(channels.v_loaded, nth_tile)
            if start + TILE > open_end:
                if _any_not_finite(channels.v.slots, slot, TRAITS):
                    spoilt = gl.minimum(spoilt, start + _clear(channels.v.slots, slot, TRAITS))
            if tile == tiles - 1:
                write_word(channels.spoilt, slot_of(channels.items.full, nth_item), spoilt)
            signal(channels.v.full, nth_tile)
            nth_tile += 1
        signal(channels.items.free, nth_item)
        nth_item += 1
        index = receive(channels.items, nth_item)


@gluon.jit
def _as_words(slots: gl.shared_memory_descriptor, KEYS: gl.constexpr) -> Any:
    """Chunks of KEYS rows of one block. The swizzle only moves values within a row, so a row is still one key."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return reinterpret(slots, gl.int32, [slots.numel // (KEYS * COLUMNS), KEYS, _WORDS], LAYOUT)


@gluon.constexpr_function
def _times_zero(dtype: Any) -> str:
    return f"{{.reg .b32 zero; mov.b32 zero, 0; fma.rn.{'bf16x2' if dtype.is_bf16() else 'f16x2'} $0, $1, zero, $2;}}"


@gluon.jit
def _any_not_finite(slots: gl.shared_memory_descriptor, slot: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """Sums value x 0, which is 0 unless a value is infinite or NaN."""
    CHUNKS: gl.constexpr = TRAITS.numerics.key_tile // 16 * (TRAITS.copied_value // COLUMNS)
    chunks, total = _as_words(slots, 16), gl.zeros((16, _WORDS), gl.int32, _LAYOUT)
    for chunk in gl.static_range(CHUNKS):
        words = chunks.index(slot * CHUNKS + chunk).load(_LAYOUT)
        total = gl.inline_asm_elementwise(_times_zero(slots.dtype), "=r,r,r", [words, total], gl.int32, True, 1)
    return gl.max(gl.max(total & 0x7FFF7FFF, 0), 0) != 0


@gluon.jit
def _clear(slots: gl.shared_memory_descriptor, slot: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """Zero each key's block of values if one of them is not finite, and return the first such key of the tile."""
    TILE: gl.constexpr = TRAITS.numerics.key_tile
    CHUNKS: gl.constexpr = TILE // 8 * (TRAITS.copied_value // COLUMNS)
    EXPONENT: gl.constexpr = 0x7F80 if slots.dtype.is_bf16() else 0x7C00
    chunks, first = _as_words(slots, 8), gl.full((8,), NO_KEY, gl.int32, gl.SliceLayout(1, _LAYOUT))
    for chunk in range(CHUNKS):
        place = chunks.index(slot * CHUNKS + chunk)
        words = place.load(_LAYOUT)
        bad = gl.max(((words & EXPONENT == EXPONENT) | (words >> 16 & EXPONENT == EXPONENT)).to(gl.int32), 1) > 0
        place.store(gl.where(bad[:, None], 0, words))
        first = gl.minimum(first, gl.where(bad, chunk * 8 % TILE + gl.arange(0, 8, first.type.layout), NO_KEY))
    fence_async_shared()
    return gl.min(first, 0)
