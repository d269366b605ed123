"""Turns a call into launches: the work list if there are lengths, the main kernel, and the merge if it splits."""

import math
from dataclasses import dataclass

import torch

from truetile import numerics
from truetile.arch import Arch, Family
from truetile.errors import UnsupportedError
from truetile.ops.attention import items, kernels, results, work
from truetile.ops.attention.arguments import Extras, Results, Scale, Sizes, view_of
from truetile.ops.attention.call import UNBOUNDED, Call
from truetile.ops.attention.hopper.plan import LONE_PACE, ScheduledPlan
from truetile.ops.attention.plan import merge_planner, planner
from truetile.ops.attention.records import AttentionPlan, Problem, Traits, head_blocks
from truetile.planning import Plan, ceil_div
from truetile.runtime.checks import FP8
from truetile.runtime.launch import launch

_LOG2E = math.log2(math.e)
_SECTION_BYTES = 16 * 2**20  # the keys and values that a masked dense grid keeps in L2 at a time
_LISTED_SECTION = 32
_SPARE_PROGRAMS = 8  # for each compute unit, to take the items that splitting adds
_MERGING_WARPS = 16  # for each compute unit: as many as are resident at once, since often none has anything to merge


@dataclass(frozen=True)
class WorkList:
    entries: torch.Tensor
    merges: torch.Tensor | None
    sources: tuple[torch.Tensor | None, ...]  # held, so that their addresses stay theirs while they key this list
    versions: tuple[int | None, ...]  # torch's count of the in-place changes to each source


