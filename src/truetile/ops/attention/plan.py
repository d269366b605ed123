"""How an attention call is launched: the pipeline, the query tile, the grid's order, and whether keys are split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product

from truetile.arch import Arch, Family
from truetile.numerics import AttentionNumerics
from truetile.planning import Evidence, Plan, Planner, ceil_div, ceil_power_of_two

WARPGROUP_ROWS = 64  # the rows of one wgmma
# Registers a thread, by the number of computing warpgroups: at launch, for those, and for the other warps.
REGISTERS = {1: (168, 248, 88), 2: (168, 232, 40), 3: (128, 160, 32)}
COPY_COLUMNS = 64  # one 128-byte swizzled copy is this many 16-bit elements wide


class Pipeline(StrEnum):
    """How keys and values reach the matrix unit, from the most specialised to the most general."""

    SCHEDULED = "scheduled"  # Gluon on Hopper: persistent, with loading, scoring and weighing overlapped
    DESCRIPTORS = "descriptors"  # the portable kernel, with TMA or TDM loads
    POINTERS = "pointers"  # the portable kernel, with plain loads


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a kernel is specialised on, apart from its plan."""

    numerics: AttentionNumerics
    head_size: int
    value_size: int
    element_bytes: int = 2
    listed: bool = False  # lengths live on the device, so programs read a work list
    ragged_queries: bool = False
    ragged_keys: bool = False
    paged: bool = False
    page_size: int = 0  # 0 when each sequence has a single page, of any size
    shifted: bool = False  # a paged sequence may start anywhere in its pages
    left: bool = False
    right: bool = False
    top_left: bool = False
    extras: tuple[str, ...] = ()  # the options that need each logit worked out in full, such as "soft_cap"
    far: bool = False  # the keys of one tile or page lie more than 32 bits of offset apart
    aligned: bool = True  # rows of Q, K, V and the output are contiguous and start on 16-byte bounds

    @property
    def head_width(self) -> int:
        return max(ceil_power_of_two(self.head_size), 16)

    @property
    def value_width(self) -> int:
        return max(ceil_power_of_two(self.value_size), 16)

    @property
    def segmented(self) -> bool:
        return bool(self.numerics.zones)

    @property
    def explicit(self) -> bool:
        return bool(self.extras)

    @property
    def soft_cap(self) -> bool:
        return "soft_cap" in self.extras

    @property
    def copied_head(self) -> int:
        """The columns of Q and K that the scheduled kernel holds. Those past the head are zeros."""
        return ceil_div(self.head_size, COPY_COLUMNS) * COPY_COLUMNS

    @property
    def copied_value(self) -> int:
        return max(self.value_width, COPY_COLUMNS)

    @property
    def copied_keys(self) -> int:
        """The longest run of a tile's keys that is sure to lie within one page."""
        return math.gcd(self.page_size, self.numerics.key_tile)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Bounds and hints that the host knows."""

    traits: Traits
    sequences: int
    kv_heads: int
    group: int  # query heads for each KV head
    queries: int  # of the longest sequence; a hint where lengths are on the device
    keys: int  # a bound
    head_major: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Plan):
    pipeline: Pipeline
    rows: int  # of a query tile: tokens x packed heads
    pack: int  # query heads of one KV head that share a tile
    split: bool = False  # the work list may run a long sequence's segments side by side
    page_aligned: bool = False  # a key tile lies within one page, which is looked up once
    stream_hint: str = ""
    chiplets: int = 1  # above 1, each chiplet gets one contiguous range of the grid
    held_queries: bool = False  # scheduled only: queries stay in registers, and not in shared memory
    scores_ahead: bool = False  # scheduled only: the next tile is scored during this one's softmax
    skips_decay: bool = False  # scheduled only: a warp whose top scores did not move leaves its values alone

    @property
    def tokens(self) -> int:
        return self.rows // self.pack

    @property
    def warpgroups(self) -> int:
        return self.rows // WARPGROUP_ROWS

    @property
    def cache_modifier(self) -> str:
        return self.stream_hint if self.stream_hint.startswith(".") else ""

    @property
    def eviction_policy(self) -> str:
        return "" if self.stream_hint.startswith(".") else self.stream_hint


def head_blocks(problem: Problem, plan: AttentionPlan) -> int:
    """How many tiles one run of tokens needs to cover every head."""
    return problem.kv_heads * ceil_div(problem.group, plan.pack)


def tile_count(problem: Problem, plan: AttentionPlan) -> int:
    return problem.sequences * head_blocks(problem, plan) * ceil_div(problem.queries, plan.tokens)


def obstacle(pipeline: Pipeline, problem: Problem, arch: Arch) -> str | None:
    """The first condition that rules a pipeline out."""
    traits = problem.traits
    copies = (
        (traits.element_bytes != 2 or "fp8" in traits.extras, "the inputs are not 16-bit"),
        (not traits.aligned, "rows are not contiguous and 16-byte aligned"),
        (max(traits.head_size, traits.value_size) > 256, "the head is wider than 256"),
    )
    conditions = {
        Pipeline.SCHEDULED: (
            (not arch.gluon, "it needs Hopper"),
            *copies,
            (traits.explicit, f"the call has {', '.join(traits.extras)}"),
            (traits.left, "the call has a window"),
            (traits.shifted or traits.copied_keys < 8, "pages do not hold whole runs of 8 keys"),
        ),
        Pipeline.DESCRIPTORS: (
            (not arch.copy_engine, "the chip has no copy engine"),
            *copies,
            (traits.paged, "the keys are paged"),
        ),
        Pipeline.POINTERS: (),
    }
    return next((reason for applies, reason in conditions[pipeline] if applies), None)


def shared_bytes(traits: Traits, plan: AttentionPlan, arch: Arch) -> int:
    """An upper estimate of a program's shared memory."""
    tile = traits.numerics.key_tile
    if plan.pipeline is Pipeline.SCHEDULED:
        operands = plan.rows * traits.copied_head
        operands += plan.stages * tile * (traits.copied_head + traits.copied_value)
        return 2 * operands + (4 * plan.rows * traits.copied_value if traits.segmented else 0) + 2048
    if plan.stages == 1 and arch.is_amd:  # operands pass through one at a time, on their way to registers
        return max(
            traits.element_bytes * max(plan.rows, 2 * tile) * max(traits.head_width, traits.value_width),
            4 * plan.rows * tile,
        )
    operands = plan.rows * (traits.head_width + tile) + plan.stages * tile * (traits.head_width + traits.value_width)
    bias = 4 * plan.stages * plan.rows * tile if "bias" in traits.extras else 0
    return traits.element_bytes * operands + bias


