"""How an attention call is launched: the pipeline, the query tile, the grid's order, and whether keys are split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from truetile.arch import Arch, Family
from truetile.ops.attention.hopper import plan as scheduled
from truetile.ops.attention.records import AttentionPlan, Pipeline, Problem, Traits, head_blocks, tile_count
from truetile.planning import Evidence, Plan, Planner, ceil_div, ceil_power_of_two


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
        return scheduled.shared_bytes(traits, plan)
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
        if obstacle(pipeline, problem, arch) is not None:
            continue
        if pipeline is Pipeline.SCHEDULED:
            plans += scheduled.variants(problem, arch)
        else:
            plans += _portable_variants(problem, arch, pipeline)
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
    plan = scheduled.choose(problem, arch) if pipeline is Pipeline.SCHEDULED else _portable(problem, arch, pipeline)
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
    bounds = (1, 2) if traits.paged else (ceil_power_of_two(problem.keys),)  # 2 stands for a table too narrow to split
    lengths = (above, max(above // 2, 1))
    return [replace(problem, sequences=sequences, queries=queries, keys=keys) for keys in bounds for queries in lengths]


planner: Planner[Problem, AttentionPlan] = Planner("attention", candidates, choose, _rounded)


@dataclass(frozen=True, kw_only=True)
class MergePlan(Plan):
    early: bool = True  # the next kernel may start while this one still waits
    segments: int  # that are loaded before the first is merged


def merge_candidates(value_width: int, arch: Arch) -> list[MergePlan]:
    """Each holds at most 96 loaded values a thread."""
    plans = []
    for columns, segments in ((1, 16), (2, 24), (1, 32), (4, 16)):
        warps = min(max(value_width // (columns * arch.wave), 1), 16)
        plans.append(MergePlan(warps=warps, segments=segments, why="a merge waits on loads, so it makes many at once"))
    return list(dict.fromkeys([*plans, replace(plans[0], early=False)]))


merge_planner: Planner[int, MergePlan] = Planner(
    "attention merge", merge_candidates, lambda value_width, arch: merge_candidates(value_width, arch)[0]
)


def _fits(problem: Problem, plan: AttentionPlan, arch: Arch) -> bool:
    return shared_bytes(problem.traits, plan, arch) <= arch.shared_bytes


# The portable kernel's widest tile, as (rows, warps, stages), for heads up to each width.
_TILES = {
    Family.CDNA: {128: (64, 4, 1), 256: (32, 4, 1), 512: (16, 4, 1)},
    Family.RDNA2: {128: (16, 4, 1), 256: (16, 8, 1), 512: (16, 16, 1)},
    Family.RDNA: {128: (64, 4, 1), 256: (32, 8, 1), 512: (16, 8, 1)},
    Family.GFX125: {128: (64, 4, 2), 256: (32, 4, 2), 512: (16, 4, 2)},
    Family.AMPERE: {64: (64, 4, 2), 128: (64, 8, 2), 256: (32, 8, 2), 512: (16, 8, 2)},
    Family.HOPPER: {256: (64, 4, 2), 512: (16, 8, 2)},
    # Under 64 rows the compiler keeps to mma.sync. Whether tcgen05 gives the same bits has not been measured.
    Family.BLACKWELL: {64: (32, 4, 2), 256: (32, 8, 2), 512: (16, 8, 1)},
}
# RDNA 3.5 overrides one row: at head 256 it does better with a smaller tile and more programs resident.
_RDNA35_TILES = {**_TILES[Family.RDNA], 256: (16, 4, 1)}
# Where that tile would spill, (most rows, fewest warps): beside a running total, one of 128 columns up, one with fp8
# keys to widen, and a bias.
_BESIDE_TOTAL = {Family.AMPERE: (32, 8), Family.BLACKWELL: (32, 8)}
_BESIDE_WIDE_TOTAL = {Family.RDNA: (32, 4), Family.BLACKWELL: (16, 8)}
_BESIDE_TOTAL_AND_FP8 = {Family.BLACKWELL: (16, 8)}
_BESIDE_BIAS = {Family.AMPERE: (16, 8), Family.BLACKWELL: (16, 8)}
# Triton permutes the depth of a widened fp8 operand for mma.sync and not for wgmma, which starts at 64 rows.
_HOPPER_FP8_TILE = (32, 4, 2)
# By the head's width, where a wave's registers cannot hold its queries.
_HEAD_STEPS = {
    Family.RDNA2: {128: 64, 256: 64, 512: 64},
    Family.RDNA: {256: 64, 512: 128},
    Family.AMPERE: {512: 128},
    Family.HOPPER: {512: 128},
    Family.BLACKWELL: {512: 256},
}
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
    elif arch.family is Family.HOPPER and "fp8" in traits.extras and widest >= 64:
        widest, warps, stages = _HOPPER_FP8_TILE
    for crowded, limits in (
        (traits.segmented, _BESIDE_TOTAL),
        (traits.segmented and traits.value_width >= 128, _BESIDE_WIDE_TOTAL),
        (traits.segmented and "fp8" in traits.extras, _BESIDE_TOTAL_AND_FP8),
        ("bias" in traits.extras, _BESIDE_BIAS),
    ):
        if crowded and arch.family in limits:
            widest, warps = min(widest, limits[arch.family][0]), max(warps, limits[arch.family][1])
    head_step = _HEAD_STEPS.get(arch.family, {}).get(traits.head_width, 0)
    wanted = ceil_power_of_two(ceil_power_of_two(problem.queries) * problem.group)
    rows = min(max(wanted, 16), widest)
    page_aligned = traits.paged and not traits.shifted and traits.copied_keys == traits.numerics.key_tile
    if arch.family is Family.HOPPER and _crowds_four_warps(traits, rows == widest > 16, page_aligned):
        warps = 8
    plan = PortablePlan(
        pipeline=pipeline,
        warps=warps,
        stages=stages,
        rows=rows,
        pack=min(problem.group, rows),
        split=traits.segmented,
        page_aligned=page_aligned,
        head_step=head_step,
        evidence=Evidence.BORROWED if arch.is_amd else Evidence.DEFAULT,
    )
    while plan.stages > 1 and not _fits(problem, plan, arch):
        plan = replace(plan, stages=plan.stages - 1)
    reasons = [f"{rows} rows, from the table for {'RDNA 3.5' if arch.is_rdna35 else arch.family}"]
    if head_step:
        reasons.append(f"the queries would spill, so each step reads them again, {head_step} columns at a time")
    if plan.page_aligned:
        reasons.append(f"a tile of {traits.numerics.key_tile} keys lies within one page")
    if wanted <= min(rows, _STREAMING_ROWS) and arch.stream_hint and pipeline is Pipeline.POINTERS:
        plan = replace(plan, stream_hint=arch.stream_hint)
        reasons.append("one short query tile reads each key once, so keys stream past the cache")
    if arch.family is Family.GFX125 and _remap_pays(problem, plan, arch):
        plan = replace(plan, chiplets=arch.chiplets)
        reasons.append("each chiplet takes one range of the grid, so a head's keys stay in one L2")
    return replace(plan, why="; ".join(reasons))


def _crowds_four_warps(traits: Traits, widest: bool, page_aligned: bool) -> bool:
    """Whether Hopper would spill: each key's own address beside a running total, or a bias beside other extras."""
    scattered = traits.segmented and traits.paged and not page_aligned
    if widest:
        return scattered or ("bias" in traits.extras and len(traits.extras) > 1)
    return scattered and traits.copied_keys < 8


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
    if not (arch.family is Family.RDNA2 and "bias" in problem.traits.extras):  # which Triton 3.6 cannot compile
        yield replace(base, stages=base.stages + 1)
    if base.rows > 16:
        yield replace(base, rows=base.rows // 2, pack=min(base.pack, base.rows // 2))
    if base.rows == 64:
        yield replace(base, rows=128, warps=8)
    if pipeline is Pipeline.POINTERS and base.rows <= _STREAMING_ROWS:
        yield replace(base, stream_hint="" if base.stream_hint else arch.stream_hint)
    if _remap_pays(problem, base, arch):
        yield replace(base, chiplets=1 if base.chiplets > 1 else arch.chiplets)
