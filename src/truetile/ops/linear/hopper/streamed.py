"""The streamed matmul, for few rows: many small programs, whose weights go from L2 straight to registers.

Plain Triton takes packed words through shared memory. Here a step has two products: two slabs of one weight, or a slab
of a pair. Their words are loaded a step ahead, and asked into L2 long before that.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from truetile.formats.dense import Strided
from truetile.formats.hopper import decode, fetch, prefetch
from truetile.formats.tiles import SlabDecoder
from truetile.ops.linear import tiles
from truetile.ops.linear.hopper.epilogue import Results, finish
from truetile.ops.linear.hopper.partials import fold_all, leave, places_of
from truetile.ops.linear.kernels import Sizes
from truetile.ops.linear.partials import Partials
from truetile.runtime.gluon import async_gather, barrier
from truetile.runtime.primitives import await_inputs

_SLAB = gl.constexpr(tiles.PACKED_STEP)


@gluon.constexpr_function
def _input_layout(rows: int, warps: int) -> gl.BlockedLayout:
    """How the threads share the copy of an input tile. Each has as few rows as whole cache lines allow."""
    down = min(rows // 4, warps)
    return gl.BlockedLayout([1, 8], [4, 8], [down, warps // down], [1, 0])


@gluon.constexpr_function
def _is_crowded(plan: tiles.Streamed, paired: bool, decoder: SlabDecoder) -> bool:
    """Whether two decoded slabs would spill beside the totals and the words. The factors fit the compiled kernels."""
    totals, words = plan.row_tile // 2 * (1 + paired), 2 * sum(field.run_words for field in decoder.layout.fields)
    return not plan.overlaps and (54 if decoder.narrow else 70) + 2 * totals + 3 * words > plan.registers


@gluon.jit(do_not_specialize=["rows", "columns", "depth", "out_stride", "residual_stride", "bias_stride"])
def matmul_streamed(
    x: Strided,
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
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """A program owns a run of a tile's segments, or half of a pair's tile. The last of a tile's to end finishes it.

    With a joint, `up` holds the columns from there on. With neither that nor a pair, it repeats `weight`.
    """
    SHARERS: gl.constexpr = (FORM.segments + PLAN.run - 1) // PLAN.run
    tile, segment = gl.program_id(0) // SHARERS, gl.program_id(0) % SHARERS * PLAN.run
    down = gl.cdiv(rows, PLAN.row_tile)
    if FORM.joint:  # the second weight is as a rule the dearer to decode, so it starts first
        tile = gl.num_programs(0) // SHARERS - 1 - tile
    row, column = tile % down * PLAN.row_tile, tile // down * PLAN.column_tile
    begin, end = gl.to_tensor(0), depth // _SLAB
    if PLAN.split:
        begin = segment * (FORM.segment_depth // _SLAB)
        end = gl.minimum(begin + PLAN.run * FORM.segment_depth // _SLAB, end)
    span, left = (column, columns, begin, end), (partials, tile * FORM.segments)
    if PLAN.apart:
        HALF: gl.constexpr = FORM.unpaired
        if segment == 0:
            total, up_total = _stream(x, row, rows, weight, weight, span, left, DECODER, DECODER, HALF, PLAN)
        else:
            total, up_total = _stream(x, row, rows, up, up, span, left, UP_DECODER, UP_DECODER, HALF, PLAN)
    elif FORM.joint:
        if column < FORM.joint:
            total, up_total = _stream(x, row, rows, weight, weight, span, left, DECODER, DECODER, FORM, PLAN)
        else:
            beyond = (column - FORM.joint, columns - FORM.joint, begin, end)
            total, up_total = _stream(x, row, rows, up, up, beyond, left, UP_DECODER, UP_DECODER, FORM, PLAN)
    else:
        total, up_total = _stream(x, row, rows, weight, up, span, left, DECODER, UP_DECODER, FORM, PLAN)
    results = Results(out, out_stride, residual, residual_stride, bias, bias_stride)
    sizes = Sizes(rows, rows, columns, depth)
    if PLAN.split or PLAN.apart:
        BOTH: gl.constexpr = FORM.paired and not PLAN.apart
        BLOCK: gl.constexpr = PLAN.column_tile * PLAN.row_tile
        PITCH: gl.constexpr = 2 * BLOCK if BOTH else BLOCK
        last = gl.minimum(segment + PLAN.run, FORM.segments) - 1
        leave(partials.sums, tile * FORM.segments + last, rows - row, total, up_total, BOTH)
        barrier()  # one thread arrives for all
        if gl.atomic_add(partials.arrivals + tile, 1, sem="acq_rel", scope="gpu") == SHARERS - 1:
            places, live = places_of(partials.sums + tile.to(gl.int64) * (FORM.segments * PITCH), rows - row, total)
            if PLAN.apart:
                total = gl.load(places, live, 0.0, cache_modifier=".cg")
                up_total = gl.load(places + BLOCK, live, 0.0, cache_modifier=".cg")
            else:
                total = fold_all(places, live, PITCH, FORM.segments)
                if FORM.paired:
                    up_total = fold_all(places + BLOCK, live, PITCH, FORM.segments)
            gl.store(partials.arrivals + tile, 0)
            finish(total, up_total, row, column, results, sizes, FORM)
    else:
        finish(total, up_total, row, column, results, sizes, FORM)


@gluon.jit
def _ask_ahead(
    weight: gl.tuple,
    up: gl.tuple,
    span: gl.tuple,
    slab: gl.tensor,
    COUNT: gl.constexpr,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Ask L2 for those of COUNT slabs from `slab` on that lie within the span."""
    column, columns, _, end = span
    prefetch(weight, column, columns, slab, gl.minimum(COUNT, end - slab), DECODER)
    if FORM.paired:
        prefetch(up, column, columns, slab, gl.minimum(COUNT, end - slab), UP_DECODER)


