"""Which plans a contender of ours runs under, and running it under another."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

from truetile.planning import Plan, choosing
from truetile.tools.bench.results import Role
from truetile.tools.bench.workload import CHECKED, Call, Contender, Outputs


@dataclass(frozen=True)
class Choice:
    """One question that a planner was asked."""

    op: str
    problem: Any
    plan: Plan
    candidates: tuple[Plan, ...]

    def describe(self) -> dict[str, str]:
        return {"op": self.op, "plan": spell(self.plan), "why": self.plan.why, "evidence": self.plan.evidence}


def spell(plan: Plan) -> str:
    return " ".join(f"{item.name}={getattr(plan, item.name)}" for item in fields(plan) if item.compare)


def choices_of(contender: Contender) -> list[Choice]:
    """What the planners pick for one call. No kernel is compiled or launched."""
    choices: dict[Any, Choice] = {}

    def note(op: str, problem: Any, default: Plan, candidates: Sequence[Plan]) -> Plan:
        choices[op, problem] = Choice(op, problem, default, tuple(candidates))
        return default

    with choosing(note), without_launches():
        contender.prepare()(CHECKED)
    return list(choices.values())


def variants(contender: Contender, choices: Sequence[Choice]) -> list[Contender]:
    """The contender under each plan that the rules did not pick, changing one planner's answer at a time."""
    found, asked = [], Counter[str]()
    for choice in choices:
        asked[choice.op] += 1
        title = choice.op + f" {asked[choice.op]}" * (asked[choice.op] > 1)
        found += [_forced(contender, title, choice, plan) for plan in choice.candidates if plan != choice.plan]
    return found


def _forced(contender: Contender, title: str, choice: Choice, plan: Plan) -> Contender:
    def force(op: str, problem: Any, default: Plan, candidates: Sequence[Plan]) -> Plan:
        return plan if (op, problem) == (choice.op, choice.problem) else default

    def prepare() -> Call:
        call = contender.prepare()

        def forced_call(copy: int) -> Outputs:
            with choosing(force):
                return call(copy)

        return forced_call

    return replace(contender, name=f"{title}: {spell(plan)}", role=Role.CANDIDATE, prepare=prepare)


@contextmanager
def without_launches(note: Callable[[Any], None] = lambda kernel: None) -> Iterator[None]:
    """`note` gets each kernel that would have been launched."""
    from truetile.runtime.launch import diverted

    token = diverted.set(lambda kernel, arguments, options: note(kernel))
    try:
        yield
    finally:
        diverted.reset(token)
