"""Weight formats by name. A plan needs to know only whether a weight is packed, and how dear it is to decode."""

from truetile.errors import InputError, UnsupportedError
from truetile.ops.linear.tiles import decodes_cheaply

DENSE = "dense"

_AFFINE_BITS, _AFFINE_GROUPS, _USUAL_GROUP = (2, 3, 4, 5, 6, 8), (32, 64, 128), 64
_GGUF = {
    **dict.fromkeys(("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "mxfp4"), 32),
    **dict.fromkeys(("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"), 256),
}
# What each format's depth is a multiple of.
BLOCKS = {DENSE: 1, **_GGUF, **{f"affine{bits}_g{size}": size for bits in _AFFINE_BITS for size in _AFFINE_GROUPS}}
_ALIASES = {"bf16": DENSE, "f16": DENSE, **{f"affine{bits}": f"affine{bits}_g{_USUAL_GROUP}" for bits in _AFFINE_BITS}}


def format_named(key: str, name: str, depth: int) -> str:
    """The full name of a format that a matrix of this depth can have."""
    full = _ALIASES.get(name.lower(), name.lower())
    if full not in BLOCKS:
        raise UnsupportedError(
            f"{key} {name!r:.40} is not supported: use {DENSE}, {', '.join(_GGUF)}, "
            "or MLX's affine2 to affine8, which may end in _g32, _g64 or _g128"
        )
    if depth % BLOCKS[full]:
        raise InputError(f"{key} {name} needs a depth that is a multiple of {BLOCKS[full]}, not {depth}: change either")
    return full


def weight_name(format: str) -> str:
    """As a packed weight's own format spells it."""
    return format.upper().replace("AFFINE", "MLX")


def is_cheap(format: str) -> bool:
    return decodes_cheaply(weight_name(format))
