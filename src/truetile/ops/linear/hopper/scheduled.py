"""The scheduled matmul, for many rows: a warp fetches the input, and two warpgroups decode and multiply.

Plain Triton keeps a program's warps in step, so the tensor cores idle while they decode. Here each warpgroup has its
own columns, and decodes, folds or stores while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from truetile.formats.hopper import decode, fetch
from truetile.ops.linear.hopper.epilogue import Results, finish
from truetile.ops.linear.hopper.partials import leave
from truetile.ops.linear.hopper.relay import hand_over, take_over
from truetile.ops.linear.hopper.ring import (
    COLUMNS,
    COMPUTING_REGISTERS,
    LOADING_REGISTERS,
    Ring,
    claim,
    ring_of,
)
from truetile.ops.linear.kernels import Sizes
from truetile.ops.linear.partials import Partials, fold
from truetile.ops.linear.shares import SLAB, course_of, share_of
from truetile.runtime.barriers import signal, slot_of, wait
from truetile.runtime.gluon import async_load
from truetile.runtime.layouts import accumulator
from truetile.runtime.primitives import await_inputs


@gluon.jit(do_not_specialize=["rows", "columns", "depth", "grain", "out_stride", "residual_stride", "bias_stride"])
def matmul_scheduled(
    x: tma.tensor_descriptor,
    partials: Partials,
    weight: gl.tuple,
    up: gl.tuple,
    out: gl.tensor,
    out_stride: int,
    residual: gl.tensor,
    residual_stride: int,
    bias: gl.tensor,
    bias_stride: int,
    rows: int,
    columns: int,
    depth: int,
    grain: int,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program runs through its shares. Without a pair, `up` repeats `weight`."""
    slots = gl.allocate_shared_memory(x.dtype, [PLAN.stages, PLAN.row_tile, SLAB], x.layout)
    ring = ring_of(slots, PLAN.turns, PLAN)
    await_inputs()
    sizes = Sizes(rows, rows, columns, depth, gl.maximum(rows - PLAN.row_tile, 0) if residual is None else None)
    results = Results(out, out_stride, residual, residual_stride, bias, bias_stride)
    gl.warp_specialize(
        (
            (_compute, (weight, up, results, partials, ring, sizes, grain, DECODER, UP_DECODER, FORM, PLAN, 0)),
            (_compute, (weight, up, results, partials, ring, sizes, grain, DECODER, UP_DECODER, FORM, PLAN, 1)),
            (_load, (x, ring, sizes, grain, FORM, PLAN)),
        ),
        (4, 1),
        (COMPUTING_REGISTERS, LOADING_REGISTERS),
    )


@gluon.jit
def _load(
    x: tma.tensor_descriptor, ring: Ring, sizes: Sizes, grain: gl.tensor, FORM: gl.constexpr, PLAN: gl.constexpr
) -> None:
    course, nth = course_of(sizes, grain, FORM, PLAN), gl.to_tensor(0)
    for index in range(course.shares):
        share = share_of(index, course, sizes, FORM, PLAN)
        for slab in range(share.begin, share.end):
            slot = claim(ring, nth, x.block_type.nbytes)
            async_load(x, [share.row, slab * SLAB], ring.full.index(slot), ring.slots.index(slot))
            nth += 1


@gluon.jit
def _compute(
    weight: gl.tuple,
    up: gl.tuple,
    results: Results,
    partials: Partials,
    ring: Ring,
    sizes: Sizes,
    grain: gl.tensor,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A step has two products, whose words are loaded a step ahead: two slabs of one weight, or a slab of a pair."""
    TOTALS: gl.constexpr = accumulator(PLAN.row_tile)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    STEP: gl.constexpr = 1 if FORM.paired else 2
    OWN: gl.constexpr = GROUP * COLUMNS
    FOLDS: gl.constexpr = FORM.segment_depth > 0 and not PLAN.split
    course, slabs, nth = course_of(sizes, grain, FORM, PLAN), sizes.depth // SLAB, gl.to_tensor(0)
    segment_slabs = FORM.segment_depth // SLAB if FORM.segment_depth else slabs
    zeros = gl.full((COLUMNS, PLAN.row_tile), 0.0, gl.float32, TOTALS)

    share = share_of(nth, course, sizes, FORM, PLAN)
    words = fetch(weight, share.column + OWN, sizes.columns, share.begin, COLUMNS, DECODER)
    other_words = fetch(up, share.column + OWN, sizes.columns, share.begin + STEP - 1, COLUMNS, UP_DECODER)
    for index in range(course.shares):
        following = share_of(gl.minimum(index + 1, course.shares - 1), course, sizes, FORM, PLAN)
        earlier, up_earlier = zeros, zeros
        if PLAN.relays:
            if share.begin > 0:
                earlier, up_earlier = take_over(partials, zeros, FORM.paired, GROUP)
        for begin in range(share.begin, share.end, segment_slabs):
            total, up_total = (zeros, zeros) if FORM.segment_depth else (earlier, up_earlier)
            for slab in range(begin, gl.minimum(begin + segment_slabs, share.end), STEP):
                more = slab + STEP < share.end
                column = gl.where(more, share.column, following.column) + OWN
                ahead = gl.where(more, slab + STEP, following.begin)

                operand = decode(words, OPERAND, DECODER)
                words = fetch(weight, column, sizes.columns, ahead, COLUMNS, DECODER)
                total = _multiply(operand, total, ring, nth, 0, FORM, PLAN, GROUP)
                operand = decode(other_words, OPERAND, UP_DECODER)
                other_words = fetch(up, column, sizes.columns, ahead + STEP - 1, COLUMNS, UP_DECODER)
                if FORM.paired:
                    up_total = _multiply(operand, up_total, ring, nth, 1, FORM, PLAN, GROUP)
                else:
                    total = _multiply(operand, total, ring, nth + 1, 1, FORM, PLAN, GROUP)
                nth += STEP
            earlier, up_earlier = (fold(earlier, total), fold(up_earlier, up_total)) if FOLDS else (total, up_total)
        if PLAN.split:
            down = gl.cdiv(sizes.rows, PLAN.row_tile)
            tile = (share.column + OWN) // COLUMNS * down + gl.cdiv(share.row, PLAN.row_tile)
            part = tile * FORM.segments + share.begin // segment_slabs
            leave(partials.sums, part, sizes.rows - share.row, earlier, up_earlier, FORM.paired)
        elif PLAN.relays and share.end < slabs:
            hand_over(partials, earlier, up_earlier, FORM.paired, GROUP)
        else:
            finish(earlier, up_earlier, share.row, share.column + OWN, results, sizes, FORM)
        share = following


@gluon.jit
def _multiply(
    operand: gl.tensor,
    total: gl.tensor,
    ring: Ring,
    nth: gl.tensor,
    HALF: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Add the product of a decoded slab and the nth slab of input. HALF says which of a step's two this is."""
    slot = wait(ring.full, nth) if HALF == 0 or not FORM.paired else slot_of(ring.full, nth)
    if PLAN.turns:  # the first warpgroup's first turn passes at once
        mbarrier.wait(ring.turns.index(GROUP), HALF ^ GROUP ^ 1)
    running = warpgroup_mma(operand, ring.slots.index(slot).permute((1, 0)), total, is_async=True)
    if PLAN.turns:
        signal(ring.turns, gl.to_tensor(1 - GROUP))
    total, operand = warpgroup_mma_wait(0, (running, operand))
    if HALF == 1 or not FORM.paired:
        signal(ring.free, nth)
    return total
