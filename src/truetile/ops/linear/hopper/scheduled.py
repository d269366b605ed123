"""The scheduled matmul, for many rows: a warp fetches the input, and two warpgroups decode and multiply.

Plain Triton keeps a program's warps in step, so the tensor cores idle while they decode. Here each warpgroup has its
own columns, and decodes, folds or stores while the other multiplies.

The nth slab of input that a program reads takes slot n % stages of a ring, in barrier phase n // stages.
"""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from truetile.formats.hopper import decode, fetch
from truetile.ops.linear import tiles
from truetile.ops.linear.hopper.epilogue import Results, finish
from truetile.ops.linear.kernels import Sizes, corner
from truetile.ops.linear.partials import fold
from truetile.runtime.gluon import async_load, barrier
from truetile.runtime.primitives import await_inputs

REGISTERS_AT_LAUNCH = 168
_COMPUTING_REGISTERS, _LOADING_REGISTERS = gl.constexpr(240), gl.constexpr(24)
_SLAB = gl.constexpr(tiles.PACKED_STEP)
_COLUMNS = gl.constexpr(64)  # of one warpgroup


class Ring(NamedTuple):
    slots: Any
    full: Any
    free: Any
    turns: Any  # a warpgroup waits for its own before it multiplies


def input_tiles(x: torch.Tensor, row_tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [row_tile, tiles.PACKED_STEP], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit(do_not_specialize=["rows", "columns", "depth", "out_stride", "residual_stride", "bias_stride"])
def matmul_scheduled(
    x: tma.tensor_descriptor,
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
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program owns every `programs`th tile of the output. Without a pair, `up` repeats `weight`."""
    slots = gl.allocate_shared_memory(x.dtype, [PLAN.stages, PLAN.row_tile, _SLAB], x.layout)
    turns = _barriers(2, 1) if PLAN.turns else ()  # an unused barrier would corrupt whatever took over its memory
    ring = Ring(slots, _barriers(PLAN.stages, 1), _barriers(PLAN.stages, 2), turns)
    fence_async_shared()
    await_inputs()
    sizes = Sizes(rows, rows, columns, depth, gl.maximum(rows - PLAN.row_tile, 0) if residual is None else None)
    results = Results(out, out_stride, residual, residual_stride, bias, bias_stride)
    gl.warp_specialize(
        (
            (_compute, (weight, up, results, ring, sizes, DECODER, UP_DECODER, FORM, PLAN, 0)),
            (_compute, (weight, up, results, ring, sizes, DECODER, UP_DECODER, FORM, PLAN, 1)),
            (_load, (x, ring, sizes, PLAN)),
        ),
        (4, 1),
        (_COMPUTING_REGISTERS, _LOADING_REGISTERS),
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _tile_count(sizes: Sizes, PLAN: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.rows, PLAN.row_tile) * gl.cdiv(sizes.columns, PLAN.column_tile)


@gluon.jit
def _place(nth: gl.tensor, PLAN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    count = nth.to(gl.uint32)
    return (count % PLAN.stages).to(gl.int32), (count // PLAN.stages).to(gl.int32) & 1


@gluon.jit
def _load(x: tma.tensor_descriptor, ring: Ring, sizes: Sizes, PLAN: gl.constexpr) -> None:
    nth = gl.to_tensor(0)
    for tile in range(gl.program_id(0), _tile_count(sizes, PLAN), gl.num_programs(0)):
        row = corner(tile, sizes, PLAN)[0]
        for start in range(0, sizes.depth, _SLAB):
            slot, phase = _place(nth, PLAN)
            mbarrier.wait(ring.free.index(slot), phase ^ 1)  # the first round passes at once
            mbarrier.expect(ring.full.index(slot), x.block_type.nbytes)
            async_load(x, [row, start], ring.full.index(slot), ring.slots.index(slot))
            nth += 1


@gluon.jit
def _compute(
    weight: gl.tuple,
    up: gl.tuple,
    results: Results,
    ring: Ring,
    sizes: Sizes,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A step has two products, whose words are loaded a step ahead: two slabs of one weight, or a slab of a pair."""
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.row_tile, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    STEP: gl.constexpr = 1 if FORM.paired else 2
    count, slabs, nth = _tile_count(sizes, PLAN), sizes.depth // _SLAB, gl.to_tensor(0)
    segment_slabs = FORM.segment_depth // _SLAB if FORM.segment_depth else slabs
    zeros = gl.full((_COLUMNS, PLAN.row_tile), 0.0, gl.float32, TOTALS)

    column = _first_column(gl.program_id(0), sizes, PLAN, GROUP)
    words = fetch(weight, column, sizes.columns, 0, _COLUMNS, DECODER)
    other_words = fetch(up, column, sizes.columns, STEP - 1, _COLUMNS, UP_DECODER)
    for tile in range(gl.program_id(0), count, gl.num_programs(0)):
        next_column = _first_column(gl.minimum(tile + gl.num_programs(0), count - 1), sizes, PLAN, GROUP)
        earlier, up_earlier = zeros, zeros
        for begin in range(0, slabs, segment_slabs):
            total, up_total = zeros, zeros
            for slab in range(begin, gl.minimum(begin + segment_slabs, slabs), STEP):
                more = slab + STEP < slabs
                ahead_column, ahead = gl.where(more, column, next_column), gl.where(more, slab + STEP, 0)

                operand = decode(words, OPERAND, DECODER)
                words = fetch(weight, ahead_column, sizes.columns, ahead, _COLUMNS, DECODER)
                total = _multiply(operand, total, ring, nth, 0, FORM, PLAN, GROUP)
                operand = decode(other_words, OPERAND, UP_DECODER)
                other_words = fetch(up, ahead_column, sizes.columns, ahead + STEP - 1, _COLUMNS, UP_DECODER)
                if FORM.paired:
                    up_total = _multiply(operand, up_total, ring, nth, 1, FORM, PLAN, GROUP)
                else:
                    total = _multiply(operand, total, ring, nth + 1, 1, FORM, PLAN, GROUP)
                nth += STEP
            if FORM.segment_depth:
                earlier, up_earlier = fold(earlier, total), fold(up_earlier, up_total)
            else:
                earlier, up_earlier = total, up_total
        finish(earlier, up_earlier, corner(tile, sizes, PLAN)[0], column, results, sizes, FORM)
        column = next_column


@gluon.jit
def _first_column(tile: gl.tensor, sizes: Sizes, PLAN: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    return corner(tile, sizes, PLAN)[1] + GROUP * _COLUMNS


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
    slot, phase = _place(nth, PLAN)
    if HALF == 0 or not FORM.paired:
        mbarrier.wait(ring.full.index(slot), phase)
    if PLAN.turns:  # the first warpgroup's first turn passes at once
        mbarrier.wait(ring.turns.index(GROUP), HALF ^ GROUP ^ 1)
    running = warpgroup_mma(operand, ring.slots.index(slot).permute((1, 0)), total, is_async=True)
    if PLAN.turns:
        _signal(ring.turns.index(1 - GROUP))
    total, operand = warpgroup_mma_wait(0, (running, operand))
    if HALF == 1 or not FORM.paired:
        _signal(ring.free.index(slot))
    return total


@gluon.jit
def _signal(waited_for: gl.shared_memory_descriptor) -> None:
    barrier()  # one thread arrives for all
    mbarrier.arrive(waited_for)
