"""What every op's planner shares. A planner is a pure function of a problem, a chip and the chip's table."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, TypeVar

from truetile import tables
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
chooser: ContextVar[Chooser | None] = ContextVar("chooser", default=None)

PLANNERS: dict[str, "Planner[Any, Any]"] = {}  # of the ops that have been imported, by name
derived: dict[Hashable, Any] = {}  # what callers keep of their plans, which is forgotten with them
_sources = [tables.own, tables.shipped]  # the first that has a row wins


class Planner(Generic[ProblemT, PlanT]):
    """An op's legal plans, and the rule that picks one of them unless a tuning table does.

    If a problem holds sizes that are not rounded, `rounded` gives it at the powers of two around them, nearest first.
    """

    def __init__(
        self,
        op: str,
        candidates: Callable[[ProblemT, Arch], Sequence[PlanT]],
        rule: Callable[[ProblemT, Arch], PlanT],
        rounded: Callable[[ProblemT], Sequence[ProblemT]] = lambda problem: (),
    ) -> None:
        self.op, self.candidates, self.rule, self.rounded = op, candidates, rule, rounded
        self.pick = lru_cache(maxsize=4096)(self._pick)
        PLANNERS[op] = self

    def __call__(self, problem: ProblemT, arch: Arch) -> PlanT:
        plan = self.pick(problem, arch)
        choose = chooser.get()
        return plan if choose is None else choose(self.op, problem, plan, self.candidates(problem, arch))

    def tuned_as(self, problem: ProblemT, arch: Arch) -> ProblemT:
        """The problem whose row of a table decides this one.

        The rule gives both the same plan. So they share a plan with or without a row, and an engine that has compiled
        the plans of the powers of two has compiled this one's.
        """
        plan = self.rule(problem, arch)
        return next((near for near in self.rounded(problem) if self.rule(near, arch) == plan), problem)

    def _pick(self, problem: ProblemT, arch: Arch) -> PlanT:
        for source in _sources:
            if (table := source(arch)) is not None and (plan := self._named_by(table, problem, arch)) is not None:
                return plan
        return self.rule(problem, arch)

    def _named_by(self, table: tables.Table, problem: ProblemT, arch: Arch) -> PlanT | None:
        near = self.tuned_as(problem, arch)
        if (row := table.rows.get(tables.key_of(self.op, tables.record(near)))) is None:
            return None
        for plan in self.candidates(problem, arch):
            if tables.record(plan) == row.plan:
                why = f"`truetile tune` timed it at {row.speedup:.2f} times the speed of the plan that it replaces"
                return replace(plan, why=why, evidence=Evidence.MEASURED)
        if all(tables.record(plan) != row.plan for plan in self.candidates(near, arch)):
            tables.warn_of_illegal(table.path, self.op)
        return None


def reread_tables() -> None:
    """Plan anew from the files. An engine that is already loaded may then need kernels that it has not compiled."""
    for cached in (tables.own, tables.shipped, tables.warn_of_illegal, *(each.pick for each in PLANNERS.values())):
        cached.cache_clear()
    derived.clear()


@contextmanager
def without_own_table() -> Iterator[None]:
    """Make this whole process plan as a fresh installation does."""
    _sources.remove(tables.own)
    reread_tables()
    try:
        yield
    finally:
        _sources.insert(0, tables.own)
        reread_tables()


@contextmanager
def choosing(choose: Chooser) -> Iterator[None]:
    """Let `choose` pick every plan within the block. This is how tests and sweeps run each candidate."""
    token = chooser.set(choose)
    try:
        yield
    finally:
        chooser.reset(token)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
