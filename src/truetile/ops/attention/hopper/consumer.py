"""The warpgroups that compute. Each owns 64 rows of an item, and all share its keys and values."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from truetile.ops.attention import softmax
from truetile.ops.attention.arguments import Extras, Results, Scale, Sizes, revealed
from truetile.ops.attention.hopper.channels import (
    NO_MORE,
    ROWS,
    Channels,
    Ring,
    read_word,
    receive,
    scrubs,
    seen_until,
    tiles_until,
)
from truetile.ops.attention.items import WHOLE, Item, Places, hide, locate, rows_of
from truetile.ops.attention.results import store_finished, store_partial
from truetile.ops.attention.segments import segment_end
from truetile.ops.attention.softmax import HIDDEN, Row
from truetile.runtime.barriers import signal, slot_of, wait
from truetile.runtime.device import triton_version
from truetile.runtime.layouts import accumulator, parked_accumulator, stored_accumulator

_PINS = gl.constexpr(triton_version() == (3, 6))  # later ones spill at wide heads with `_pin`


@gluon.jit
def _align(value: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(value, like.type.layout)


@gluon.jit
def consume(
    work: gl.tensor,
    channels: Channels,
    results: Results,
    extras: Extras,
    scale: Scale,
    disguised: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = TRAITS.copied_value
    TOKENS: gl.constexpr = ROWS // PLAN.pack
    sizes = revealed(disguised)
    earlier = (
        gl.allocate_shared_memory(gl.float32, [ROWS, WIDTH], parked_accumulator(WIDTH)) if TRAITS.segmented else None
    )
    nth_item, nth_tile = gl.to_tensor(0), gl.to_tensor(0)
    index = receive(channels.items, nth_item)
    while index != NO_MORE:
        item = locate(index, work, sizes, TRAITS, PLAN)
        tiles = tiles_until(item, item.end, TRAITS)
        if GROUP * TOKENS < item.queries:
            rows = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(TRAITS.numerics.key_tile)))
            last = item.position + gl.minimum(item.queries, (GROUP + 1) * TOKENS) - 1
            needed = tiles_until(item, seen_until(last, item, sizes, TRAITS), TRAITS)
            counts = (nth_item, nth_tile, needed)
            total = _sweep(item, rows, channels, earlier, counts, scale, sizes, TRAITS, PLAN, GROUP)
            _pass_over(channels, nth_tile + needed, nth_tile + tiles, PLAN, GROUP)
            token, head, live = rows_of(item, rows, sizes, PLAN)
            if scrubs(TRAITS):
                spoilt = read_word(channels.spoilt, slot_of(channels.items.full, nth_item))
                sees_it = seen_until(item.position + token, item, sizes, TRAITS) > spoilt
                total = Row(total.top, gl.where(sees_it, float("nan"), total.weight), total.weighted)
            if item.slot == WHOLE:
                columns = gl.arange(0, WIDTH, gl.SliceLayout(0, stored_accumulator(WIDTH)))[None, :]
                places = Places(item.first_query + token, head, live)
                store_finished(total, item.sequence, places, columns, results, extras, scale, sizes, TRAITS, _align)
            elif PLAN.split:
                as_held = gl.arange(0, WIDTH, gl.SliceLayout(0, accumulator(WIDTH)))[None, :]
                store_partial(total, Places(item.slot + token, head, live), as_held, results, sizes, TRAITS, _align)
        else:
            wait(channels.q[GROUP].full, nth_item)
            signal(channels.q[GROUP].free, nth_item)
            _pass_over(channels, nth_tile, nth_tile + tiles, PLAN, GROUP)
        signal(channels.items.free, nth_item)
        nth_item, nth_tile = nth_item + 1, nth_tile + tiles
        index = receive(channels.items, nth_item)


@gluon.jit
def _sweep(
    item: Item,
    rows: gl.tensor,
    channels: Channels,
    earlier: gl.shared_memory_descriptor,
    counts: gl.tuple,
    scale: Scale,
    sizes: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
    GROUP: gl.constexpr,
) -> Row:
    """Run over an item's keys. The values of the segments before the current one wait in `earlier`."""
    TILE: gl.constexpr = TRAITS.numerics.key_tile
    LANES: gl.constexpr = TRAITS.numerics.lanes
    SCORES: gl.constexpr = accumulator(TILE)
    WIDTH: gl.constexpr = TRAITS.copied_value
    VALUES: gl.constexpr = accumulator(WIDTH)
    DTYPE: gl.constexpr = channels.v.slots.dtype
    nth_item, first_tile, tiles = counts
    positions = item.position + rows // PLAN.pack
    open_end = seen_until(item.position + GROUP * (ROWS // PLAN.pack), item, sizes, TRAITS)
    top = gl.full((ROWS,), HIDDEN, gl.float32, gl.SliceLayout(1, SCORES))
    lanes = gl.zeros((ROWS, LANES), gl.float32, SCORES)
    values = gl.zeros((ROWS, WIDTH), gl.float32, VALUES)

    queries = _take_queries(channels.q[GROUP], nth_item, TRAITS, PLAN)
    _take_turn(channels, first_tile, PLAN, GROUP)
    scoring = _start_scores(queries, channels.k, first_tile, TILE)
    _end_turn(channels, first_tile, PLAN, GROUP)
    if TRAITS.segmented:
        earlier.store(values)
        earlier_top, earlier_weight, bound = top, gl.zeros_like(top), segment_end(item.begin, TRAITS)
    scores, last = warpgroup_mma_wait(0, (scoring,)), first_tile + tiles - 1
    _release_operands(channels, nth_item, first_tile, last, PLAN, GROUP)
    scores = _masked(scores, item.begin, open_end, positions, item, sizes, TRAITS, PLAN)
    weights, _, top, lanes = softmax.step(scores, top, lanes, scale, _align)
    rounded = _round_in_pairs(weights, DTYPE)

    for tile in range(1, tiles):
        # The matrix unit scores this tile, and then weighs the last one's values while the warps exponentiate.
        nth, start = first_tile + tile, item.begin + tile * TILE
        _take_turn(channels, nth, PLAN, GROUP)
        if TRAITS.segmented and WIDTH > 128 and not PLAN.held_queries:
            # The shift gives 0. Triton 3.9 would compute constant blocks' descriptors before the loop, and spill them.
            scoring = _start_scores(_query_blocks(channels.q[GROUP], nth >> 31), channels.k, nth, TILE)
        else:
            scoring = _start_scores(queries, channels.k, nth, TILE)
        weighing = _start_values(channels, rounded, values, nth - 1)
        _end_turn(channels, nth, PLAN, GROUP)
        scores = warpgroup_mma_wait(1, (scoring,))
        _release_operands(channels, nth_item, nth, last, PLAN, GROUP)
        scores = _masked(scores, start, open_end, positions, item, sizes, TRAITS, PLAN)
        if TRAITS.segmented:  # an empty row makes the decay 0, which empties the values too
            ended_top, ended_lanes = top, lanes
            top, lanes = gl.where(start >= bound, HIDDEN, top), gl.where(start >= bound, 0.0, lanes)
        weights, decay, top, lanes = softmax.step(scores, top, lanes, scale, _align)
        if _PINS:
            _pin(lanes)
        else:  # this wait passes at once, and its branch does the same
            wait(channels.v.full, nth - 1)
        values, rounded = warpgroup_mma_wait(0, (weighing, rounded))
        signal(channels.v.free, nth - 1)
        rounded = _round_in_pairs(weights, DTYPE)
        if TRAITS.segmented:
            if start >= bound:
                ended = softmax.close(ended_top, ended_lanes, values, _align)
                merged = softmax.merge(Row(earlier_top, earlier_weight, earlier.load(VALUES)), ended, scale, _align)
                earlier.store(merged.weighted)
                earlier_top, earlier_weight, bound = merged.top, merged.weight, segment_end(bound, TRAITS)
                if WIDTH > 128:  # the registers cannot hold these beside the merged ones
                    values = gl.zeros_like(values)
        values = _decayed(values, decay, PLAN)

    weighing = _start_values(channels, rounded, values, last)
    values, rounded = warpgroup_mma_wait(0, (weighing, rounded))
    signal(channels.v.free, last)
    total = softmax.close(top, lanes, values, _align)
    if TRAITS.segmented:
        total = softmax.merge(Row(earlier_top, earlier_weight, earlier.load(VALUES)), total, scale, _align)
    return total


@gluon.jit
def _pin(lanes: gl.tensor) -> None:
    """A store that never runs, since a grid has one axis. It keeps the exponentials ahead of the next wait."""
    NEVER: gl.constexpr = "{.reg .pred p; .reg .b32 y; mov.b32 y, %ctaid.y; setp.ne.u32 p, y, 0; "
    STORE: gl.constexpr = "@p st.volatile.shared.v4.b32 [y], {$4, $5, $6, $7};}"
    lanes = gl.convert_layout(lanes, accumulator(lanes.shape[1]))
    gl.inline_asm_elementwise(NEVER + STORE, "=r,=r,=r,=r,r,r,r,r", [lanes], gl.float32, False, 4)


@gluon.jit
def _take_turn(channels: Channels, nth: gl.tensor, PLAN: gl.constexpr, GROUP: gl.constexpr) -> None:
    """Every warpgroup has one turn at each key tile, also at one that it passes over."""
    if PLAN.turns:
        wait(channels.turns[GROUP], nth, GROUP == 0)


@gluon.jit
def _end_turn(channels: Channels, nth: gl.tensor, PLAN: gl.constexpr, GROUP: gl.constexpr) -> None:
    if PLAN.turns:
        signal(channels.turns[(GROUP + 1) % PLAN.warpgroups], nth)


@gluon.jit
def _take_queries(ring: Ring, nth_item: gl.tensor, TRAITS: gl.constexpr, PLAN: gl.constexpr) -> gl.tuple:
    """The blocks of an item's queries. Held in registers, they free their buffer at once."""
    wait(ring.full, nth_item)
    blocks = _query_blocks(ring, 0)
    if PLAN.held_queries:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator(TRAITS.numerics.key_tile), 2)
        blocks = [block.load(OPERAND) for block in blocks]
        fence_async_shared()
        signal(ring.free, nth_item)
    return blocks


@gluon.jit
def _query_blocks(ring: Ring, first: gl.tensor) -> gl.tuple:
    return [ring.slots.index(first + block) for block in (0, 1, 2)[: ring.slots.shape[0]]]


@gluon.jit
def _start_scores(queries: gl.tuple, keys: Ring, nth: gl.tensor, TILE: gl.constexpr) -> Any:
    slot = wait(keys.full, nth)
    scores = gl.zeros((ROWS, TILE), gl.float32, accumulator(TILE))
    for block in gl.static_range(len(queries)):
        k = keys.slots.index(slot * len(queries) + block).permute((1, 0))
        scores = warpgroup_mma(queries[block], k, scores, use_acc=block > 0, is_async=True)
    return scores


@gluon.constexpr_function
def _decay_unless_one(count: int) -> str:
    """PTX over a thread's `count` values, in place, and their factors. The first and third are its two rows'."""
    factors = 2 * count
    test = f"setp.eq.f32 p, ${factors}, 1.0; setp.eq.and.f32 p, ${factors + 2}, 1.0, p; vote.sync.all.pred p, p, -1;"
    products = " ".join(f"mul.rn.f32 ${i}, ${i}, ${factors + i};" for i in range(count))
    return f"{{.reg .pred p; {test} @p bra.uni SAME; {products} SAME:}}"


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return ",".join(["=f"] * count + [str(i) for i in range(count)] + ["f"] * count)


@gluon.jit
def _decayed(values: gl.tensor, decay: gl.tensor, PLAN: gl.constexpr) -> gl.tensor:
    """values x decay. Far into a sequence a warp's top scores seldom move, and a factor of 1 changes no bit."""
    COUNT: gl.constexpr = values.shape[1] // 2
    decay = _align(decay, values)
    if PLAN.skips_decay:
        values = gl.inline_asm_elementwise(
            _decay_unless_one(COUNT), _in_place(COUNT), [values, decay], gl.float32, True, COUNT
        )
    else:
        values *= decay
    return values


@gluon.jit
def _round_in_pairs(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two weights to a word. Carried around the loop as 16-bit values, they would be unpacked and packed again."""
    low, high = gl.split(gl.reshape(weights, (ROWS, weights.shape[1] // 2, 2)))
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $2;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,r,r", [high, low], gl.uint32, True, 1)


@gluon.jit
def _start_values(channels: Channels, pairs: gl.tensor, values: gl.tensor, nth: gl.tensor) -> Any:
    DTYPE: gl.constexpr = channels.v.slots.dtype
    halves = gl.join(pairs.to(gl.uint16).to(DTYPE, bitcast=True), (pairs >> 16).to(gl.uint16).to(DTYPE, bitcast=True))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, values.type.layout, 2)
    weights = gl.convert_layout(gl.reshape(halves, (ROWS, 2 * pairs.shape[1])), OPERAND, assert_trivial=True)
    slot = wait(channels.v.full, nth)
    return warpgroup_mma(weights, channels.v.slots.index(slot), values, is_async=True)


@gluon.jit
def _release_operands(
    channels: Channels, nth_item: gl.tensor, nth: gl.tensor, last: gl.tensor, PLAN: gl.constexpr, GROUP: gl.constexpr
) -> None:
    signal(channels.k.free, nth)
    if not PLAN.held_queries and nth == last:
        signal(channels.q[GROUP].free, nth_item)


@gluon.jit
def _masked(
    scores: gl.tensor,
    start: gl.tensor,
    open_end: gl.tensor,
    positions: gl.tensor,
    item: Item,
    sizes: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
) -> gl.tensor:
    if start + scores.shape[1] > open_end:
        # Counted from the tile's start, each key is a constant, and the comparison needs no addition.
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        end = item.end - start
        if PLAN.turns and not TRAITS.right:
            # The same end, for each row. The assembler then overlaps one row's maximum with the other's exponentials.
            end = gl.minimum(positions - start + 2**30, end)[:, None]
        scores = hide(scores, keys, positions - start, end, sizes, TRAITS)
    return scores


@gluon.jit
def _pass_over(channels: Channels, first: gl.tensor, stop: gl.tensor, PLAN: gl.constexpr, GROUP: gl.constexpr) -> None:
    """Let go of the tiles that only other warpgroups need."""
    for nth in range(first, stop):
        _take_turn(channels, nth, PLAN, GROUP)
        _end_turn(channels, nth, PLAN, GROUP)
        wait(channels.k.full, nth)
        signal(channels.k.free, nth)
        wait(channels.v.full, nth)
        signal(channels.v.free, nth)
