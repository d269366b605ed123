"""Which rotation a model uses, and the frequencies that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from truetile.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    import torch

_CONTEXT = "original_max_position_embeddings"

# Per scaling type: the keys that it needs, and those that it may have.
_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _CONTEXT), ()),
    "yarn": (
        ("factor", _CONTEXT),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
_ZERO_MEANS_UNSET = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")

LARGEST_HEAD = 4096  # a program holds whole heads in registers


@dataclass(frozen=True)
class Rope:
    """A rotation of the first `rotary_size` elements of each head.

    Pair i is elements (i, i + rotary_size / 2), as in NeoX, or (2i, 2i + 1) if `interleaved`. It turns by
    `base ** (-2i / rotary_size)` radians a position, before `scaling`. That is a mapping as in a transformers config,
    whose `rope_type` is "linear", "llama3" or "yarn".
    """

    rotary_size: int
    base: float = 10000.0
    _: KW_ONLY
    interleaved: bool = False
    scaling: Mapping[str, Any] | None = field(default=None, compare=False)  # compared through the next two fields
    frequencies: tuple[float, ...] = field(init=False, repr=False)  # radians a position, for each pair
    attention_factor: float = field(init=False, repr=False)  # multiplies the cosines and sines

    def __post_init__(self) -> None:
        size = self.rotary_size
        if not isinstance(size, Integral) or size % 2 or not 0 < size <= LARGEST_HEAD:
            raise InputError(f"rotary_size must be an even integer from 2 to {LARGEST_HEAD}, and is {size!r}")
        size = int(size)
        object.__setattr__(self, "rotary_size", size)
        object.__setattr__(self, "base", _number_above("base", self.base, 1))
        if not isinstance(self.interleaved, bool):
            raise InputError(f"interleaved must be True or False, and is {self.interleaved!r}")
        kind, options = _read_scaling(self.scaling, self.base)
        plain = [self.base ** (-2 * pair / size) for pair in range(size // 2)]
        if kind == "llama3":
            shares = [_llama3_share(frequency, options) for frequency in plain]
        elif kind == "yarn":
            shares = _yarn_shares(size, self.base, options)
        else:
            shares = [1.0] * len(plain)
        factor = options.get("factor", 1.0)
        scaled = tuple(f * (1 - share) + f / factor * share for f, share in zip(plain, shares, strict=True))
        object.__setattr__(self, "scaling", None if self.scaling is None else dict(self.scaling))
        object.__setattr__(self, "frequencies", scaled)
        object.__setattr__(self, "attention_factor", _yarn_attention_factor(options) if kind == "yarn" else 1.0)

    def __hash__(self) -> int:
        """Without the frequencies, which would cost every call a microsecond."""
        return hash((self.rotary_size, self.base))

    def table(self, length: int, device: "torch.device | str | None" = None) -> "torch.Tensor":
        """float32 `[length, rotary_size]`: each position's cosines, then its sines, times the attention factor."""
        import torch  # reading a model's config does without it

        if not isinstance(length, Integral) or length < 0:
            raise InputError(f"length must be an integer of at least 0, and is {length!r}")
        frequencies = torch.tensor(self.frequencies, dtype=torch.float64, device=device)
        angles = torch.arange(length, device=device)[:, None] * frequencies
        return torch.cat([wave(angles).mul_(self.attention_factor).float() for wave in (torch.cos, torch.sin)], 1)


def frequency_words(spec: Rope) -> tuple[int, ...]:
    """Each pair's turns a position in 64-bit fixed point, as int32: all the high words, then all the low ones."""
    fractions = [round(frequency / math.tau % 1 * 2**64) for frequency in spec.frequencies]
    return tuple(((fraction >> shift) + 2**31) % 2**32 - 2**31 for shift in (32, 0) for fraction in fractions)


def _number_above(name: str, value: Any, bound: float) -> float:
    """As a Python float, since arithmetic on a NumPy float32 would stay in float32."""
    if isinstance(value, bool) or not isinstance(value, Real) or not bound < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above {bound}, and is {value!r}")
    return float(value)


def _read_scaling(scaling: Mapping[str, Any] | None, base: float) -> tuple[str, dict[str, Any]]:
    """The type of a scaling, and those of its options that are set."""
    if scaling is None:
        return "default", {}
    if not isinstance(scaling, Mapping):
        raise InputError(f"scaling must be a mapping or None, and is a {type(scaling).__name__}")
    options = {key: value for key, value in scaling.items() if value is not None}
    older_name = options.pop("type", None)
    kind = options.pop("rope_type", older_name)
    if not isinstance(kind, str) or kind not in _KEYS:
        raise UnsupportedError(f"RoPE scaling with rope_type {kind!r} is not supported: use {', '.join(_KEYS)}")
    if (theta := options.pop("rope_theta", base)) != base:
        raise InputError(f"scaling has rope_theta {theta!r} and base is {base}: pass the same value as base")
    needed, optional = _KEYS[kind]
    if missing := [key for key in needed if key not in options]:
        raise InputError(f"{kind} RoPE scaling lacks {', '.join(missing)}: add it to scaling")
    if unknown := [str(key) for key in options if key not in needed + optional]:
        raise UnsupportedError(f"{kind} RoPE scaling does not support {', '.join(unknown)}: remove it from scaling")
    options = {key: value for key, value in options.items() if not (key in _ZERO_MEANS_UNSET and value == 0)}
    for key, value in options.items():
        if key != "truncate":
            options[key] = _number_above(f"scaling's {key}", value, 0)
        elif not isinstance(value, bool):
            raise InputError(f"scaling's truncate must be True or False, and is {value!r}")
    if kind == "llama3" and options["high_freq_factor"] < options["low_freq_factor"]:
        raise InputError("scaling's high_freq_factor is below its low_freq_factor: swap them")
    return kind, options


def _ramp(value: float, start: float, end: float) -> float:
    return float(value > start) if start == end else min(max((value - start) / (end - start), 0.0), 1.0)


def _llama3_share(frequency: float, options: Mapping[str, Any]) -> float:
    """How much of the factor a pair takes: all if it turns seldom in the original context, none if often."""
    turns = options[_CONTEXT] * frequency / math.tau
    return 1 - _ramp(turns, options["low_freq_factor"], options["high_freq_factor"])


def _yarn_shares(size: int, base: float, options: Mapping[str, Any]) -> list[float]:
    """As for Llama 3, but the ramp is linear in the pair's index."""

    def pair_that_makes(turns: float) -> float:
        return size * math.log(options[_CONTEXT] / (turns * math.tau)) / (2 * math.log(base))

    start, end = pair_that_makes(options.get("beta_fast", 32)), pair_that_makes(options.get("beta_slow", 1))
    if options.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return [_ramp(pair, max(start, 0), min(end, size - 1)) for pair in range(size // 2)]


def _yarn_attention_factor(options: Mapping[str, Any]) -> float:
    if "attention_factor" in options:
        return float(options["attention_factor"])
    growth = 0.1 * math.log(max(options["factor"], 1))
    if "mscale" in options and "mscale_all_dim" in options:
        return (1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"])
    return 1 + growth
