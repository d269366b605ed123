"""The 16-bit tiles for packed weights.

A warp decodes 16 columns of its own, straight into the matrix instruction's operand, and so a tile has a warp for each
16 columns. Every row tile decodes its weights again, which makes long row tiles worth more than with dense weights.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

from truetile.arch import Arch, Family
from truetile.ops.linear.tiles import PACKED_STEP, MatmulPlan, Problem, Scheduled, Segmented, Streamed, StreamedApart
from truetile.planning import ceil_div

_ANY = float("inf")
_FOUR_A_UNIT, THREE_A_UNIT = 128, 168  # registers a thread, for so many programs of four warps

# (row tile, column tile, depth step, warps, stages), from narrowest to widest: for few rows, and then for many.
_RDNA = (
    ((16, 16, 128, 1, 2), (16, 32, 128, 2, 2), (16, 64, 128, 4, 2), (16, 128, 128, 8, 2)),
    ((32, 64, 64, 4, 2), (64, 64, 64, 4, 2), (64, 128, 64, 8, 2)),
)
TILES = {
    Family.CDNA: (
        ((16, 16, 128, 1, 2), (16, 32, 128, 2, 2), (16, 64, 128, 4, 2), (16, 128, 128, 8, 2)),
        ((32, 64, 128, 4, 2), (64, 64, 128, 4, 2), (128, 64, 128, 4, 2), (128, 128, 128, 8, 2)),
    ),
    Family.RDNA: _RDNA,
    Family.GFX125: _RDNA,
    Family.AMPERE: (
        ((16, 16, 128, 1, 4), (16, 32, 128, 2, 4), (16, 64, 128, 4, 4), (16, 128, 128, 8, 4)),
        ((32, 64, 128, 4, 3), (64, 64, 128, 4, 3), (64, 128, 128, 8, 3)),
    ),
}


def _tile(rows: int, columns: int, depth: int, stages: int, prefetch_mib: int = 0) -> MatmulPlan:
    return MatmulPlan(
        row_tile=rows,
        column_tile=columns,
        depth_tile=depth,
        warps=columns // 16,
        stages=stages,
        copy_engine=rows >= 64,
        prefetch_mib=prefetch_mib,
    )


# By the most rows that they suit, from narrowest to widest.
HOPPER = {
    16: (_tile(16, 16, 128, 5, 16), _tile(16, 32, 128, 5, 16), _tile(16, 64, 128, 4, 16)),
    64: (_tile(64, 64, 128, 3), _tile(64, 128, 128, 3)),
    _ANY: (_tile(64, 64, 128, 3, 16), _tile(128, 64, 128, 3)),
}
HOPPER_SEARCH = (_tile(16, 32, 256, 4, 16), _tile(16, 64, 128, 6))  # for few rows
SCHEDULED = tuple(
    Scheduled(row_tile=rows, column_tile=128, depth_tile=PACKED_STEP, warps=4, stages=stages, persistent=True)
    for rows, stages in ((64, 8), (128, 6), (256, 3))
)
SEGMENTED = tuple(
    Segmented(row_tile=rows, column_tile=128, depth_tile=64, warps=4, stages=stages, parked_rows=rows - 128)
    for rows, stages in ((128, 6), (256, 3))
)


def streamed(problem: Problem, arch: Arch) -> Iterator[Streamed]:
    """The default first. A pair's halves run apart if the busiest unit then decodes less, or else has few programs."""
    plans = list(_streamed_together(problem, arch))
    if problem.paired and problem.segment_depth == problem.up_segment_depth == 0:
        stacked = replace(problem, paired=False, columns=2 * problem.columns)
        apart = StreamedApart(**asdict(next(_streamed_together(stacked, arch))))
        alone, together = (ceil_div(plan.programs(problem), arch.compute_units) for plan in (apart, plans[0]))
        plans.insert(0 if (alone < 2 * together or together <= 2) and problem.rows <= 32 else 1, apart)
    yield from plans


def _streamed_together(problem: Problem, arch: Arch) -> Iterator[Streamed]:
    """Four slabs ahead in each of 500 programs is about all that L2 keeps until it is read."""
    rows, ahead = min(max(problem.rows, 8), 64), 4 // problem.weights
    base = Streamed(
        row_tile=rows,
        column_tile=64,
        depth_tile=PACKED_STEP,
        warps=4,
        stages=3 if rows <= 32 else 2,
        split=problem.segments > 1,
        lookahead=ahead,
        registers=_FOUR_A_UNIT if rows * problem.weights <= 32 else THREE_A_UNIT,
        overlaps=problem.cheap and rows <= 16,
    )
    if problem.paired and not problem.cheap and (base.split or rows == 64):  # it would spill
        base = replace(base, registers=255 if rows == 64 else THREE_A_UNIT)
    base, in_twos = (_spread(replace(base, run=run), problem, arch) for run in (1, 2))
    if twos_first := _saves_a_round(base, problem, arch):
        yield in_twos
    yield base
    yield from (replace(base, lookahead=lookahead) for lookahead in (ahead // 2, 2 * ahead))
    yield replace(base, overlaps=not base.overlaps)
    yield replace(base, registers=255 if base.registers == THREE_A_UNIT else THREE_A_UNIT)
    yield replace(base, column_tile=128, warps=8, registers=128 if rows * problem.weights <= 64 else 255)
    if rows == 64:
        yield replace(base, row_tile=32, stages=3)
    if problem.segments > 2 and not twos_first:
        yield in_twos


def _spread(plan: Streamed, problem: Problem, arch: Arch) -> Streamed:
    """Programs start wherever the last kernel's end. With room for a fourth, some units get four and others two."""
    three = ceil_div(plan.programs(problem), arch.compute_units) == 3
    return replace(plan, registers=max(plan.registers, THREE_A_UNIT)) if three else plan


def _saves_a_round(plan: Streamed, problem: Problem, arch: Arch) -> bool:
    """Whether programs that need a second round would all run at once, and equally long, with two segments each."""
    at_once, even = 4 * arch.compute_units, problem.segments % 2 == 0 and problem.segments > 2
    return plan.registers == _FOUR_A_UNIT and even and at_once < plan.programs(problem) <= 2 * at_once
