"""Number formats and arithmetic that NumPy lacks."""

from functools import cache
from typing import Any

import numpy as np

from truetile.emulator.memory import Array

# The assembly's types. A bf16 is held as the float32 of the same value.
TYPES: dict[str, np.dtype[Any]] = {"bf16": np.dtype(np.float32)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in (("b", "u"), ("u", "u"), ("i", "i"), ("f", "f"))
    for size in (2, 4, 8)
}
_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def width(kind: str) -> int:
    return int(kind[-2:])


def from_bits(words: Array, kind: str) -> Array:
    """The values in the low bits of unsigned words."""
    if kind == "bf16":
        return (words.astype(np.uint32, copy=False) << 16).view(np.float32)
    return (words.astype(np.uint16) if width(kind) == 16 else words).view(TYPES[kind])


def to_bits(values: Array, kind: str) -> Array:
    """Values as a type's bits, in uint32 or uint64. A float is rounded to nearest even, and an integer wraps."""
    values = values.astype(TYPES[kind], copy=False)
    if kind == "bf16":
        bits = values.view(np.uint32)
        return np.where(np.isnan(values), bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    if values.itemsize == 2:
        return values.view(np.uint16).astype(np.uint32)
    return values.view(np.uint32 if values.itemsize == 4 else np.uint64)


def sign_extended(words: Array, bits: int) -> Array:
    """The low bits of uint32 words, as int32."""
    return (words << 32 - bits).view(np.int32) >> 32 - bits


def saturated(values: Array, kind: str) -> Array:
    """Values as an integer type, rounded towards zero and held to its range. NaN becomes zero."""
    limits = np.iinfo(TYPES[kind])
    wide = values.astype(np.float64)
    return np.where(np.isnan(wide), 0, np.minimum(np.maximum(wide, limits.min), limits.max)).astype(TYPES[kind])


def flushed(values: Array) -> Array:
    """With what would be subnormal in float32 as zero."""
    return np.where(np.abs(values) < _SMALLEST_NORMAL, values * 0, values)


def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` in float64, such that rounding it to the operands' type rounds only once."""
    if a.itemsize == 8:
        return _fma64(a, b, c)
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    bits = total.view(np.int64)
    if not (bits & 0x1FFFFFFF == 0x10000000).any():
        return total
    # Some sums lie just between two float32s. An inexact one steps towards the true sum, which breaks the false tie.
    error = _sum_error(product, c, total)
    inexact = (np.abs(error) > 0) & (bits & 1 == 0)
    return (bits + inexact * np.where((error > 0) == (total > 0), 1, -1)).view(np.float64)


def _fma64(a: Array, b: Array, c: Array) -> Array:
    """By Dekker's exact product. The last bit can be wrong at a tie."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    lost = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    error = lost + _sum_error(product, c, total)
    return np.where(np.abs(error) > 0, total + error, total)


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _sum_error(a: Array, b: Array, total: Array) -> Array:
    share = total - a
    return (a - (total - share)) + (b - share)


def larger(a: Array, b: Array) -> Array:
    """A number beats NaN, and +0 beats -0."""
    return np.where(a == b, np.where(a == 0, a + b, a), np.fmax(a, b)) if a.dtype.kind == "f" else np.maximum(a, b)


def smaller(a: Array, b: Array) -> Array:
    return -larger(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


@cache
def fp8_values(kind: str, fnuz: bool) -> Array:
    """The value of each byte as `fp8` (E4M3) or `bf8` (E5M2), in the OCP formats or gfx942's own."""
    fraction_bits, codes = 3 if kind == "fp8" else 2, np.arange(128)
    exponent, fraction = codes >> fraction_bits, codes & (1 << fraction_bits) - 1
    bias = 2 ** (6 - fraction_bits) - 1 + fnuz
    values = (fraction / 2**fraction_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if not fnuz:
        values[127 if kind == "fp8" else 125 :] = np.nan
        values[124] = values[124] if kind == "fp8" else np.inf
    signed = np.concatenate([values, -values]).astype(np.float32)
    signed[128] = np.nan if fnuz else signed[128]
    return signed


def to_fp8(values: Array, kind: str, fnuz: bool, saturate: Array) -> Array:
    """The nearest code, or the even one of two. Unless `saturate`, overflow gives infinity, or NaN for want of one."""
    table = fp8_values(kind, fnuz)[:128].astype(np.float64)
    finite = table[np.isfinite(table)]
    steps = np.append(finite, 2 * finite[-1] - finite[-2])
    middles, size = (steps[:-1] + steps[1:]) / 2, np.abs(values)
    down, up = np.searchsorted(middles, size, "left"), np.searchsorted(middles, size, "right")
    codes = np.where(down & 1, up, down)
    codes = np.where(saturate & np.isfinite(size), np.minimum(codes, len(finite) - 1), codes)
    codes = np.where(np.isnan(size), 128 if fnuz else 127, codes)
    return (codes | (np.signbit(values) & ((codes > 0) | (not fnuz))) << 7).astype(np.uint32)