def attend(call: Call, arch: Arch) -> None:
    """Fill `call.out` and `call.lse`."""
    problem = _problem(call, arch)
    traits, plan, device = problem.traits, planner(problem, arch), call.q.device
    sizes = _sizes(call, problem, plan)
    batch, queries, heads, value_size = call.out.shape
    # Ragged sequences each end in at most one part-filled tile.
    tiles = batch * ceil_div(queries, plan.tokens) + (call.sequences - 1 if traits.ragged_queries else 0)
    slots = 0
    if plan.split:  # at least one slot, which nothing can use alone, so that the buffers exist
        slot_bytes = 4 * heads * (value_size + 2)
        slots = min(call.workspace_bytes // slot_bytes, batch * queries * traits.numerics.segments(problem.keys), 2**24)
        slots = max(slots, 1)
    listed = _work_list(call, arch, traits, plan, sizes, tiles + slots, slots) if traits.listed else None
    partials = [
        call.q.new_empty((slots, heads, n), dtype=torch.float32) if plan.split else None for n in (value_size, 2)
    ]
    destination = Results(*view_of(call.out), call.lse, *partials)
    extras = Extras(call.scale, call.soft_cap, call.bias, call.alibi_slopes, call.sinks, call.k_scale, call.v_scale)
    shared = (destination, extras, _scale(1.0 if traits.explicit else call.scale), sizes.disguised(), traits)
    entries = None if listed is None else listed.entries

    if isinstance(plan, ScheduledPlan):
        from truetile.ops.attention.hopper import kernel as scheduled

        scheduled.run(call, arch, traits, plan, (tiles + slots) * sizes.head_blocks, entries, *shared)
    else:
        programs = tiles * sizes.head_blocks + min(slots * sizes.head_blocks, _SPARE_PROGRAMS * arch.compute_units)
        inputs = (view_of(call.q), view_of(call.k), view_of(call.v), call.page_table, entries)
        launch(kernels.attend, programs, device, arch, plan, *inputs, *shared, plan)
    if listed is not None and plan.split:
        merging = merge_planner(traits.value_width, arch)
        programs = min(batch * queries * heads, _MERGING_WARPS * arch.compute_units // merging.warps)
        launch(results.merge_segments, programs, device, arch, merging, entries, listed.merges, *shared, merging)


def _problem(call: Call, arch: Arch) -> Problem:
    q, k, table = call.q, call.k, call.page_table
    if max(q.shape[1], call.most_keys) >= UNBOUNDED:
        raise UnsupportedError(
            f"a sequence may hold at most {UNBOUNDED - 1:,} tokens: pass a shorter view or page table"
        )
    if k.dtype is torch.float8_e4m3fn and arch.family is Family.AMPERE and arch.capability < 89:
        raise UnsupportedError(f"{arch.name} cannot read a float8_e4m3fn cache: use float8_e5m2 or a 16-bit type")
    extras = {
        "soft_cap": call.soft_cap is not None,
        "bias": call.bias is not None,
        "alibi_slopes": call.alibi_slopes is not None,
        "sinks": call.sinks is not None,
        "fp8": k.dtype in FP8,
        "an extreme scale": not 2.0**-100 < call.scale < 2.0**100,
    }
    lengths = (call.query_starts, call.query_lengths, call.key_lengths)
    arithmetic = numerics.attention_numerics(arch, q.element_size(), call.v.shape[3], q.shape[3], table is not None)
    page_size = 0 if table is None or table.ndim == 1 else max(k.shape[1], 1)
    traits = Traits(
        numerics=arithmetic,
        head_size=q.shape[3],
        value_size=call.v.shape[3],
        element_bytes=q.element_size(),
        listed=any(tensor is not None for tensor in lengths),
        ragged_queries=call.query_starts is not None,
        ragged_keys=table is None and call.key_starts is not None,
        paged=table is not None,
        page_size=page_size,
        shifted=table is not None and call.key_starts is not None,
        left=call.mask.left is not None,
        right=call.mask.right is not None,
        top_left=call.mask.top_left,
        extras=tuple(name for name, present in extras.items() if present),
        far=max(page_size, arithmetic.key_tile) * max(k.stride(1), call.v.stride(1)) >= 2**31,
        aligned=all(map(_is_aligned, (q, k, call.v, call.out))),
    )
    queries = q.shape[1]
    if traits.ragged_queries:
        queries = min(queries, call.max_queries or max(queries - call.sequences + 1, 1))
    return Problem(
        traits=traits,
        sequences=call.sequences,
        kv_heads=k.shape[2],
        group=q.shape[2] // k.shape[2],
        queries=queries,
        keys=call.most_keys,
        head_major=q.stride(2) > q.stride(1),
    )


def _is_aligned(tensor: torch.Tensor) -> bool:
    _, *strides, column = view_of(tensor)
    whole_rows = column == 1 and all(stride > 0 and stride % 8 == 0 for stride in strides)
    return whole_rows and tensor.data_ptr() % 16 == 0 and tensor.numel() > 0


def _scale(scale: float) -> Scale:
    return Scale(exact=scale * _LOG2E, coarse=2.0 ** math.floor(math.log2(scale)))


def _sizes(call: Call, problem: Problem, plan: AttentionPlan) -> Sizes:
    def strides(tensor: torch.Tensor | None, count: int) -> tuple[int, ...]:
        return (0,) * count if tensor is None else (*tensor.stride(), 0)[:count]

    blocks, section = head_blocks(problem, plan), 1
    key_bytes = (call.k.shape[3] + call.v.shape[3]) * call.k.element_size()
    if problem.traits.listed:
        section = _LISTED_SECTION if problem.queries * problem.kv_heads * key_bytes > 2 * _SECTION_BYTES else 1
    elif problem.traits.right and plan.chiplets == 1:
        head_bytes = max(problem.keys, 1) * key_bytes
        section = min(max(_SECTION_BYTES // head_bytes, 1) * blocks // problem.kv_heads, call.sequences * blocks)
    return Sizes(
        call.sequences,
        call.q.shape[1],
        problem.keys,
        len(call.k),
        problem.kv_heads,
        problem.group,
        blocks,
        section,
        call.mask.left or 0,
        call.mask.right or 0,
        *strides(call.page_table, 2),
        *strides(call.alibi_slopes, 1),
        *strides(call.lse, 3),
        *strides(call.bias, 4),
    )


def _work_list(
    call: Call, arch: Arch, traits: Traits, plan: AttentionPlan, sizes: Sizes, room: int, slots: int
) -> WorkList:
    sources = (call.query_starts, call.query_lengths, call.key_starts, call.key_lengths)
    # Only what decides the list is passed on, so that fewer binaries and more layers are shared.
    traits = Traits(
        numerics=traits.numerics,
        head_size=0,
        value_size=0,
        left=traits.left,
        right=traits.right,
        top_left=traits.top_left,
    )
    places = tuple(
        None if tensor is None else (tensor.data_ptr(), tensor.stride(0), tensor.dtype) for tensor in sources
    )
    pace = LONE_PACE if plan.split and isinstance(plan, ScheduledPlan) else 0.0
    key = (places, traits, plan.tokens, plan.split, pace, sizes[:10], slots)
    versions = tuple(None if tensor is None or tensor.is_inference() else tensor._version for tensor in sources)
    built: WorkList | None = None if call.work is None else call.work._built.get(key)
    if built is not None and built.versions == versions:
        return built
    device = call.q.device
    entries = torch.empty(items.HEADER.value + room * items.ENTRY.value, dtype=torch.int32, device=device)
    merges = torch.empty(slots * work.MERGE.value, dtype=torch.int32, device=device) if plan.split else None
    lengths = (None if tensor is None else tensor.contiguous() for tensor in sources)
    arguments = (entries, merges, *lengths, sizes.disguised(), arch.compute_units, slots, room, traits, plan.tokens)
    launch(work.list_work, ceil_div(call.sequences, work.OWN.value), device, arch, Plan(warps=4), *arguments, pace)
    built = WorkList(entries, merges, sources, versions)
    if call.work is not None:
        call.work._built[key] = built
    return built
