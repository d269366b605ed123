"""A case is one call of an op with its right answer. Each op's `cases.py` lists its own in `CASES`.

`truetile check` and the tests put each through the gates of docs/check.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Part:
    """Some of a trial's rows or sequences as a call of their own, which must give them the same bits."""

    run: Callable[[], Sequence[torch.Tensor]]
    rows: slice  # where they lie in the first axis of the trial's outputs. Only as many outputs as `run` gives count


@dataclass(frozen=True)
class Trial:
    """A case with its inputs made."""

    run: Callable[[], Sequence[torch.Tensor]]  # can be repeated: an in-place op works on a fresh copy
    exact: Callable[[], Sequence[torch.Tensor]]  # the same outputs, by the reference in float64
    tolerance: float  # of each output's error norm over its norm; 0 asks for equality
    part: Part | None = None


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.device], Trial]
    aligned: bool = True  # the compiler can prove its rows aligned, and so must load them as vectors


# One rounding costs about 0.4 of a type's epsilon in this norm. These leave room for two or three.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 5e-3}


class Draw:
    """Seeded random inputs that are the same on every device."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.device, dtype)

    def padded(self, rows: int, width: int, dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
        """A matrix with unused elements between its rows, which are as well aligned as they would be without."""
        return torch.nn.functional.pad(self.normal(rows, width, dtype=dtype, scale=scale), (0, 16))[:, :width]

    def integers(self, stop: int, *shape: int) -> torch.Tensor:
        return torch.randint(stop, shape, generator=self.generator, dtype=torch.int32).to(self.device)

    def permutation(self, size: int) -> torch.Tensor:
        return torch.randperm(size, generator=self.generator, dtype=torch.int32).to(self.device)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """The error's norm over the answer's. Where the answer is not finite, any other value is infinite error."""
    result, exact = result.double(), exact.to(result.device, torch.float64)
    finite = exact.isfinite()
    if result.shape != exact.shape or not ((result == exact) | (result.isnan() & exact.isnan()))[~finite].all():
        return float("inf")
    error = ((result[finite] - exact[finite]).norm() / exact[finite].norm().clamp(min=1e-300)).item()
    return error if error == error else float("inf")


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    as_integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return torch.equal(a.view(as_integer), b.view(as_integer))