@gluon.jit
def _stream(
    x: Strided,
    row: gl.tensor,
    rows: gl.tensor,
    weight: gl.tuple,
    up: gl.tuple,
    span: gl.tuple,
    left: gl.tuple,
    DECODER: gl.constexpr,
    UP_DECODER: gl.constexpr,
    FORM: gl.constexpr,
    PLAN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Each weight's fp32 chain for the tile from `row`. The first weights are asked for while the last kernel ends.

    The span is (first column, end of the columns, first slab, end of the slabs), and both of those slabs are even.
    A segment that ends before the span does goes to `left`, which is (the partials, the tile's first part).
    """
    COLUMNS: gl.constexpr = PLAN.column_tile
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [PLAN.warps, 1], [16, PLAN.row_tile, 16])
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    INPUTS: gl.constexpr = _input_layout(PLAN.row_tile, PLAN.warps)
    STEP: gl.constexpr = 1 if FORM.paired else 2
    CROWDED: gl.constexpr = _is_crowded(PLAN, FORM.paired, DECODER)
    column, columns, begin, end = span
    first, stop = begin // STEP, end // STEP
    if not FORM.paired:  # it is the same already, but now the compiler can share its addresses
        up = weight
    _ask_ahead(weight, up, span, begin, PLAN.lookahead, DECODER, UP_DECODER, FORM, PLAN)
    await_inputs()
    words = fetch(weight, column, columns, first * STEP, COLUMNS, DECODER)
    other_words = fetch(up, column, columns, first * STEP + STEP - 1, COLUMNS, UP_DECODER)

    shape: gl.constexpr = [PLAN.stages, PLAN.row_tile, STEP * _SLAB]
    slots = gl.allocate_shared_memory(x.base.dtype.element_ty, shape, gl.NVMMASharedLayout(128, 16, 2))
    down = (row + gl.arange(0, PLAN.row_tile, gl.SliceLayout(1, INPUTS)))[:, None]
    along = gl.arange(0, STEP * _SLAB, gl.SliceLayout(0, INPUTS))[None, :]
    inputs = (x.base + down.to(gl.int64) * x.row_stride, along, down < rows)
    for early in gl.static_range(PLAN.stages - 1):
        _copy_step(inputs, slots.index(early), first + early, stop)

    total = gl.full((COLUMNS, PLAN.row_tile), 0.0, gl.float32, TOTALS)
    up_total, slot, idle = total, gl.to_tensor(0), gl.to_tensor(PLAN.stages - 1)
    for step in range(first, stop):
        ahead = gl.minimum(step + 1, stop - 1) * STEP  # the last step fetches its own words again, for nothing
        operand = decode(words, OPERAND, DECODER)
        words = fetch(weight, column, columns, ahead, COLUMNS, DECODER)
        if not CROWDED:
            _ask_ahead(weight, up, span, step * STEP + PLAN.lookahead, STEP, DECODER, UP_DECODER, FORM, PLAN)

        # As in Triton's own pipelines, no proxy fence follows the wait: it would also wait for the words in flight.
        async_copy.wait_group(PLAN.stages - 2)
        barrier()  # this step's input is whole, and no warp still reads the last step's
        _copy_step(inputs, slots.index(idle), step + PLAN.stages - 1, stop)
        total = warpgroup_mma(operand, _slab_of(slots.index(slot), 0), total, is_async=True)
        if not PLAN.overlaps:
            total, operand = warpgroup_mma_wait(0, (total, operand))
        if CROWDED:  # the branch within this keeps the assembler from decoding the next slab early, and so spilling
            _ask_ahead(weight, up, span, step * STEP + PLAN.lookahead, STEP, DECODER, UP_DECODER, FORM, PLAN)

        other = decode(other_words, OPERAND, UP_DECODER)
        other_words = fetch(up, column, columns, ahead + STEP - 1, COLUMNS, UP_DECODER)
        second = _slab_of(slots.index(slot), STEP - 1)
        running = warpgroup_mma(other, second, up_total if FORM.paired else total, is_async=True)
        if not PLAN.overlaps:
            running, other = warpgroup_mma_wait(0, (running, other))
        elif FORM.paired:
            running, total, operand, other = warpgroup_mma_wait(0, (running, total, operand, other))
        else:
            running, operand, other = warpgroup_mma_wait(0, (running, operand, other))
        if FORM.paired:
            up_total = running
        else:
            total = running
        idle, slot = slot, gl.where(slot + 1 == PLAN.stages, 0, slot + 1)
        if PLAN.run > 1:
            STEPS: gl.constexpr = FORM.segment_depth // (STEP * _SLAB)
            done = gl.cast(step + 1, gl.uint32)
            if done % STEPS == 0 and step + 1 < stop:
                leave(left[0].sums, left[1] + done // STEPS - 1, rows - row, total, up_total, FORM.paired)
                total, up_total = gl.zeros_like(total), gl.zeros_like(total)
    barrier()  # the epilogue may reuse the slots
    return total, up_total


@gluon.jit
def _copy_step(inputs: gl.tuple, slot: gl.shared_memory_descriptor, step: gl.tensor, stop: gl.tensor) -> None:
    starts, along, inside = inputs
    if step < stop:
        async_gather(slot, starts + step * slot.shape[1] + along, inside, cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _slab_of(slot: gl.shared_memory_descriptor, NTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """The nth slab of a step's input, as the B operand."""
    return slot.slice(NTH * _SLAB, _SLAB, 1).permute((1, 0))
