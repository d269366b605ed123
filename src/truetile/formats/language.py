"""Triton for format files, and the device functions that they share with the kernels that read them.

A format's device decoder lies beside its reference, and the reference must load where Triton is not installed.
"""

from __future__ import annotations

from typing import Any

import torch

from truetile.runtime.device import INTERPRETING

try:
    import triton.language as tl
    from triton import constexpr_function, jit
except ImportError:
    tl = None

    def jit(function: Any) -> Any:
        return function

    constexpr_function = jit


__all__ = ["constexpr_function", "jit", "tl"]

LONGEST_TILE_SIDE = 1024


def has_far_strides(*tensors: torch.Tensor | None) -> bool:
    """Whether an offset within one tile of some matrix may not fit in 32 bits."""
    return any(tensor is not None and sum(tensor.stride()) * LONGEST_TILE_SIDE >= 2**31 for tensor in tensors)


def is_aligned(matrix: torch.Tensor) -> bool:
    """Whether each row is a separate, unbroken run of whole 16-byte words, as a copy engine needs."""
    (_, length), (row_stride, step), size = matrix.shape, matrix.stride(), matrix.element_size()
    return step == 1 and 0 < length <= row_stride and (matrix.data_ptr() | row_stride * size | length * size) % 16 == 0


@constexpr_function
def nvidia_generation() -> int:
    """The compute capability being compiled for, such as 90, or 0 for any other target."""
    target = None if INTERPRETING else tl.target_info.current_target()
    return target.arch if target is not None and target.backend == "cuda" else 0


@jit
def tile_pointers(
    matrix: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FAR: tl.constexpr
) -> tl.tensor:
    """The tile whose corner is (row, column). The corner's offset is 64-bit, and those within the tile only if FAR."""
    down, across = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    if FAR:
        down, across = down.to(tl.int64), across.to(tl.int64)
    corner = matrix.base + tl.cast(row, tl.int64) * matrix.row_stride + tl.cast(column, tl.int64) * matrix.column_stride
    return corner + (down[:, None] * matrix.row_stride + across[None, :] * matrix.column_stride)


@jit
def prefetch_bytes(pointers: tl.tensor, sizes: tl.tensor) -> None:
    """Ask L2 for `sizes` bytes at each pointer, on Hopper and later. Both are multiples of 16, and a size may be 0."""
    tl.inline_asm_elementwise(
        "{.reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;}",
        "=r,l,r",
        [pointers.to(tl.int64), sizes],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high half of each word, as floats of 16 bits."""
    return words.to(tl.int16).to(DTYPE, bitcast=True), (words >> 16).to(tl.int16).to(DTYPE, bitcast=True)


@jit
def unpair(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The halves of each word, along a new last axis."""
    low, high = halves(words, DTYPE)
    return tl.join(low, high)


@jit
def widen_pairs(words: tl.tensor) -> tl.tensor:
    """The float16 halves of each word as float32, along a new last axis."""
    if nvidia_generation() > 0:  # the conversion can read either half, and the compiler would shift first
        low, high = tl.inline_asm_elementwise(
            "{.reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high;}",
            "=f,=f,r",
            [words],
            (tl.float32, tl.float32),
            is_pure=True,
            pack=1,
        )
        wide = tl.join(low, high)
    else:
        wide = unpair(words, tl.float16).to(tl.float32)
    return wide


@jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Alternate two tensors along the last of their three axes. Both stay in the thread that holds them."""
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 2 * even.shape[2]))


@jit
def spread(words: tl.tensor, LENGTH: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Shift each word right by 0, BITS, 2 BITS and so on, along the last of three axes, until that has LENGTH."""
    EACH: tl.constexpr = LENGTH // words.shape[2]
    for level in tl.static_range(1, 5):
        if EACH >> level > 0:
            words = interleave(words, words >> (EACH >> level) * BITS)
    return words


@jit
def repeat(entries: tl.tensor, LENGTH: tl.constexpr) -> tl.tensor:
    """Repeat each entry along the last of three axes, until that has LENGTH."""
    for _ in tl.static_range(5):
        if entries.shape[2] < LENGTH:
            entries = interleave(entries, entries)
    return entries
