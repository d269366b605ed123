"""How the gate is launched. The choice ignores the token count, so a model needs one binary for each use."""

from dataclasses import dataclass, replace

from truetile import planning
from truetile.arch import Arch
from truetile.planning import Planner, ceil_power_of_two


@dataclass(frozen=True)
class Problem:
    width: int


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    rows: int  # of one program. A row is one group of one token
    columns: int


def candidates(problem: Problem, arch: Arch) -> list[Plan]:
    """Each thread takes eight elements, which is one 16-byte load of a 16-bit tensor."""
    plans = []
    for warps in (1, 2, 4):
        elements = 8 * warps * arch.wave
        columns = min(ceil_power_of_two(problem.width), elements)
        plans.append(Plan(warps=warps, rows=elements // columns, columns=columns))
    return plans


def rule(problem: Problem, arch: Arch) -> Plan:
    return replace(candidates(problem, arch)[-1], why="one load a thread from each input, in the fewest programs")


planner = Planner("gate", candidates, rule)
