"""The scheduled kernel: one resident program on each compute unit, whose warps load, scrub and compute side by side."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from truetile.arch import Arch
from truetile.ops.attention.arguments import Extras, Results, Scale, Sizes, view_of
from truetile.ops.attention.call import Call
from truetile.ops.attention.hopper import scrubber
from truetile.ops.attention.hopper.channels import allocate, scrubs, swizzled
from truetile.ops.attention.hopper.consumer import consume
from truetile.ops.attention.hopper.loader import load_keys, load_values
from truetile.ops.attention.hopper.plan import REGISTERS, WARPGROUP_ROWS, ScheduledPlan
from truetile.ops.attention.records import COPY_COLUMNS, Traits
from truetile.runtime.counters import counter
from truetile.runtime.launch import launch
from truetile.runtime.memory import fresh
from truetile.runtime.primitives import await_inputs


def run(
    call: Call,
    arch: Arch,
    traits: Traits,
    plan: ScheduledPlan,
    most_items: int,
    work: torch.Tensor | None,
    *shared: Any,
) -> None:
    def descriptor(tensor: torch.Tensor, tokens: int, heads: int) -> TensorDescriptor:
        box = [1, tokens, heads, COPY_COLUMNS]
        return TensorDescriptor(tensor, list(tensor.shape), list(view_of(tensor)[1:]), box, swizzled(4))

    device = call.q.device
    q = descriptor(call.q, WARPGROUP_ROWS // plan.pack, plan.pack)
    k, v = (descriptor(tensor, traits.copied_keys, 1) for tensor in (call.k, call.v))
    at_launch, computing, others = REGISTERS[plan.warpgroups]
    arguments = (q, k, v, call.page_table, work, fresh(counter, device), *shared, plan, computing, others)
    launch(attend_scheduled, min(most_items, arch.compute_units), device, arch, plan, *arguments, maxnreg=at_launch)


@gluon.jit(do_not_specialize_on_alignment=["page_table"])
def attend_scheduled(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    page_table: gl.tensor,
    work: gl.tensor,
    counter: gl.tensor,
    results: Results,
    extras: Extras,
    scale: Scale,
    sizes: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
    COMPUTING: gl.constexpr,
    OTHERS: gl.constexpr,
) -> None:
    """A program starts with the item of its own index, and draws more until none is left."""
    channels = allocate(q.dtype, TRAITS, PLAN)
    fence_async_shared()
    await_inputs()
    GROUPS: gl.constexpr = PLAN.warpgroups
    SCRUBS: gl.constexpr = scrubs(TRAITS)
    # Triton cannot join tuples that hold constants, so the partitions that are not wanted are sliced off either end.
    gl.warp_specialize(
        (
            (consume, (work, channels, results, extras, scale, sizes, TRAITS, PLAN, GROUPS - 3)),
            (consume, (work, channels, results, extras, scale, sizes, TRAITS, PLAN, GROUPS - 2)),
            (consume, (work, channels, results, extras, scale, sizes, TRAITS, PLAN, GROUPS - 1)),
            (load_keys, (q, k, page_table, work, counter, channels, sizes, TRAITS, PLAN)),
            (load_values, (v, page_table, work, channels, sizes, TRAITS, PLAN)),
            (scrubber.scrub, (work, channels, sizes, TRAITS, PLAN)),
        )[3 - GROUPS : 5 + SCRUBS],
        (4, 4, 1, 1, scrubber.WARPS)[3 - GROUPS : 4 + SCRUBS],
        (COMPUTING, COMPUTING, OTHERS, OTHERS, OTHERS)[3 - GROUPS : 4 + SCRUBS],
    )
