"""How a matmul is launched. Hopper has a table of its own, and every other chip takes the widest tile that fills it."""

from collections.abc import Sequence
from dataclasses import replace

from truetile.arch import Arch, Family
from truetile.ops.linear import hopper_table
from truetile.ops.linear.tiles import MatmulPlan, Problem, fit
from truetile.planning import Evidence, Planner

FEW_ROWS = 16

# The waves that a launch should give each compute unit. Few rows wait on memory, and need more of them to hide it.
_WAVES_FOR_FEW_ROWS, _WAVES_FOR_MANY_ROWS = 16, 4

# (row tile, column tile, depth step, warps, stages), from narrowest to widest: for few rows, and then for many.
_Tiles = tuple[tuple[int, int, int, int, int], ...]
_SCALAR: tuple[_Tiles, _Tiles] = (
    ((16, 16, 32, 2, 2), (16, 32, 32, 2, 2), (16, 64, 16, 4, 2)),
    ((32, 32, 16, 4, 2), (64, 64, 16, 8, 2)),
)
_CDNA: tuple[_Tiles, _Tiles] = (
    ((16, 16, 256, 1, 2), (16, 32, 256, 2, 2), (16, 64, 128, 4, 2), (16, 128, 128, 4, 2)),
    ((32, 32, 128, 4, 2), (64, 64, 64, 4, 2), (128, 64, 64, 4, 2), (128, 128, 64, 4, 2)),
)
_RDNA: tuple[_Tiles, _Tiles] = (
    ((16, 16, 64, 1, 2), (16, 32, 64, 2, 2), (16, 64, 64, 4, 2), (16, 128, 64, 8, 2)),
    ((32, 32, 64, 4, 2), (64, 64, 64, 4, 2), (64, 128, 64, 8, 2)),
)
_AMPERE: tuple[_Tiles, _Tiles] = (
    ((16, 16, 256, 1, 4), (16, 32, 256, 2, 4), (16, 64, 128, 4, 4), (16, 128, 64, 4, 4)),
    ((32, 32, 128, 4, 4), (64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 128, 64, 8, 3)),
)
# A narrower tile, or another number of warps, would leave tcgen05 for mma.sync, whose bits may differ.
_BLACKWELL: tuple[_Tiles, _Tiles] = (
    ((16, 64, 256, 4, 5), (16, 128, 128, 4, 5)),
    ((64, 64, 128, 4, 4), (128, 128, 64, 8, 4), (256, 128, 64, 8, 4)),
)
_TILES = {
    Family.CDNA: _CDNA,
    Family.RDNA2: _SCALAR,
    Family.RDNA: _RDNA,
    Family.GFX125: _RDNA,
    Family.AMPERE: _AMPERE,
    Family.BLACKWELL: _BLACKWELL,
}


def candidates(problem: Problem, arch: Arch) -> list[MatmulPlan]:
    if _has_table(problem, arch):
        search = next(plans for most_rows, plans in hopper_table.SEARCH.items() if problem.rows <= most_rows)
        plans = [choice.plan for choice in _choices(problem)] + list(search)
    else:
        few, many = _SCALAR if problem.element_bytes == 4 else _TILES[arch.family]
        plans = [
            MatmulPlan(row_tile=rows, column_tile=columns, depth_tile=depth, warps=warps, stages=stages)
            for rows, columns, depth, warps, stages in (few if problem.rows <= FEW_ROWS else many)
        ]
    return list(dict.fromkeys(fit(plan, problem, arch) for plan in plans))


def pick_tile(plans: Sequence[MatmulPlan], problem: Problem, arch: Arch) -> MatmulPlan:
    """The widest of `plans` that still launches enough waves to fill the chip. They come narrowest first."""
    few = problem.rows <= FEW_ROWS
    evidence = Evidence.BORROWED if few and arch.is_amd else Evidence.DEFAULT
    if arch.is_rdna35 and problem.rows <= 2:
        why = "on RDNA 3.5, one or two rows keep the most loads in flight with the narrowest tile"
        return replace(plans[0], why=why, evidence=evidence)
    waves = (_WAVES_FOR_FEW_ROWS if few else _WAVES_FOR_MANY_ROWS) * arch.compute_units
    for plan in reversed(plans):
        tiles = plan.tiles(problem)
        if tiles >= arch.compute_units and tiles * plan.warps >= waves:
            return replace(plan, why=f"the widest tile that still launches {waves:,} waves", evidence=evidence)
    return replace(plans[0], why=f"no tile launches {waves:,} waves, so the narrowest", evidence=evidence)


def rule(problem: Problem, arch: Arch) -> MatmulPlan:
    if not _has_table(problem, arch):
        return pick_tile(candidates(problem, arch), problem, arch)
    fitted = ((choice, fit(choice.plan, problem, arch)) for choice in _choices(problem))
    choice, plan = next((c, plan) for c, plan in fitted if plan.tiles(problem) >= c.least_fill * arch.compute_units)
    return replace(plan, why=choice.why, evidence=hopper_table.EVIDENCE)


def _has_table(problem: Problem, arch: Arch) -> bool:
    return arch.family is Family.HOPPER and problem.element_bytes == 2


def _choices(problem: Problem) -> list[hopper_table.Choice]:
    """The rows of Hopper's table for the tightest bound on rows that admits the problem."""
    bound = min(choice.most_rows for choice in hopper_table.RULE if problem.rows <= choice.most_rows)
    return [choice for choice in hopper_table.RULE if choice.most_rows == bound]


PLANNER = Planner("linear", candidates, rule)