def candidates(problem: Problem, arch: Arch) -> list[AttentionPlan]:
    """The rule's plan, and the plans that differ from it in the pipeline, the tile or one switch."""
    plans = [choose(problem, arch)]
    for pipeline in Pipeline:
        if obstacle(pipeline, problem, arch) is None:
            variants = _scheduled_variants if pipeline is Pipeline.SCHEDULED else _portable_variants
            plans += variants(problem, arch, pipeline)
    if plans[0].split:
        plans.append(replace(plans[0], split=False))
    return list(dict.fromkeys([plans[0], *(plan for plan in plans if _fits(problem, plan, arch))]))


def choose(problem: Problem, arch: Arch) -> AttentionPlan:
    """Take the first pipeline of the chain that is eligible."""
    passed_over = []
    for pipeline in Pipeline:
        reason = obstacle(pipeline, problem, arch)
        if reason is None:
            break
        passed_over.append(f"not {pipeline}, as {reason}")
    plan = _scheduled(problem, arch) if pipeline is Pipeline.SCHEDULED else _portable(problem, arch, pipeline)
    if _loads_two_tiles(problem, plan, arch):
        plan = replace(plan, stages=plan.stages + 1, why=f"{plan.why}; long keys on a small grid load two tiles ahead")
    return replace(plan, why="; ".join([*passed_over, plan.why]))


