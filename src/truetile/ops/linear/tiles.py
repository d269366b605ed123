"""A matmul's problem and plan, and how a tile from a table is cut down to suit a problem and a chip."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar

from truetile.arch import KIB, Arch, Family
from truetile.numerics import keeps_segments
from truetile.planning import Plan, ceil_div, ceil_power_of_two
from truetile.tables import UNLESS_DEFAULT

_BAND_ROWS = 2048  # with large tiles, the programs that run at once then cover a square of the output
_SHORTEST_STEP = 64  # below this, the depth step could make AMD's compiler pick another 16-bit matrix instruction
PACKED_STEP = 128  # a shorter step loads only part of each packed word
_PACKED_BLOCK = 256
STREAMED_ROWS = 32  # the most at which the streamed kernel is the default for any weight
_SHORT_ROWS = (63, 127)  # one row count of each kind that `is_short`
_SLACK_ROWS = (384, 768, 1536, 3072)  # the most of each kind that `is_slack`
_WIDEST_STREAMED = 128  # columns: every tile of that kernel divides it
_BARRIER_BYTES = KIB
_STORE_BYTES = 33 * KIB  # the most that the epilogues of a resident program take
_RELAY_SLABS = 8  # what a relay was timed to cost, in slabs of a tile
SCRATCH_BYTES = 128 * KIB * KIB  # the most that one call holds of decoded weights


def decodes_cheaply(format: str) -> bool:
    """Whether a format's weights are decoded in 16-bit pairs, as a rule. That takes half the instructions."""
    return format.startswith("MLX") and not format.startswith("MLX8")


def is_wide(format: str) -> bool:
    """Whether a dear format has more than four bits a weight, whose words take more registers."""
    return format.startswith(("Q5", "Q6", "Q8", "MLX8"))


def is_short(rows: int, arch: Arch) -> bool:
    """Whether the rows would leave part of a lone tile to Hopper's copy engine, which is slow to fill it with zeros."""
    return arch.family is Family.HOPPER and 32 < rows < 128 and rows != 64


def is_slack(rows: int, arch: Arch) -> bool:
    """Whether the rows are at most three quarters of their power of two, where Hopper's rounds are few and long."""
    return arch.gluon and any(2 * most < 3 * rows <= 3 * most for most in _SLACK_ROWS)


def rows_between(most: int) -> list[int]:
    """The row counts up to `most` that meet whichever plans the powers of two do not."""
    return [rows for rows in (*_SHORT_ROWS, *_SLACK_ROWS) if rows <= most]


def goes_abreast(arch: Arch, rows: int, depth: int, widths: tuple[int, int], cheap: tuple[bool, bool]) -> bool:
    """Whether two packed weights of 16-bit activations share a launch of the streamed kernel, under one plan.

    With few rows, a narrow weight's own launch is nearly all latency.
    """
    whole = widths[0] % _WIDEST_STREAMED == widths[1] % 16 == depth % (2 * PACKED_STEP) == 0 and min(widths) > 0
    return arch.gluon and rows <= STREAMED_ROWS and whole and keeps_segments(widths, depth) and cheap[0] == cheap[1]


@dataclass(frozen=True, kw_only=True)
class Problem:
    rows: int  # rounded up to a power of two, so that a few dry runs meet every plan
    columns: int
    depth: int
    element_bytes: int = 2
    out_bytes: int = 2
    paired: bool = False  # gate and up: two weights and two accumulators
    residual: bool = False
    vectorised: bool = True  # pointer loads of the input and the weights can move 16 bytes at a time
    copyable: bool = True  # the input and every plain weight are aligned matrices, which a copy engine can fetch
    out_copyable: bool = True  # and so are the output and the residual
    packed: bool = False  # some weight needs a decoder
    slabs: bool = False  # every weight is stored in slabs
    cheap: bool = False  # and decodes cheaply
    wide: bool = field(default=False, metadata=UNLESS_DEFAULT)  # some format `is_wide`
    short: bool = field(default=False, metadata=UNLESS_DEFAULT)  # one plain weight, under rows that are `is_short`
    slack: bool = field(default=False, metadata=UNLESS_DEFAULT)  # packed or segmented, under rows that are `is_slack`
    segment_depth: int = 0  # from the numerics; 0 is one chain
    up_segment_depth: int = 0

    @property
    def weights(self) -> int:
        return 2 if self.paired else 1

    @property
    def most_rows(self) -> int:
        return self.rows * 3 // 4 if self.slack else self.rows

    @property
    def segments(self) -> int:
        """How many programs can share a tile's depth. The halves of a pair must agree on where segments end."""
        if self.segment_depth == 0 or (self.paired and self.up_segment_depth != self.segment_depth):
            return 1
        return ceil_div(self.depth, self.segment_depth)


