"""How sampling is launched, and the constants that fix which token is drawn."""

from dataclasses import dataclass

from truetile import planning
from truetile.arch import Arch
from truetile.planning import Planner, ceil_div, ceil_power_of_two

# These are numerics, not plan: each can move a token that lies on a cut.
CHUNK = 1024  # tokens whose probabilities are measured against one maximum
MASS_BITS = 38  # the fixed-point probability of a row's best token is 2 ** MASS_BITS
HOTTEST = 2.0**64  # temperatures stop here, so that noise cannot make a finite logit infinite

LARGEST_VOCABULARY = 1 << 22  # a row's total mass fits in 63 bits, and its chunks in one program


@dataclass(frozen=True)
class Problem:
    """The row count is absent: a row of a real vocabulary has chunks enough to fill a chip."""

    vocabulary: int

    @property
    def chunks(self) -> int:
        return ceil_div(self.vocabulary, CHUNK)


@dataclass(frozen=True, kw_only=True)
class Plan(planning.Plan):
    """`warps` work on a chunk, and `row_warps` then combine a row's chunks, one to a lane."""

    row_warps: int
    lanes: int


def _lanes(problem: Problem) -> int:
    return max(ceil_power_of_two(problem.chunks), 64)


def candidates(problem: Problem, arch: Arch) -> list[Plan]:
    lanes = _lanes(problem)
    return [Plan(warps=warps, row_warps=row_warps, lanes=lanes) for warps in (2, 4, 8) for row_warps in (1, 2, 4, 8)]


def rule(problem: Problem, arch: Arch) -> Plan:
    lanes = _lanes(problem)
    return Plan(
        warps=128 // arch.wave,
        row_warps=min(lanes // arch.wave, 8),
        lanes=lanes,
        why="eight tokens a thread keep half of a sort in registers, and a thread a chunk searches them all at once",
    )


planner = Planner("sample", candidates, rule)