def _loads_two_tiles(problem: Problem, plan: AttentionPlan, arch: Arch) -> bool:
    """Head 192 on gfx1250. A wider softmax step would move bits, so the shape decides only how far loads run ahead."""
    traits = problem.traits
    if arch.family is not Family.GFX125 or plan.pipeline is not Pipeline.DESCRIPTORS:
        return False
    dense_or_square = not traits.left and (not traits.right or problem.queries == problem.keys)
    return (
        (traits.head_size, traits.value_size) == (192, 128)
        and problem.keys >= 512
        and not traits.listed
        and tile_count(problem, plan) <= arch.compute_units
        and dense_or_square
        and _fits(problem, replace(plan, stages=plan.stages + 1), arch)
    )


def _rounded(problem: Problem) -> list[Problem]:
    """A page table says little of the real work: it is as wide as the context, and a prefill's rows may be empty."""
    traits, above = problem.traits, ceil_power_of_two(problem.queries)
    sequences = 1 if traits.paged and traits.ragged_queries else ceil_power_of_two(problem.sequences)
    near = replace(problem, sequences=sequences, keys=1 if traits.paged else ceil_power_of_two(problem.keys))
    return [replace(near, queries=queries) for queries in (above, max(above // 2, 1))]


planner: Planner[Problem, AttentionPlan] = Planner("attention", candidates, choose, _rounded)


@dataclass(frozen=True, kw_only=True)
class MergePlan(Plan):
    early: bool = True  # the next kernel may start while this one still waits
    segments: int  # that are loaded before the first is merged


def merge_candidates(value_width: int, arch: Arch) -> list[MergePlan]:
    """Each holds at most 96 loaded values a thread."""
    plans = []
    for columns, segments in ((2, 24), (1, 16), (1, 32), (4, 16)):
        warps = min(max(value_width // (columns * arch.wave), 1), 16)
        plans.append(MergePlan(warps=warps, segments=segments, why="a merge waits on loads, so it makes many at once"))
    return list(dict.fromkeys([*plans, replace(plans[0], early=False)]))


merge_planner: Planner[int, MergePlan] = Planner(
    "attention merge", merge_candidates, lambda value_width, arch: merge_candidates(value_width, arch)[0]
)


def _registers(traits: Traits, plan: AttentionPlan) -> int:
    """What a computing thread of the scheduled kernel holds: scores, weights, values, and some 30 odds and ends."""
    scores = traits.numerics.key_tile // 2 * (2 if plan.scores_ahead else 1)
    queries = traits.copied_head // 4 if plan.held_queries else 0
    return scores + traits.numerics.key_tile // 4 + traits.copied_value // 2 + queries + 30


def _fits(problem: Problem, plan: AttentionPlan, arch: Arch) -> bool:
    if plan.pipeline is Pipeline.SCHEDULED and _registers(problem.traits, plan) > REGISTERS[plan.warpgroups][1]:
        return False
    return shared_bytes(problem.traits, plan, arch) <= arch.shared_bytes


# What a key tile takes with one, two and three warpgroups, and what starting and ending an item adds, in such steps.
_STEP_COSTS = {1: 1.0, 2: 1.42, 3: 1.8}
_ITEM_STEPS = 0.7
_SHORT_QUERIES, _LONG_QUERIES = 1024, 2048


def _scheduled(problem: Problem, arch: Arch) -> AttentionPlan:
    traits, queries = problem.traits, ceil_power_of_two(problem.queries)
    # The copy engine needs a power of two. Few queries pad the group up to one, and many take one that divides it.
    pack = min(ceil_power_of_two(problem.group), WARPGROUP_ROWS)
    if queries * pack > WARPGROUP_ROWS:
        pack = math.gcd(problem.group, pack)
    narrow = AttentionPlan(
        pipeline=Pipeline.SCHEDULED,
        warps=4,
        stages=2,
        rows=WARPGROUP_ROWS,
        pack=pack,
        split=traits.segmented,
        evidence=Evidence.MEASURED,
    )
    if queries * pack <= WARPGROUP_ROWS:
        plan = replace(narrow, why="one warpgroup holds every query of a sequence")
    else:
        # A paged plan follows the longest query run alone, so that an engine can compile all of them ahead.
        sized = replace(problem, sequences=1, queries=queries, keys=queries) if traits.paged else problem
        heights = (replace(narrow, rows=warpgroups * WARPGROUP_ROWS) for warpgroups in (1, 2, 3))
        plan = min(
            (plan for plan in heights if _fits(problem, plan, arch)), key=lambda plan: _duration(sized, plan, arch)
        )
        plan = replace(plan, why=f"tiles of {plan.rows} rows best trade shared keys against idle compute units")
    deeper = replace(plan, stages=3)
    if not traits.paged and problem.queries <= _SHORT_QUERIES and _fits(problem, deeper, arch):
        plan = replace(deeper, why=f"{plan.why}; short items need a third stage to keep loads in flight")
    long = (queries if traits.paged else problem.queries) >= _LONG_QUERIES
    for wanted, switches in (
        (long and plan.warpgroups < 3 and traits.copied_value == 64, {"scores_ahead": True, "stages": 3}),
        (long and plan.warpgroups == 2 and not traits.segmented and traits.copied_value > 64, {"held_queries": True}),
        (long and traits.copied_value > 64, {"skips_decay": True}),
    ):
        if wanted and _fits(problem, switched := replace(plan, **switches), arch):
            plan = switched
    return plan


def _duration(problem: Problem, plan: AttentionPlan, arch: Arch) -> float:
    """An estimate of the launch's time, in steps of one warpgroup alone."""
    traits, tiles = problem.traits, tile_count(problem, plan)
    keys = problem.queries if traits.listed else problem.keys
    longest = ceil_div(keys, traits.numerics.key_tile) + _ITEM_STEPS
    if traits.right:  # long tiles go first and short ones fill the gaps
        mean = longest - min(problem.queries - plan.tokens, keys) / traits.numerics.key_tile / 2
        steps = max(longest, tiles * mean / arch.compute_units + _ITEM_STEPS)
    else:
        steps = longest * ceil_div(tiles, arch.compute_units)
    return steps * _STEP_COSTS[plan.warpgroups]


def _scheduled_variants(problem: Problem, arch: Arch, pipeline: Pipeline) -> Iterator[AttentionPlan]:
    base = _scheduled(problem, arch)
    yield from (replace(base, rows=warpgroups * WARPGROUP_ROWS) for warpgroups in (1, 2, 3))
    yield from (replace(base, stages=stages) for stages in (2, 3))
    for held_queries, skips_decay in product((False, True), repeat=2):
        yield replace(base, held_queries=held_queries, skips_decay=skips_decay)
    yield replace(base, rows=min(base.rows, 128), stages=3, scores_ahead=not base.scores_ahead)
    yield replace(base, pack=1)


# The portable kernel's widest tile, as (rows, warps, stages), for heads up to each width.
_TILES = {
    Family.CDNA: {128: (64, 4, 1), 256: (32, 4, 1), 512: (16, 4, 1)},
    Family.RDNA2: {128: (16, 4, 1), 512: (16, 8, 1)},
    Family.RDNA: {128: (64, 4, 1), 256: (32, 8, 1), 512: (16, 8, 1)},
    Family.GFX125: {128: (64, 4, 2), 256: (32, 4, 2), 512: (16, 4, 2)},
    Family.AMPERE: {128: (64, 4, 2), 256: (32, 8, 2), 512: (16, 8, 2)},
    Family.HOPPER: {256: (64, 4, 2), 512: (32, 8, 2)},
    # Under 64 rows the compiler keeps to mma.sync. Whether tcgen05 gives the same bits has not been measured.
    Family.BLACKWELL: {256: (32, 4, 2), 512: (16, 8, 1)},
}
# RDNA 3.5 overrides one row: at head 256 it does better with a smaller tile and more programs resident.
_RDNA35_TILES = {**_TILES[Family.RDNA], 256: (16, 4, 1)}
# Where that tile would spill, (most rows, fewest warps): beside a running total of 128 columns or more, and a bias.
_BESIDE_TOTAL = {Family.RDNA: (32, 4), Family.AMPERE: (32, 4), Family.BLACKWELL: (16, 8)}
_BESIDE_BIAS = {Family.AMPERE: (16, 8), Family.BLACKWELL: (16, 8)}
# By the head's width, where a wave's registers cannot hold its queries.
_HEAD_STEPS = {Family.RDNA2: {256: 64}, Family.RDNA: {256: 64, 512: 128}}
_FLOAT32_TILE = (16, 4, 1)
_STREAMING_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class PortablePlan(AttentionPlan):
    head_step: int = 0  # with pointers: queries are not held, and each step scores this many columns at a time


def _portable(problem: Problem, arch: Arch, pipeline: Pipeline) -> PortablePlan:
    traits = problem.traits
    table = _RDNA35_TILES if arch.is_rdna35 else _TILES[arch.family]
    width = max(traits.head_width, traits.value_width)
    widest, warps, stages = table[min(limit for limit in table if limit >= width)]
    if traits.element_bytes == 4:
        widest, warps, stages = _FLOAT32_TILE
    for crowded, limits in (
        (traits.segmented and traits.value_width >= 128, _BESIDE_TOTAL),
        ("bias" in traits.extras, _BESIDE_BIAS),
    ):
        if crowded and arch.family in limits:
            widest, warps = min(widest, limits[arch.family][0]), max(warps, limits[arch.family][1])
    head_step = _HEAD_STEPS.get(arch.family, {}).get(traits.head_width, 0)
    wanted = ceil_power_of_two(ceil_power_of_two(problem.queries) * problem.group)
    rows = min(max(wanted, 16), widest)
    tile = traits.numerics.key_tile
    plan = PortablePlan(
        pipeline=pipeline,
        warps=warps,
        stages=stages,
        rows=rows,
        pack=min(problem.group, rows),
        split=traits.segmented,
        page_aligned=traits.paged and not traits.shifted and traits.copied_keys == tile,
        head_step=head_step,
        evidence=Evidence.BORROWED if arch.is_amd else Evidence.DEFAULT,
    )
    while plan.stages > 1 and not _fits(problem, plan, arch):
        plan = replace(plan, stages=plan.stages - 1)
    reasons = [f"{rows} rows, from the table for {'RDNA 3.5' if arch.is_rdna35 else arch.family}"]
    if head_step:
        reasons.append(f"the queries would spill, so each step reads them again, {head_step} columns at a time")
    if plan.page_aligned:
        reasons.append(f"a tile of {tile} keys lies within one page")
    if wanted <= min(rows, _STREAMING_ROWS) and arch.stream_hint and pipeline is Pipeline.POINTERS:
        plan = replace(plan, stream_hint=arch.stream_hint)
        reasons.append("one short query tile reads each key once, so keys stream past the cache")
    if arch.family is Family.GFX125 and _remap_pays(problem, plan, arch):
        plan = replace(plan, chiplets=arch.chiplets)
        reasons.append("each chiplet takes one range of the grid, so a head's keys stay in one L2")
    return replace(plan, why="; ".join(reasons))


def _remap_pays(problem: Problem, plan: AttentionPlan, arch: Arch) -> bool:
    if problem.traits.listed or arch.chiplets == 1:
        return False
    if problem.head_major:
        return True
    tiles, groups = ceil_div(problem.queries, plan.tokens), problem.sequences * head_blocks(problem, plan)
    masked = problem.traits.left or problem.traits.right
    return tiles > 1 and (not masked or groups // arch.chiplets >= tiles)


def _portable_variants(problem: Problem, arch: Arch, pipeline: Pipeline) -> Iterator[AttentionPlan]:
    base = _portable(problem, arch, pipeline)
    yield base
    yield replace(base, pack=1)
    yield replace(base, page_aligned=False)
    yield replace(base, head_step=0)
    yield replace(base, warps=base.warps // 2)
    yield replace(base, stages=base.stages + 1)
    if base.rows > 16:
        yield replace(base, rows=base.rows // 2, pack=min(base.pack, base.rows // 2))
    if base.rows == 64:
        yield replace(base, rows=128, warps=8)
    if pipeline is Pipeline.POINTERS and base.rows <= _STREAMING_ROWS:
        yield replace(base, stream_hint="" if base.stream_hint else arch.stream_hint)
    if _remap_pays(problem, base, arch):
        yield replace(base, chiplets=1 if base.chiplets > 1 else arch.chiplets)