@dataclass(frozen=True, kw_only=True)
class MatmulPlan(Plan):
    row_tile: int
    column_tile: int  # a gate column and its up column count as one
    depth_tile: int
    copy_engine: bool = False  # tiles come by TMA
    copy_out: bool = False  # and leave by it
    persistent: bool = False  # one program a compute unit, whose next loads overlap its epilogue
    prefetch_mib: int = 0  # how much of the weights is asked into L2 while the kernel before this one ends
    split: bool = False  # each segment of the depth has a program of its own, where otherwise one folds them all

    @property
    def band(self) -> int:
        """How many row tiles run together."""
        return _BAND_ROWS // self.row_tile

    @property
    def store_parts(self) -> int:
        """A persistent program's epilogue cannot borrow the pipeline's buffers, so it takes half a tile at a time."""
        return 2 if self.persistent else 1

    def resized(self, rows: int, columns: int) -> "MatmulPlan":
        return replace(self, row_tile=rows, column_tile=columns)

    def tiles(self, problem: Problem) -> int:
        return ceil_div(problem.rows, self.row_tile) * ceil_div(problem.columns, self.column_tile)

    def sharers(self, problem: Problem) -> int:
        """How many programs share a tile."""
        return problem.segments if self.split else 1

    def programs(self, problem: Problem) -> int:
        return self.tiles(problem) * self.sharers(problem)

    def totals(self, problem: Problem) -> int:
        """How many accumulators a program holds."""
        folds = 0 if self.split else (problem.segment_depth > 0) + (problem.up_segment_depth > 0)
        return problem.weights + folds

    def prefetch_depth(self, problem: Problem) -> int:
        """How much of a program's depth the prefetch covers. A packed weight counts as four bits."""
        step = _PACKED_BLOCK if problem.packed else _SHORTEST_STEP
        step_bytes = problem.weights * problem.columns * (step // 2 if problem.packed else step * problem.element_bytes)
        parts, depth = (problem.segments, problem.segment_depth) if self.split else (1, problem.depth)
        return min(ceil_div(self.prefetch_mib * KIB * KIB, step_bytes * parts) * step, depth)

    def shared_bytes(self, problem: Problem, arch: Arch) -> int:
        """An upper bound on the shared memory that the compiler takes for dense weights."""
        step = (problem.weights * self.column_tile + self.row_tile) * self.depth_tile * problem.element_bytes
        loads, store = self.stages * step, self.row_tile * self.column_tile * problem.out_bytes // self.store_parts
        if not arch.is_amd:
            return (loads + store if self.persistent else max(loads, store)) + _BARRIER_BYTES
        # Chips with more LDS copy asynchronously into padded buffers. On the others one stage waits in registers.
        return max(loads + loads // 8 if arch.shared_bytes > 64 * KIB else max(loads - step, step), store)


@dataclass(frozen=True, kw_only=True)
class Resident(MatmulPlan):
    """A Hopper kernel with one program on each compute unit. A nearly empty last round costs as much as a full one."""

    def tiles(self, problem: Problem) -> int:
        return super().tiles(replace(problem, rows=problem.most_rows))

    def rounds(self, problem: Problem, arch: Arch) -> float:
        """The busiest program's work in whole tiles, unless they are split."""
        return ceil_div(self.tiles(problem), arch.compute_units)


@dataclass(frozen=True, kw_only=True)
class Scheduled(Resident):
    """The scheduled Hopper kernel, whose stages hold only the input. A second launch folds a split."""

    turns: bool = True  # its two warpgroups multiply in strict alternation
    relays: bool = field(default=False, metadata=UNLESS_DEFAULT)  # the last rounds are cut into equal stretches

    def rounds(self, problem: Problem, arch: Arch) -> float:
        saved = _relay_saves(self.tiles(problem), problem, arch) if self.relays else 0
        return super().rounds(problem, arch) - saved * PACKED_STEP / problem.depth

    def shared_bytes(self, problem: Problem, arch: Arch) -> int:
        return self.stages * self.row_tile * self.depth_tile * problem.element_bytes + _STORE_BYTES


@dataclass(frozen=True, kw_only=True)
class Segmented(Resident):
    """The segmented Hopper kernel, for one unpacked weight."""

    parked_rows: int  # none of a tile's or half, whose earlier segments wait in shared memory

    def shared_bytes(self, problem: Problem, arch: Arch) -> int:
        step = (self.row_tile + self.column_tile) * self.depth_tile * problem.element_bytes
        store = _STORE_BYTES if problem.out_bytes == 4 else _STORE_BYTES // 2
        return self.stages * step + 4 * self.parked_rows * self.column_tile + store


@dataclass(frozen=True, kw_only=True)
class Streamed(MatmulPlan):
    """The streamed Hopper kernel. A stage holds the input of two products."""

    lookahead: int  # how many slabs ahead the weights are asked into L2
    registers: int  # the most for a thread, which sets how many programs share a compute unit
    overlaps: bool = True  # a step's second slab is decoded while its first multiplies, which takes 32 more registers
    run: int = field(default=1, metadata=UNLESS_DEFAULT)  # the segments of one program, if it is split
    apart: ClassVar[bool] = False

    def sharers(self, problem: Problem) -> int:
        return ceil_div(super().sharers(problem), self.run)

    def shared_bytes(self, problem: Problem, arch: Arch) -> int:
        slabs = 1 if problem.paired and not self.apart else 2
        step = slabs * self.row_tile * self.depth_tile * problem.element_bytes
        return max(self.stages * step, self.row_tile * self.column_tile * problem.out_bytes) + _BARRIER_BYTES


@dataclass(frozen=True, kw_only=True)
class StreamedApart(Streamed):
    """For a pair without segments: the gate and the up half of a tile have a program each."""

    apart: ClassVar[bool] = True
    halves: int = 2  # as a field, it also tells this plan from a plain one in a tuning table

    def sharers(self, problem: Problem) -> int:
        return self.halves


@dataclass(frozen=True, kw_only=True)
class Unpacking(Plan):
    """Decode the weights into scratch, some columns at a time, and multiply those under a dense plan."""

    columns: int


def relay_grain(tiles: int, problem: Problem, arch: Arch) -> int:
    """The slabs between the places where a relay may cut a tile, or 0 if cutting would save no time."""
    return _finest_grain(problem) if _relay_saves(tiles, problem, arch) else 0


def _finest_grain(problem: Problem) -> int:
    """Within a segment there would be two totals to hand over. One chain can be cut after any step."""
    return problem.segment_depth // PACKED_STEP or 2


def _relay_saves(tiles: int, problem: Problem, arch: Arch) -> int:
    """How many slabs sooner the launch ends."""
    units, slabs, grain = arch.compute_units, problem.depth // PACKED_STEP, _finest_grain(problem)
    if tiles <= units or tiles % units == 0:
        return 0
    stretch = ceil_div((units + tiles % units) * ceil_div(slabs, grain), units) * grain
    return max(2 * slabs - stretch - _RELAY_SLABS, 0)


def fit(plan: MatmulPlan, problem: Problem, arch: Arch) -> MatmulPlan:
    """`plan` without what the problem cannot use or the chip cannot hold."""
    # Only mma.sync takes 8 rows, and a tile of 64 columns or more is meant for the wider instructions.
    fewest_rows = 16 if arch.is_amd or plan.column_tile >= 64 or problem.element_bytes == 4 else 8
    rows, columns, depth = min(plan.row_tile, max(problem.rows, fewest_rows)), plan.column_tile, plan.depth_tile
    copy_engine = plan.copy_engine and arch.copy_engine and problem.copyable
    if not (copy_engine or problem.vectorised):  # each element then needs registers for its address
        rows, columns, depth = min(rows, 32), min(columns, 64), min(depth, _SHORTEST_STEP)
        if arch.family is Family.AMPERE:
            plan = replace(plan, warps=max(plan.warps, 2))
    # A pair then has the same bytes in flight as one weight.
    whole_words = problem.packed and arch.family is not Family.RDNA  # there two decoded steps outgrow the registers
    if problem.paired and depth > (PACKED_STEP if whole_words else _SHORTEST_STEP):
        depth //= 2
    if segment_depth := problem.segment_depth or problem.up_segment_depth:
        depth = math.gcd(depth, segment_depth)
    while plan.totals(problem) * rows * columns > _most_totals(problem, arch) * plan.warps * arch.wave:
        shortest = 16 if problem.packed else columns  # a packed tile keeps its columns, which its warps share out
        rows, columns = (rows // 2, columns) if rows > shortest else (rows, columns // 2)
    copy_out = plan.copy_out and copy_engine and problem.out_copyable
    # An fp32 tile leaves a persistent program too few stages, and with two totals ptxas waits for each wgmma in turn.
    persistent = plan.persistent and copy_out and problem.out_bytes == 2 and plan.totals(problem) == 1
    if persistent and problem.residual:  # there is no room for both the residual's change of layout and a TMA buffer
        copy_out = False
    plan = replace(
        plan,
        row_tile=rows,
        column_tile=columns,
        depth_tile=min(depth, max(ceil_power_of_two(problem.depth), _SHORTEST_STEP)),
        copy_engine=copy_engine,
        copy_out=copy_out,
        persistent=persistent,
    )
    while plan.shared_bytes(problem, arch) > arch.shared_bytes and plan.stages > 1:
        if plan.stages == 2 and plan.depth_tile > _SHORTEST_STEP:
            plan = replace(plan, depth_tile=plan.depth_tile // 2)
        else:
            plan = replace(plan, stages=plan.stages - 1)
    return plan


def _most_totals(problem: Problem, arch: Arch) -> int:
    """How many fp32 totals a thread can hold beside its operands."""
    if problem.element_bytes == 4 or arch.family is Family.RDNA2:
        return 16
    if problem.packed and arch.family is Family.RDNA:  # each lane decodes a whole row of the operand
        return 32
    return 128 if arch.family in (Family.HOPPER, Family.BLACKWELL) and problem.out_copyable else 64
