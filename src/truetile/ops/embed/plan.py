"""How `embed` is launched: a program for each token and slice of its row."""

from dataclasses import dataclass, replace

from truetile.arch import Arch
from truetile.planning import Plan, Planner, ceil_power_of_two


@dataclass(frozen=True)
class Problem:
    hidden: int


@dataclass(frozen=True, kw_only=True)
class EmbedPlan(Plan):
    depth_tile: int


def candidates(problem: Problem, arch: Arch) -> list[EmbedPlan]:
    """Each thread moves eight elements, which is one 16-byte load of a 16-bit table."""
    longest = max(ceil_power_of_two(problem.hidden), 8 * arch.wave)
    plans = (EmbedPlan(warps=warps, depth_tile=8 * warps * arch.wave) for warps in (1, 2, 4))
    return [plan for plan in plans if plan.depth_tile <= min(longest, 1024)]


def rule(problem: Problem, arch: Arch) -> EmbedPlan:
    return replace(candidates(problem, arch)[-1], why="the longest slice that the row fills needs the fewest programs")


PLANNER = Planner("embed", candidates, rule)
