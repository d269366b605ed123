"""How a sequence's next token is chosen."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from truetile.errors import InputError

_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Sampling:
    """With the logits and the position, this is all that a sampled token depends on."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and 0 <= self.temperature < _LARGEST_FLOAT32):
            raise InputError(f"temperature must be finite and 0 (greedy) or more, and is {self.temperature!r}")
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1 (off), and is {self.top_p!r}")
        expect_integer("top_k", self.top_k, 0, 2**31 - 1)
        expect_integer("seed", self.seed, -(2**63), 2**63 - 1)


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def expect_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    if not is_integer(value) or value < least or (most is not None and value > most):
        bounds = f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be an integer {bounds}, and is {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
