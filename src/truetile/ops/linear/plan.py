"""How a matmul is launched. Hopper has a table of its own, and every other chip takes the widest tile that fills it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from truetile.arch import Arch, Family
from truetile.ops.linear import hopper_table, packed_table
from truetile.ops.linear.tiles import (
    PACKED_STEP,
    SCRATCH_BYTES,
    STREAMED_ROWS,
    MatmulPlan,
    Problem,
    Scheduled,
    Segmented,
    Streamed,
    Unpacking,
    fit,
    relay_grain,
)
from truetile.planning import Evidence, Plan, Planner, ceil_div

FEW_ROWS = 16
_MOST_SPLIT_ROWS = 128  # beyond this, the partial sums outweigh the weights many times
_UNPACKS_FROM_ROWS = 1024
_SCHEDULED_ROWS_IF_DEAR = 1024  # the most at which a format that is dear to decode does better in the scheduled kernel
_UNPACKED_GRAIN = 256  # columns: every tile divides it

# Of the scheduled kernel: the totals that a thread can hold, and a tile's fixed cost, counted in rows.
_SCHEDULED_TOTALS, _SCHEDULED_OVERHEAD, _SCHEDULED_OVERHEAD_IF_DEAR = 128, 64, 100
_RELAYING_PACE = 1.02  # the code for a relay slows every step
_LONG_SEGMENT = 1024  # from which even a cheap format's work outweighs its partial sums
_SEGMENTED_OVERHEAD = 20  # a tile's fixed cost in that kernel, counted in rows

_WAVES_FOR_MANY_ROWS = 4  # that a launch should give each compute unit
_PROGRAMS_FOR_FEW_PACKED_ROWS = 2.5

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


def candidates(problem: Problem, arch: Arch) -> Sequence[Plan]:
    if problem.packed:
        plans = [*tiles_for(problem, arch), *_split_tiles(problem, arch)]
        if has_table(problem, arch) and problem.rows <= FEW_ROWS:
            split = _can_split(problem)
            plans += (fit(replace(plan, split=split), problem, arch) for plan in packed_table.HOPPER_SEARCH)
        scheduled = _scheduled(problem, arch)
        plans += scheduled + [replace(plan, turns=False) for plan in scheduled[-1:]]
        plans += _relayed(scheduled, problem, arch) + _scheduled_splits(problem, arch)
        plans += _streamed(problem, arch)
        return [*dict.fromkeys(plans), *_unpackings(problem)]
    if has_table(problem, arch):
        plans = [*(choice.plan for choice in _choices(problem)), *_for_rows(hopper_table.SEARCH, problem)]
        return [*dict.fromkeys(fit(plan, problem, arch) for plan in plans), *_segmented(problem, arch)]
    return tiles_for(problem, arch)


def tiles_for(problem: Problem, arch: Arch, split: bool = False) -> list[MatmulPlan]:
    """The tiles that `pick_tile` chooses among, narrowest first."""
    if has_table(problem, arch):
        plans = [plan for plan in _for_rows(packed_table.HOPPER, problem) if plan.column_tile * problem.weights <= 128]
    else:
        tables = _TILES | packed_table.TILES if problem.packed else _TILES
        few, many = _SCALAR if problem.element_bytes == 4 else tables[arch.family]
        plans = [
            MatmulPlan(row_tile=rows, column_tile=columns, depth_tile=depth, warps=warps, stages=stages)
            for rows, columns, depth, warps, stages in (few if problem.rows <= FEW_ROWS else many)
        ]
    return list(dict.fromkeys(fit(replace(plan, split=split), problem, arch) for plan in plans))


def pick_tile(plans: Sequence[MatmulPlan], problem: Problem, arch: Arch) -> MatmulPlan:
    """The widest of `plans` that still launches enough waves to fill the chip. They come narrowest first."""
    few = problem.rows <= FEW_ROWS
    evidence = Evidence.BORROWED if few and arch.is_amd else Evidence.DEFAULT
    if arch.is_rdna35 and problem.rows <= 2:
        why = "on RDNA 3.5, one or two rows keep the most loads in flight with the narrowest tile"
        return replace(plans[0], why=why, evidence=evidence)
    if few and problem.packed and not arch.is_amd:
        # Every width launches the same waves. Wide tiles read the input less often, and narrow ones spread more evenly.
        least = _PROGRAMS_FOR_FEW_PACKED_ROWS * arch.compute_units
        plan = next((plan for plan in reversed(plans) if plan.programs(problem) >= least), plans[0])
        return replace(plan, why=f"the widest tile that still launches {least:,.0f} programs, or else the narrowest")
    waves = (arch.few_row_waves if few else _WAVES_FOR_MANY_ROWS) * arch.compute_units
    for plan in reversed(plans):
        programs = plan.programs(problem)
        if programs >= arch.compute_units and programs * plan.warps >= waves:
            return replace(plan, why=f"the widest tile that still launches {waves:,} waves", evidence=evidence)
    return replace(plans[0], why=f"no tile launches {waves:,} waves, so the narrowest", evidence=evidence)


def rule(problem: Problem, arch: Arch) -> Plan:
    if problem.packed:
        return _packed_rule(problem, arch)
    if not has_table(problem, arch):
        return pick_tile(tiles_for(problem, arch), problem, arch)
    # A tall tile with one round would have no loads to overlap its epilogue.
    if filling := [plan for plan in _segmented(problem, arch) if plan.tiles(problem) > arch.compute_units]:
        best = min(filling, key=lambda plan: plan.rounds(problem, arch) * (plan.row_tile + _SEGMENTED_OVERHEAD))
        why = "a second total for the segments, in the fewest, fullest rounds"
        return replace(best, why=why, evidence=Evidence.MEASURED)
    fitted = ((choice, fit(choice.plan, problem, arch)) for choice in _choices(problem) if choice.suits(problem))
    choice, plan = next((c, plan) for c, plan in fitted if plan.tiles(problem) >= c.least_fill * arch.compute_units)
    return replace(plan, why=choice.why, evidence=hopper_table.EVIDENCE)


def _packed_rule(problem: Problem, arch: Arch) -> Plan:
    if problem.rows <= (STREAMED_ROWS if problem.segments > 1 else 64) and (streamed := _streamed(problem, arch)):
        if _is_small_pair(streamed[0], problem, arch):
            plan = fit(replace(packed_table.HOPPER_SEARCH[0], split=True), problem, arch)
            return replace(plan, why="a small pair needs narrow tiles to fill the chip", evidence=Evidence.MEASURED)
        why = "few rows wait on the weights, which many small programs stream"
        return replace(streamed[0], why=why, evidence=Evidence.MEASURED)
    if (
        problem.rows > 64
        and (problem.cheap or problem.rows <= _SCHEDULED_ROWS_IF_DEAR)
        and (scheduled := _scheduled(problem, arch))
    ):
        best = min(scheduled + _relayed(scheduled, problem, arch), key=lambda plan: _duration(plan, problem, arch))
        fills = _mostly_fills(best, problem, arch) if problem.cheap else 2 * best.tiles(problem) > arch.compute_units
        if problem.rows >= _UNPACKS_FROM_ROWS or fills:
            why = "one warpgroup decodes while the other multiplies, in the fewest, fullest rounds"
            return replace(best, why=why, evidence=Evidence.MEASURED)
        if (splits := _scheduled_splits(problem, arch)) and _pays_to_split(splits[-1], problem, arch):
            why = f"whole tiles would leave the chip idle, so their {problem.segments} segments run side by side"
            return replace(splits[-1], why=why, evidence=Evidence.MEASURED)
    if problem.rows >= _UNPACKS_FROM_ROWS and (unpacked := _unpackings(problem)):
        return replace(unpacked[0], why="with so many rows, decoding the weights once costs less than once a row tile")
    folded, split = tiles_for(problem, arch), _split_tiles(problem, arch)
    if split and (problem.rows <= FEW_ROWS or _leaves_idle(folded[0], problem, arch)):
        plan = pick_tile(split, problem, arch)
        if not problem.cheap and not _is_one_round(plan, problem, arch) and (streamed := _streamed(problem, arch)):
            why = "the segments of a format that is dear to decode spread best as many small programs"
            return replace(streamed[0], why=why, evidence=Evidence.MEASURED)
        return replace(plan, why=f"{problem.segments} segments side by side fill the chip better; {plan.why}")
    return pick_tile(folded, problem, arch)


def _is_small_pair(plan: Streamed, problem: Problem, arch: Arch) -> bool:
    """Timed at one row of Q4_K, so it is not assumed of cheaper or wider formats."""
    like_timed = problem.rows == 1 and not (problem.cheap or problem.wide)
    return like_timed and problem.paired and plan.split and plan.programs(problem) < arch.compute_units


def _pays_to_split(plan: Scheduled, problem: Problem, arch: Arch) -> bool:
    """It costs a second launch. Pairs were not timed."""
    long = not problem.cheap or problem.segment_depth >= _LONG_SEGMENT
    return long and not problem.paired and 3 * plan.programs(problem) >= arch.compute_units


def _mostly_fills(plan: MatmulPlan, problem: Problem, arch: Arch) -> bool:
    return plan.programs(problem) >= 0.7 * arch.compute_units


def _is_one_round(plan: MatmulPlan, problem: Problem, arch: Arch) -> bool:
    """Whether programs of eight warps, two to a compute unit, all run at once. A wide format leaves room for one."""
    return plan.warps == 8 and not problem.wide and plan.programs(problem) <= 2 * arch.compute_units


def _leaves_idle(plan: MatmulPlan, problem: Problem, arch: Arch) -> bool:
    """On Hopper, a program that is alone on its unit has nothing to multiply while it decodes a dear format."""
    if has_table(problem, arch) and not problem.cheap:
        return plan.programs(problem) < 2 * arch.compute_units
    return not _mostly_fills(plan, problem, arch)


def _suits_gluon(problem: Problem, arch: Arch) -> bool:
    """Its kernels take steps of up to two whole slabs, and make aligned loads and stores."""
    whole_steps = problem.depth > 0 and problem.depth % (2 * PACKED_STEP) == 0
    aligned = problem.copyable and problem.out_copyable and problem.element_bytes == 2
    return arch.gluon and (problem.slabs or not problem.packed) and whole_steps and aligned


def _streamed(problem: Problem, arch: Arch) -> list[Streamed]:
    if _suits_gluon(problem, arch) and problem.vectorised and problem.rows <= _MOST_SPLIT_ROWS:
        return list(packed_table.streamed(problem, arch))
    return []


def _scheduled(problem: Problem, arch: Arch) -> list[Scheduled]:
    if not (_suits_gluon(problem, arch) and problem.rows > FEW_ROWS):
        return []
    return [
        plan
        for plan in packed_table.SCHEDULED
        if plan.row_tile <= max(problem.rows, 64) and plan.totals(problem) * plan.row_tile // 2 <= _SCHEDULED_TOTALS
    ]


def _relayed(plans: Sequence[Scheduled], problem: Problem, arch: Arch) -> list[Scheduled]:
    return [replace(plan, relays=True) for plan in plans if relay_grain(plan.tiles(problem), problem, arch)]


def _duration(plan: Scheduled, problem: Problem, arch: Arch) -> float:
    overhead = _SCHEDULED_OVERHEAD if problem.cheap else _SCHEDULED_OVERHEAD_IF_DEAR
    return plan.rounds(problem, arch) * (plan.row_tile + overhead) * (_RELAYING_PACE if plan.relays else 1)


def _scheduled_splits(problem: Problem, arch: Arch) -> list[Scheduled]:
    plans = (replace(plan, split=True) for plan in _scheduled(problem, arch) if plan.row_tile <= 128)
    return [plan for plan in plans if problem.segments > 1 and 2 * plan.tiles(problem) <= arch.compute_units]


def _segmented(problem: Problem, arch: Arch) -> list[Segmented]:
    suits = problem.segment_depth > 0 and not problem.paired and _suits_gluon(problem, arch)
    return [plan for plan in packed_table.SEGMENTED if suits and plan.shared_bytes(problem, arch) <= arch.shared_bytes]


def _can_split(problem: Problem) -> bool:
    return problem.segments > 1 and problem.rows <= _MOST_SPLIT_ROWS


def _split_tiles(problem: Problem, arch: Arch) -> list[MatmulPlan]:
    return tiles_for(problem, arch, split=True) if _can_split(problem) else []


def _unpackings(problem: Problem) -> list[Unpacking]:
    """The fewest equal runs of columns that each fit the scratch, if there are enough rows to think of it."""
    most = SCRATCH_BYTES // (problem.weights * max(problem.depth, 1) * problem.element_bytes * _UNPACKED_GRAIN)
    if problem.rows <= _MOST_SPLIT_ROWS or most == 0:
        return []
    grains = ceil_div(problem.columns, _UNPACKED_GRAIN)
    return [Unpacking(warps=4, columns=ceil_div(grains, ceil_div(grains, most)) * _UNPACKED_GRAIN)]


def _for_rows(table: Mapping[Any, Sequence[MatmulPlan]], problem: Problem) -> Sequence[MatmulPlan]:
    return next(plans for most_rows, plans in table.items() if problem.rows <= most_rows)


def has_table(problem: Problem, arch: Arch) -> bool:
    """Whether Hopper's own tiles apply, which are for 16-bit activations."""
    return arch.family is Family.HOPPER and problem.element_bytes == 2


def _choices(problem: Problem) -> list[hopper_table.Choice]:
    """The rows of Hopper's table for the tightest bound on rows that admits the problem."""
    bound = min(choice.most_rows for choice in hopper_table.RULE if problem.rows <= choice.most_rows)
    return [choice for choice in hopper_table.RULE if choice.most_rows == bound]


def _rounded(problem: Problem) -> list[Problem]:
    return [replace(problem, short=False, wide=False, slack=False)]


PLANNER = Planner("linear", candidates, rule, _rounded)
