"""The scheduled kernel's tile and switches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from truetile.arch import Arch
from truetile.ops.attention.records import AttentionPlan, Pipeline, Problem, Traits, tile_count
from truetile.planning import Evidence, ceil_div, ceil_power_of_two

WARPGROUP_ROWS = 64  # the rows of one wgmma
# Registers a thread, by the number of computing warpgroups: at launch, for those, and for the other warps.
REGISTERS = {1: (168, 248, 88), 2: (168, 232, 40), 3: (128, 160, 32)}
# A decode's time on a compute unit that has memory to itself, over its time when all share it. That is 0.44 on an H100
# with pages of 128, and this on an H200 with pages of 16. Too high a figure costs less than too low a one.
LONE_PACE = 0.75
_HEIGHTS = tuple(warpgroups * WARPGROUP_ROWS for warpgroups in REGISTERS)

# What a key tile takes with one, two and three warpgroups, and what starting and ending an item adds, in such steps.
_STEP_COSTS = {1: 1.0, 2: 1.42, 3: 1.8}
_ITEM_STEPS = 0.7
_LONG_QUERIES = 2048
_CACHED_KEYS_A_QUERY = 4


@dataclass(frozen=True, kw_only=True)
class ScheduledPlan(AttentionPlan):
    held_queries: bool = False  # queries stay in registers, and not in shared memory
    skips_decay: bool = False  # a warp whose top scores did not move leaves its values alone
    turns: bool = False  # the warpgroups start their products one after another, and so cannot fall into step

    @property
    def warpgroups(self) -> int:
        return self.rows // WARPGROUP_ROWS


def choose(problem: Problem, arch: Arch) -> ScheduledPlan:
    """The tile, and then each switch where sweeps found that it pays."""
    traits, plan = problem.traits, _tile(problem, arch)
    groups, long = plan.warpgroups, problem.queries >= _LONG_QUERIES
    if traits.segmented:
        held, skips = groups == 1, traits.copied_value > 128  # Triton 3.9 spills without the skip
        turns = groups == 2 and traits.copied_value != 128
    elif traits.copied_value == 64:  # the exponentials outweigh the products
        held, skips = long and groups == 2 and traits.right, long and groups == 3 and not traits.right
        turns = long and groups == (3 if traits.right else 2)
    else:
        held, turns = long or groups == 2, False
        skips = groups == 2 and traits.head_size <= traits.value_size and (not traits.right or (long and traits.listed))
    plan = replace(plan, skips_decay=skips, turns=turns)
    return holding if held and _fits(traits, holding := replace(plan, held_queries=True), arch) else plan


def variants(problem: Problem, arch: Arch) -> Iterator[ScheduledPlan]:
    """The plans that differ from the rule's in one thing."""
    base = choose(problem, arch)
    plans = [
        *(replace(base, rows=rows, held_queries=False, turns=False) for rows in _HEIGHTS if rows != base.rows),
        replace(base, stages=3),
        replace(base, held_queries=not base.held_queries),
        replace(base, skips_decay=not base.skips_decay),
        replace(base, turns=not base.turns and base.warpgroups > 1),
        replace(base, pack=1),
    ]
    return (plan for plan in plans if _fits(problem.traits, plan, arch))


def shared_bytes(traits: Traits, plan: AttentionPlan) -> int:
    operands = plan.rows * traits.copied_head
    operands += plan.stages * traits.numerics.key_tile * (traits.copied_head + traits.copied_value)
    return 2 * operands + (4 * plan.rows * traits.copied_value if traits.segmented else 0) + 2560


def _fits(traits: Traits, plan: ScheduledPlan, arch: Arch) -> bool:
    """A computing thread holds scores, weights, values, perhaps queries, and some 30 odds and ends."""
    queries = traits.copied_head // 4 if plan.held_queries else 0
    registers = 3 * traits.numerics.key_tile // 4 + traits.copied_value // 2 + queries + 30
    return registers <= REGISTERS[plan.warpgroups][1] and shared_bytes(traits, plan) <= arch.shared_bytes


def _tile(problem: Problem, arch: Arch) -> ScheduledPlan:
    traits, queries = problem.traits, ceil_power_of_two(problem.queries)
    # The copy engine needs a power of two. Few queries pad the group up to one, and many take one that divides it.
    pack = min(ceil_power_of_two(problem.group), WARPGROUP_ROWS)
    if queries * pack > WARPGROUP_ROWS:
        pack = math.gcd(problem.group, pack)
    narrow = ScheduledPlan(
        pipeline=Pipeline.SCHEDULED,
        warps=4,
        stages=2,
        rows=WARPGROUP_ROWS,
        pack=pack,
        split=traits.segmented and not problem.never_splits,
        evidence=Evidence.MEASURED,
    )
    if queries * pack <= WARPGROUP_ROWS:
        return replace(narrow, why="one warpgroup holds every query of a sequence")
    if traits.paged:  # the plan follows the longest query run alone, so that an engine can compile all of them ahead
        problem = replace(problem, sequences=1, queries=queries, keys=_CACHED_KEYS_A_QUERY * queries)
    elif traits.listed:
        problem = replace(problem, keys=problem.queries)
    heights = (replace(narrow, rows=rows) for rows in _HEIGHTS)
    plan = min((plan for plan in heights if _fits(traits, plan, arch)), key=lambda plan: _duration(problem, plan, arch))
    return replace(plan, why=f"tiles of {plan.rows} rows best trade shared keys against idle compute units")


def _duration(problem: Problem, plan: ScheduledPlan, arch: Arch) -> float:
    """An estimate of the launch's time, in steps of one warpgroup alone."""
    traits, tiles = problem.traits, tile_count(problem, plan)
    longest = ceil_div(problem.keys, traits.numerics.key_tile) + _ITEM_STEPS
    if traits.right:  # long tiles go first and short ones fill the gaps
        mean = longest - min(problem.queries - plan.tokens, problem.keys) / traits.numerics.key_tile / 2
        steps = max(longest, tiles * mean / arch.compute_units + _ITEM_STEPS)
    else:
        steps = longest * ceil_div(tiles, arch.compute_units)
    return steps * _STEP_COSTS[plan.warpgroups]
