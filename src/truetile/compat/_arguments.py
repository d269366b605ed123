"""The arguments that FlashAttention and vLLM spell alike, checked and put in our terms."""

import math
import operator
from numbers import Real
from typing import Any

from truetile.errors import InputError


def count_of(name: str, value: Any) -> int:
    """Callers pass NumPy integers and one-element tensors too."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or count < 0:
        raise InputError(f"{name} must be an integer of at least 0, and is {value!r}")
    return count


def window_of(window_size: tuple[int, int]) -> tuple[int | None, int | None]:
    """How far a query sees to the left and to the right, with None for no limit."""
    try:
        left, right = map(operator.index, window_size)
    except (TypeError, ValueError):
        raise InputError(f"window_size must be two integers, with -1 for no limit, and is {window_size!r}") from None
    return None if left < 0 else left, None if right < 0 else right


def soft_cap_of(softcap: float) -> float | None:
    if not isinstance(softcap, Real) or not math.isfinite(softcap):
        raise InputError(f"softcap must be a finite number, with 0 for none, and is {softcap!r}")
    return softcap if softcap > 0 else None
