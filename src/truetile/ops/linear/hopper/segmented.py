"""The segmented matmul, for unpacked weights with segments: a warp fetches both operands for two warpgroups.

The total that segments are folded into doubles a tile's registers, which in plain Triton halves the tile. Here the
totals of a tall tile's lower half wait in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma, warpgroup_mma_wait

from truetile.ops.linear.hopper.epilogue import Results, finish
from truetile.ops.linear.hopper.ring import (
    COLUMNS,
    COMPUTING_REGISTERS,
    LOADING_REGISTERS,
    Ring,
    claim,
    ring_of,
)
from truetile.ops.linear.kernels import Sizes, corner, tile_count
from truetile.ops.linear.partials import fold
from truetile.runtime.barriers import signal, wait
from truetile.runtime.gluon import async_load
from truetile.runtime.layouts import accumulator, parked_accumulator
from truetile.runtime.primitives import await_inputs


@gluon.jit(do_not_specialize=["rows", "columns", "depth", "out_stride", "residual_stride", "bias_stride"])
def matmul_segmented(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    out: gl.tensor,
    out_stride: int,
    residual: gl.tensor,
    residual_stride: int,
    bias: gl.tensor,
    bias_stride: int,
    rows: int,
    columns: int,
    depth: int,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program owns every `programs`th tile. A slot holds a step of the input and of each warpgroup's weights."""
    inputs = gl.allocate_shared_memory(x.dtype, [PLAN.stages, PLAN.row_tile, PLAN.depth_tile], x.layout)
    weights = gl.allocate_shared_memory(x.dtype, [2 * PLAN.stages, COLUMNS, PLAN.depth_tile], weight.layout)
    ring = ring_of((inputs, weights), False, PLAN)
    await_inputs()
    sizes = Sizes(rows, rows, columns, depth, gl.maximum(rows - PLAN.row_tile, 0) if residual is None else None)
    results = Results(out, out_stride, residual, residual_stride, bias, bias_stride)
    gl.warp_specialize(
        (
            (_compute, (results, ring, sizes, FORM, PLAN, 0)),
            (_compute, (results, ring, sizes, FORM, PLAN, 1)),
            (_load, (x, weight, ring, sizes, PLAN)),
        ),
        (4, 1),
        (COMPUTING_REGISTERS, LOADING_REGISTERS),
    )


@gluon.jit
def _load(
    x: tma.tensor_descriptor, weight: tma.tensor_descriptor, ring: Ring, sizes: Sizes, PLAN: gl.constexpr
) -> None:
    inputs, weights = ring.slots
    nth = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tile_count(sizes, PLAN), gl.num_programs(0)):
        row, column = corner(tile, sizes, PLAN)
        for start in range(0, sizes.depth, PLAN.depth_tile):
            slot = claim(ring, nth, x.block_type.nbytes + 2 * weight.block_type.nbytes)
            full = ring.full.index(slot)
            async_load(x, [row, start], full, inputs.index(slot))
            for group in gl.static_range(2):
                async_load(weight, [column + group * COLUMNS, start], full, weights.index(2 * slot + group))
            nth += 1


@gluon.jit
def _compute(
    results: Results, ring: Ring, sizes: Sizes, FORM: gl.constexpr, PLAN: gl.constexpr, GROUP: gl.constexpr
) -> None:
    HELD: gl.constexpr = PLAN.row_tile - PLAN.parked_rows
    EARLIER: gl.constexpr = accumulator(HELD)
    if PLAN.parked_rows:
        parked = gl.allocate_shared_memory(gl.float32, [COLUMNS, HELD], parked_accumulator(HELD))
    nth = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tile_count(sizes, PLAN), gl.num_programs(0)):
        earlier = gl.full((COLUMNS, HELD), 0.0, gl.float32, EARLIER)
        if PLAN.parked_rows:
            parked.store(earlier)
        for begin in range(0, sizes.depth, FORM.segment_depth):
            stop = nth + gl.minimum(FORM.segment_depth, sizes.depth - begin) // PLAN.depth_tile
            total = _chain(ring, nth, stop, PLAN, GROUP)
            nth = stop
            if PLAN.parked_rows:
                upper, lower = gl.split(gl.permute(gl.reshape(total, (COLUMNS, 2, HELD)), (0, 2, 1)))
                earlier = fold(earlier, gl.convert_layout(upper, EARLIER, assert_trivial=True))
                parked.store(fold(parked.load(EARLIER), gl.convert_layout(lower, EARLIER, assert_trivial=True)))
            else:
                earlier = fold(earlier, total)
        row, column = corner(tile, sizes, PLAN)
        finish(earlier, earlier, row, column + GROUP * COLUMNS, results, sizes, FORM)
        if PLAN.parked_rows:
            finish(parked.load(EARLIER), earlier, row + HELD, column + GROUP * COLUMNS, results, sizes, FORM)


@gluon.jit
def _chain(ring: Ring, first: gl.tensor, stop: gl.tensor, PLAN: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """The sum of these steps' products. Each starts before the last has ended."""
    inputs, weights = ring.slots
    total = gl.full((COLUMNS, PLAN.row_tile), 0.0, gl.float32, accumulator(PLAN.row_tile))
    for nth in range(first, stop):
        slot = wait(ring.full, nth)
        operands = weights.index(2 * slot + GROUP), inputs.index(slot).permute((1, 0))
        total = warpgroup_mma_wait(1, (warpgroup_mma(*operands, total, is_async=True),))
        if nth > first:
            signal(ring.free, nth - 1)
    total = warpgroup_mma_wait(0, (total,))
    signal(ring.free, stop - 1)
    return total
