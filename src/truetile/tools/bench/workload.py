"""What a suite is made of: workloads, their inputs, the contenders, and the check of an answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from truetile.ops.case import relative_error
from truetile.tools.bench.results import Role

Outputs = Sequence[torch.Tensor]
Call = Callable[[int], Outputs]  # runs on the copy of the inputs that has this index

CHECKED = -1  # the copy whose result is checked: in a graph it runs last, behind all the others


@dataclass(frozen=True)
class Inputs:
    """Makes `copies` of each tensor along a new first axis, so that no call finds another's data in a cache."""

    device: torch.device
    copies: int = 1
    filled: bool = True  # compiling needs only shapes, and memory that is never touched costs nothing
    dtype: torch.dtype = torch.bfloat16

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty((self.copies, *shape), dtype=self.dtype, device=self.device)

    def normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return self.empty(*shape).normal_(std=scale) if self.filled else self.empty(*shape)

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        """One int32 tensor for all copies, as the layers of a model share their lengths."""
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def spoil(outputs: Outputs) -> None:
    for output in outputs:
        output.fill_(float("nan"))


@dataclass
class Check:
    """The right answer for a sample of the checked copy's rows."""

    exact: Callable[[], torch.Tensor]  # in float64, with rows along the last axis
    sample: Callable[[Outputs], torch.Tensor]  # the same rows of a contender's outputs
    tolerance: float
    reset: Callable[[Outputs], None] = spoil  # undoes a call, so that a contender cannot pass on another's work

    @cached_property
    def _answer(self) -> torch.Tensor:
        return self.exact()

    def error(self, outputs: Outputs) -> float:
        """The worst row's relative error. One norm over all rows would let large rows hide small ones."""
        result, answer = self.sample(outputs).double(), self._answer
        if relative_error(result, answer) == float("inf"):
            return float("inf")
        return ((result - answer).norm(dim=-1) / answer.norm(dim=-1)).max().item()


@dataclass(frozen=True)
class Contender:
    name: str
    role: Role
    prepare: Callable[[], Call]  # untimed: imports, plans and scratch buffers
    check: Check


@dataclass(frozen=True)
class Order:
    """How a workload is to be run."""

    device: torch.device
    timed: bool = True  # otherwise it is a rehearsal, which leaves kernels loaded and peers' plans built
    sweep: bool = False
    excused: Mapping[str, str] = field(default_factory=dict)  # contenders that are not to run, and why
    announce: Callable[[str | None], None] = lambda contender: None  # who is to blame if the process dies now


class Workload(ABC):
    """One row of a suite."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def group(self) -> str:
        """The rows that are summarised together."""

    @property
    def kin(self) -> Hashable:
        """Workloads of one kin rehearse in one process, because a peer compiles the same code for all of them."""
        return self.name

    @abstractmethod
    def measure(self, order: Order) -> dict[str, Any]:
        """The row's figures, as `results` describes them."""


def spread(size: int, most: int) -> list[int]:
    """At most `most` evenly spaced indices below `size`, with the first and the last among them."""
    return sorted({i * (size - 1) // (most - 1) for i in range(most)})
