"""How RMSNorm is launched. The choice ignores the row count, so a model needs one binary for each width."""

from dataclasses import dataclass, replace

from truetile import planning
from truetile.arch import Arch, Family
from truetile.planning import Planner, ceil_power_of_two

# The most columns that a program holds at once. Wider rows are summed chunk by chunk, so this fixes their bits.
CHUNK = 16384

_MOST_LANES = 1024  # with fewer, a whole chunk spills on RDNA and sm_120
_MOST_HOPPER_LANES = 512
_ELEMENTS_PER_LANE = (8, 16, 32)


@dataclass(frozen=True)
class Problem:
    width: int

    @property
    def columns(self) -> int:
        """The width of a tile."""
        return min(ceil_power_of_two(self.width), CHUNK)


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    rows: int  # of one program


def _spread(problem: Problem, arch: Arch, elements_per_lane: int, fewest_warps: int) -> Plan:
    per_warp = elements_per_lane * arch.wave
    most_warps = (_MOST_HOPPER_LANES if arch.family is Family.HOPPER else _MOST_LANES) // arch.wave
    warps = min(max(problem.columns // per_warp, fewest_warps), most_warps)
    return Plan(warps=warps, rows=max(warps * per_warp // problem.columns, 1))


def candidates(problem: Problem, arch: Arch) -> list[Plan]:
    plans = (_spread(problem, arch, elements, warps) for elements in _ELEMENTS_PER_LANE for warps in (2, 4))
    return list(dict.fromkeys(plans))


def rule(problem: Problem, arch: Arch) -> Plan:
    why = "16 elements a lane keep the whole row in flight, with few warps to sum across"
    return replace(_spread(problem, arch, 16, 2), why=why)


planner = Planner("norm", candidates, rule)
