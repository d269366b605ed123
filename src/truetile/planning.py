"""What every op's planner shares. A planner is a pure function of a problem and a chip."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, TypeVar

from truetile.arch import Arch


class Evidence(StrEnum):
    """What a choice rests on."""

    MEASURED = "measured"  # timed on this family of chips
    BORROWED = "borrowed"  # a rule that others measured with their own kernels
    DEFAULT = "default"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How one op is launched. No field may change a bit of the result.

    Kernels take their plan as one compile-time argument, and its repr keys the binary. So a plan holds nothing that
    varies from step to step, and the reason is left out of both repr and equality.
    """

    warps: int
    stages: int = 1
    why: str = field(default="", compare=False, repr=False)
    evidence: Evidence = field(default=Evidence.DEFAULT, compare=False, repr=False)


ProblemT = TypeVar("ProblemT", bound=Hashable)
PlanT = TypeVar("PlanT", bound=Plan)

# Gets the op's name, the problem, the plan that the rule picked and all legal plans, and returns the one to run.
Chooser = Callable[[str, Any, Any, Sequence[Any]], Any]
_chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)


class Planner(Generic[ProblemT, PlanT]):
    """An op's legal plans, and the rule that picks one of them."""

    def __init__(
        self, op: str, candidates: Callable[[ProblemT, Arch], Sequence[PlanT]], rule: Callable[[ProblemT, Arch], PlanT]
    ) -> None:
        self.op = op
        self.candidates = candidates
        self.rule: Callable[[ProblemT, Arch], PlanT] = lru_cache(maxsize=4096)(rule)

    def __call__(self, problem: ProblemT, arch: Arch) -> PlanT:
        plan = self.rule(problem, arch)
        chooser = _chooser.get()
        return plan if chooser is None else chooser(self.op, problem, plan, self.candidates(problem, arch))


@contextmanager
def choosing(chooser: Chooser) -> Iterator[None]:
    """Let `chooser` pick every plan within the block. This is how tests and sweeps run each candidate."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
