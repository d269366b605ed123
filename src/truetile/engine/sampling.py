"""How a sequence's next token is chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from truetile.errors import InputError

_LARGEST_FLOAT32 = 3.4e38


@dataclass(frozen=True)
class Sampling:
    """With the logits and the tokens so far, this is all that a sampled token depends on."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # of every token in the prompt or the reply
    presence_penalty: float = 0.0  # of every token in the reply
    frequency_penalty: float = 0.0  # for each time that a token is in the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and 0 <= self.temperature < _LARGEST_FLOAT32):
            raise InputError(f"temperature must be finite and 0 (greedy) or more, and is {self.temperature!r}")
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1 (off), and is {self.top_p!r}")
        expect_integer("top_k", self.top_k, 0, 2**31 - 1)
        expect_integer("seed", self.seed, -(2**63), 2**63 - 1)
        _expect_number("min_p", self.min_p, 0, 1)
        _expect_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _expect_number("presence_penalty", self.presence_penalty, -2, 2)
        _expect_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping):
            raise InputError(f"logit_bias must map token ids to numbers, and is a {type(self.logit_bias).__name__}")
        for token, bias in self.logit_bias.items():
            expect_integer("logit_bias key", token, 0)
            _expect_number(f"logit_bias of token {token}", bias, -100, 100)
        object.__setattr__(self, "logit_bias", {int(token): float(bias) for token, bias in self.logit_bias.items()})

    @property
    def penalises(self) -> bool:
        """Whether the draw depends on which tokens came before, and not just on the logits."""
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @property
    def edits_logits(self) -> bool:
        return self.penalises or bool(self.logit_bias) or (self.min_p > 0 and self.temperature > 0)


def is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def expect_integer(name: str, value: Any, least: int, most: int | None = None) -> None:
    if not is_integer(value) or value < least or (most is not None and value > most):
        bounds = f"of {least:,} or more" if most is None else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be an integer {bounds}, and is {value!r}")


def _expect_number(name: str, value: Any, least: float, most: float) -> None:
    if not (_is_number(value) and least <= value <= most):
        raise InputError(f"{name} must be a number from {least} to {most}, and is {value!r:.40}")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
