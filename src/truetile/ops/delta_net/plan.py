"""How Gated DeltaNet is launched: the convolution's tiles, and the recurrence's."""

from dataclasses import dataclass, replace

from truetile import planning
from truetile.arch import Arch
from truetile.numerics import DELTA_RUN, DELTA_STRANDS
from truetile.planning import Planner, ceil_div, ceil_power_of_two

LARGEST_HEAD, WIDEST_CONVOLUTION = 256, 8

_MOST_HELD = 64  # elements of the state in one lane
_MOST_LANES = 1024
_STAGED_ELEMENTS = 32  # of the next block's queries and keys, in one lane


@dataclass(frozen=True)
class Layer:
    """What the kernels are compiled for."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    width: int  # of the convolution
    tiled_heads: bool = False

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def key_width(self) -> int:
        """The key size, padded so that every strand has as many runs."""
        return max(ceil_power_of_two(self.key_size), DELTA_STRANDS * DELTA_RUN)

    @property
    def value_width(self) -> int:
        return ceil_power_of_two(self.value_size)

    @property
    def links(self) -> int:
        """The key rows in one strand."""
        return self.key_width // DELTA_STRANDS


@dataclass(frozen=True)
class Problem:
    """A ragged call's plans ignore its size, since the host cannot tell one long sequence from many short ones."""

    layer: Layer
    decodes: int  # the sequences, rounded up to a power of two, if each has one token. Otherwise 0


def problem_of(layer: Layer, sequences: int, ragged: bool) -> Problem:
    return Problem(layer, 0 if ragged else ceil_power_of_two(sequences))


@dataclass(frozen=True, kw_only=True)
class Tiling(planning.Plan):
    """A program of the convolution owns some tokens of one head."""

    tokens: int


@dataclass(frozen=True, kw_only=True)
class Recurrence(planning.Plan):
    """A program owns some value columns of one head of one sequence, and each of its warps all the key rows."""

    warp_columns: int
    normed: bool = False  # it owns the whole head, and applies the norm itself
    staged: int = 0  # the tokens that go through shared memory together, in the Gluon kernel

    @property
    def columns(self) -> int:
        return self.warps * self.warp_columns

    def programs(self, layer: Layer) -> int:
        """Of one sequence."""
        return layer.value_heads * ceil_div(layer.value_size, self.columns)


def tilings(problem: Problem, arch: Arch) -> list[Tiling]:
    """The rule's choice comes first. A ragged tile is longer than any history, so only a sequence's first reads one."""
    if problem.decodes:
        return [Tiling(warps=warps, tokens=1) for warps in (1, 2)]
    return [Tiling(warps=1, stages=stages, tokens=tokens) for stages in (2, 1) for tokens in (16, 8, 32)]


def _tiling(problem: Problem, arch: Arch) -> Tiling:
    why = "a head's sums stay within one warp" + ", and 16 tokens share its weights" * (not problem.decodes)
    return replace(tilings(problem, arch)[0], why=why)


def _spreads(layer: Layer, arch: Arch) -> list[int]:
    """The columns that a warp can hold: one, two or four in each lane."""
    counts = (count for count in (1, 2, 4) if count * layer.links <= _MOST_HELD)
    return [count * arch.wave // DELTA_STRANDS for count in counts]


def recurrences(problem: Problem, arch: Arch) -> list[Recurrence]:
    layer, plans = problem.layer, []
    for columns in _spreads(layer, arch):
        whole = ceil_div(layer.value_width, columns)
        plans += [Recurrence(warps=warps, warp_columns=columns) for warps in dict.fromkeys((min(whole, 4), 1))]
        if problem.decodes and whole * arch.wave <= _MOST_LANES // 2:
            plans.append(Recurrence(warps=whole, warp_columns=columns, normed=True))
        if arch.gluon and not problem.decodes:
            for warps in (4, 8):
                tokens = min(_STAGED_ELEMENTS * warps * arch.wave // (2 * layer.key_width), 32)
                plans.append(Recurrence(warps=warps, warp_columns=columns, staged=tokens))
    return plans


def _recurrence(problem: Problem, arch: Arch) -> Recurrence:
    plans, spreads = recurrences(problem, arch), _spreads(problem.layer, arch)
    if normed := [plan for plan in plans if plan.normed]:
        return replace(normed[-1], why="a program that owns a whole head applies the norm, which saves a launch")
    if problem.decodes:
        plan = Recurrence(warps=1, warp_columns=spreads[-1])
        return replace(plan, why="a whole head does not fit one program's registers, and wide rows stream best")
    if staged := [plan for plan in plans if plan.staged and (plan.warps, plan.warp_columns) == (4, spreads[1])]:
        return replace(staged[0], why="tokens staged in shared memory keep memory's latency out of the serial loop")
    why = "two columns a lane share each key that it loads, and leave a sequence enough warps to fill the chip"
    return replace(next(plan for plan in plans if plan.warp_columns == spreads[1]), why=why)


TILING = Planner("delta_net tiling", tilings, _tiling)
RECURRENCE = Planner("delta_net", recurrences, _recurrence)
