"""What the arithmetic instructions compute, by the stem of their names."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from truetile.emulator.memory import Array
from truetile.emulator.numbers import flushed, fma, larger, smaller

Functions: TypeAlias = dict[str, Callable[..., Array]]


def _amount(by: Array, value: Array) -> Array:
    """A shift uses as many bits as its value's width needs."""
    return (by & 8 * value.itemsize - 1).astype(value.dtype, copy=False)


def field_of(value: Array, start: Array, size: Array) -> Array:
    """A run of bits, sign-extended if the value is signed."""
    spare = np.maximum(8 * value.itemsize - size.astype(np.int64), 0).astype(value.dtype)
    return (value >> start.astype(value.dtype)) << spare >> spare


def reversed_bits(words: Array) -> Array:
    bits = np.unpackbits(words.byteswap().view(np.uint8), 1, bitorder="big")
    return np.packbits(bits, 1, bitorder="little").view(np.uint32)


def leading_zeros(words: Array) -> Array:
    """Of a signed word, the leading bits that equal its sign. -1 if all do."""
    if words.dtype.kind == "i":
        words = (words ^ words >> 8 * words.itemsize - 1).view(f"u{words.itemsize}")
    smeared = words
    for by in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> by
    return np.where(words == 0, -1, np.bitwise_count(~smeared).astype(np.int32))


def trailing_zeros(words: Array) -> Array:
    return np.where(words == 0, -1, np.bitwise_count(~words & words - 1).astype(np.int32))


def _permuted_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 the sign of a half, 12 gives zeros and the rest give ones."""
    both, total = high.astype(np.uint64) << 32 | low, np.zeros((1, 1), np.uint64)
    if (selectors == selectors[0, 0]).all():
        selectors = selectors[:1, :1]
    for byte in range(4):
        selector = selectors >> 8 * byte & 255
        picked = both >> (selector & 7) * 8 & 255
        if (selector > 7).any():
            ones = np.where(selector < 12, both >> (selector & 3) * 16 + 15 & 1, selector > 12)
            picked = np.where(selector < 8, picked, ones * 255)
        total = total | picked << 8 * byte
    return total


def _approximated(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The hardware is within about one unit of this, and takes a subnormal float32 for zero."""
    return lambda a: flushed(function(flushed(a.astype(np.float64)))) if a.itemsize < 8 else function(a)


def _spreading_nan(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, function(a, b))


def _median(a: Array, b: Array, c: Array) -> Array:
    middle = larger(smaller(a, b), smaller(larger(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), smaller(smaller(a, b), c), middle)


_maximum, _minimum = _spreading_nan(larger), _spreading_nan(smaller)

BITWISE: Functions = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    **dict.fromkeys(("andn2", "and_not1"), lambda a, b: a & ~b),
    **dict.fromkeys(("orn2", "or_not1"), lambda a, b: a | ~b),
}

_ANY_NUMBER: Functions = {
    "add": np.add,
    "sub": np.subtract,
    "subrev": lambda a, b: b - a,
    "mul": np.multiply,
    "max": larger,
    "min": smaller,
    "max3": lambda a, b, c: larger(larger(a, b), c),
    "min3": lambda a, b, c: smaller(smaller(a, b), c),
    "maxmin": lambda a, b, c: smaller(larger(a, b), c),
    "minmax": lambda a, b, c: larger(smaller(a, b), c),
    "med3": _median,
}

INTEGER: Functions = {
    **BITWISE,
    **_ANY_NUMBER,
    **dict.fromkeys(("mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"), lambda a: a),
    **dict.fromkeys(("mad", "mad_legacy"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("lshrrev", "ashrrev"), lambda by, a: a >> _amount(by, a)),
    "lshlrev": lambda by, a: a << _amount(by, a),
    "mul_lo": np.multiply,
    "mul_hi": lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32,
    "add3": lambda a, b, c: a + b + c,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: a & b | c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "lshl_add": lambda a, by, c: (a << _amount(by, a)) + c,
    "lshl_or": lambda a, by, c: a << _amount(by, a) | c,
    "add_lshl": lambda a, b, by: a + b << _amount(by, a),
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bfe": lambda a, start, size: field_of(a, start & 31, size & 31),
    "bfm": lambda size, start: (1 << (size & 31)) - 1 << (start & 31),
    "bfrev": reversed_bits,
    "alignbit": lambda high, low, by: (high.astype(np.uint64) << 32 | low) >> (by & 31),
    "alignbyte": lambda high, low, by: (high.astype(np.uint64) << 32 | low) >> 8 * (by & 3),
    "perm": _permuted_bytes,
    "bcnt_u32": lambda a, b: np.bitwise_count(a) + b,
    **dict.fromkeys(("ffbh", "clz_i32", "cls"), leading_zeros),
    **dict.fromkeys(("ffbl", "ctz_i32"), trailing_zeros),
}

FLOAT: Functions = {
    **_ANY_NUMBER,
    **dict.fromkeys(("fma", "fmaak", "fmamk"), fma),
    **dict.fromkeys(("mad", "madak", "madmk"), lambda a, b, c: flushed(flushed(flushed(a) * flushed(b)) + flushed(c))),
    **dict.fromkeys(("rcp", "rcp_iflag"), _approximated(np.reciprocal)),
    "maximum": _maximum,
    "minimum": _minimum,
    "maximum3": lambda a, b, c: _maximum(_maximum(a, b), c),
    "minimum3": lambda a, b, c: _minimum(_minimum(a, b), c),
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "rndne": np.rint,
    "fract": lambda a: np.minimum(a - np.floor(a), 1 - np.finfo(a.dtype).epsneg),
    "frexp_mant": lambda a: np.frexp(a)[0],
    "exp": _approximated(np.exp2),
    "log": _approximated(np.log2),
    "sqrt": _approximated(np.sqrt),
    "rsq": _approximated(lambda a: 1 / np.sqrt(a)),
    "sin": _approximated(lambda turns: np.sin(2 * np.pi * (turns - np.rint(turns)))),
    "cos": _approximated(lambda turns: np.cos(2 * np.pi * (turns - np.rint(turns)))),
    # A division is a fixed sequence that rounds correctly. Here its last step divides, and the rest goes unused.
    "div_fmas": lambda a, b, c: c,
    "div_fixup": lambda estimate, denominator, numerator: numerator / denominator,
}

COMPARISONS: Functions = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
    **dict.fromkeys(("ne", "neq"), np.not_equal),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
}
