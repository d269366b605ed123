"""The RoPE kernel. The QK norm, the cache as a destination and the copy of V are compile-time switches in it."""

from typing import NamedTuple

import triton
import triton.language as tl

from truetile.ops.norm.kernels import inverse_rms, normalised, sum_squares
from truetile.ops.rope.angles import Angles, Table, cos_sin
from truetile.runtime.primitives import await_inputs


class Heads(NamedTuple):
    """A `[tokens, heads, head size]` tensor, or a cache, whose tokens are the slots of a page."""

    base: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    step: tl.tensor
    page_stride: tl.tensor | None  # None unless this is a cache


class Norm(NamedTuple):
    weight: tl.tensor
    step: tl.tensor
    eps: tl.tensor


class Job(NamedTuple):
    """What happens to Q, K or V."""

    source: Heads
    target: Heads
    norm: Norm | None
    scale: tl.tensor | None  # None unless the target is fp8


class Block(NamedTuple):
    """A program's tokens, and where to find their slots."""

    tokens: tl.tensor  # a column
    live: tl.tensor
    slots: tl.tensor | None
    slot_stride: tl.tensor
    slot_count: tl.tensor


@triton.jit
def _row_starts(heads: Heads, block: Block, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The address of each token's first head, and whether it may be touched."""
    if heads.page_stride is None:
        starts, live = heads.base + block.tokens * heads.token_stride, block.live
    else:
        slots = tl.load(block.slots + block.tokens * block.slot_stride, block.live, -1)
        pages, offsets = (slots // SHAPE.page_size).to(tl.int64), (slots % SHAPE.page_size).to(tl.int64)
        starts = heads.base + pages * heads.page_stride + offsets * heads.token_stride
        live = (slots >= 0) & (slots < block.slot_count)
    return starts, live


@triton.jit
def _span(
    starts: tl.tensor, step: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses and mask of a tile WIDTH wide that holds COUNT elements from FIRST."""
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.broadcast(starts + (FIRST + columns).to(tl.int64) * step, live & (columns < COUNT))


@triton.jit
def _load_parts(
    starts: tl.tensor, step: tl.tensor, live: tl.tensor, PARTS: tl.constexpr, HINT: tl.constexpr
) -> tl.tuple:
    """One tile for each (first element, count, tile width) in PARTS."""
    tiles: tl.tuple = ()
    for part in tl.static_range(len(PARTS)):
        addresses, inside = _span(starts, step, live, PARTS[part][0], PARTS[part][1], PARTS[part][2])
        tiles = tiles + (tl.load(addresses, inside, 0.0, eviction_policy=HINT),)
    return tiles


@triton.jit
def _store_parts(
    starts: tl.tensor, step: tl.tensor, live: tl.tensor, tiles: tl.tuple, scale: tl.tensor | None, PARTS: tl.constexpr
) -> None:
    for part in tl.static_range(len(PARTS)):
        addresses, inside = _span(starts, step, live, PARTS[part][0], PARTS[part][1], PARTS[part][2])
        if scale is None:
            tl.store(addresses, tiles[part], inside)
        else:
            tl.store(addresses, _to_fp8(tiles[part], scale, starts.dtype.element_ty), inside)


@triton.jit
def _to_fp8(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    LARGEST: tl.constexpr = 448.0 if DTYPE == tl.float8e4nv else 57344.0
    scaled = tl.div_rn(values.to(tl.float32), scale)
    # Not every chip's conversion saturates. Unlike a minimum and a maximum, comparisons let NaN through.
    return tl.where(scaled > LARGEST, LARGEST, tl.where(scaled < -LARGEST, -LARGEST, scaled)).to(DTYPE)


@triton.jit
def _rotated(tiles: tl.tuple, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """Turn the pairs of one head: those in its first tile if they are interleaved, or across its first two."""
    if INTERLEAVED:
        first, second = tl.split(tl.reshape(tiles[0], (cos.shape[0], cos.shape[1], 2)))
    else:
        first, second = tiles[0], tiles[1]
    x, y = first.to(tl.float32), second.to(tl.float32)
    first, second = tl.fma(x, cos, y * -sin).to(first.dtype), tl.fma(y, cos, x * sin).to(first.dtype)
    if INTERLEAVED:
        tiles = (tl.reshape(tl.join(first, second), tiles[0].shape),) + tiles[1:]
    else:
        tiles = (first, second) + tiles[2:]
    return tiles


@triton.jit
def _normed(tiles: tl.tuple, halves: tl.tuple, weights: tl.tuple, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    # Adding the halves is the last step of `sum_squares` on a whole head, so these are the bits of `rms_norm`.
    inverse = inverse_rms(sum_squares(halves[0]) + sum_squares(halves[1]), eps, SIZE)
    result: tl.tuple = ()
    for part in tl.static_range(len(tiles)):
        result = result + (normalised(tiles[part], inverse, weights[part]),)
    return result


@triton.jit
def _step(
    job: Job,
    block: Block,
    index: tl.tensor,
    angles: Angles,
    turn: tl.tuple | None,
    ROLE: tl.constexpr,
    SHAPE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Do step `index` of the heads of "q", "k" or "v". `turn` is the cosines and sines of `angles`, if they are known.

    Every load comes before the first store, since the compiler may not move one past a store that could alias it.
    """
    HEADS: tl.constexpr = SHAPE.q_heads if ROLE == "q" else SHAPE.kv_heads
    HALVES: tl.constexpr = SHAPE.halves
    TURNS: tl.constexpr = ROLE != "v" and SHAPE.pairs > 0
    PARTS: tl.constexpr = SHAPE.parts if TURNS else SHAPE.halves
    HINT: tl.constexpr = PLAN.stream_hint
    COUNT: tl.constexpr = min(PLAN.heads, HEADS)
    source, target = job.source, job.target
    source_starts, readable = _row_starts(source, block, SHAPE)
    loaded: tl.tuple = ()
    halves: tl.tuple = ()
    for i in tl.static_range(COUNT):
        head = tl.cast(index * COUNT + i, tl.int64)
        starts = source_starts + head * source.head_stride
        live = readable if HEADS % COUNT == 0 else readable & (head < HEADS)
        loaded = loaded + (_load_parts(starts, source.step, live, PARTS, HINT),)
        if job.norm is not None:  # usually the loads above, which the compiler then makes once
            halves = halves + (_load_parts(starts, source.step, live, HALVES, HINT),)
    if job.norm is not None:
        weights = _load_parts(job.norm.weight, job.norm.step, readable, PARTS, "")
    if PLAN.fenced:
        tl.debug_barrier()
    # Slots and positions come last: a wait for them then overlaps the loads above, and cannot hold them up.
    target_starts, writable = _row_starts(target, block, SHAPE)
    if TURNS and turn is None:
        turn = cos_sin(angles, SHAPE.pairs)
    for i in tl.static_range(COUNT):
        head = tl.cast(index * COUNT + i, tl.int64)
        tiles = loaded[i]
        if job.norm is not None:
            tiles = _normed(tiles, halves[i], weights, job.norm.eps, SHAPE.head_size)
        if TURNS and turn is not None:
            tiles = _rotated(tiles, turn[0], turn[1], SHAPE.interleaved)
        live = writable if HEADS % COUNT == 0 else writable & (head < HEADS)
        _store_parts(target_starts + head * target.head_stride, target.step, live, tiles, job.scale, PARTS)


@triton.jit(
    do_not_specialize=[
        "positions", "position_stride", "slots", "slot_stride", "token_count", "table_length", "slot_count"
    ]
)  # fmt: skip
def rope_kernel(
    q_source: Heads,
    q_target: Heads,
    q_norm: Norm | None,
    k_source: Heads,
    k_target: Heads,
    k_norm: Norm | None,
    k_scale: tl.tensor | None,
    v_source: Heads,
    v_target: Heads,
    v_scale: tl.tensor | None,
    positions: tl.tensor,
    position_stride: tl.tensor,
    slots: tl.tensor | None,
    slot_stride: tl.tensor,
    table: Table | None,
    frequencies: tl.tensor | None,
    attention_factor: tl.tensor,
    token_count: tl.tensor,
    table_length: tl.tensor,
    slot_count: tl.tensor,
    SHAPE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program owns `PLAN.tokens` adjacent tokens: all their heads, or one step of the heads of Q, K or V.

    Programs that share tokens are adjacent, so the grid as a whole walks memory in order. The arguments of an absent K
    or V are None.
    """
    Q_STEPS: tl.constexpr = triton.cdiv(SHAPE.q_heads, PLAN.heads)
    K_STEPS: tl.constexpr = triton.cdiv(SHAPE.kv_heads, PLAN.heads)
    STEPS: tl.constexpr = 1 if PLAN.grid == "tokens" else Q_STEPS + K_STEPS * (2 if SHAPE.writes_cache else 1)
    tokens = (tl.program_id(0) // STEPS).to(tl.int64) * PLAN.tokens + tl.arange(0, PLAN.tokens)[:, None]
    live = tokens < token_count
    await_inputs()
    # Grouped only here, because Triton 3.6 can lose a stride of 1 within a kernel argument of nested tuples.
    q = Job(q_source, q_target, q_norm, None)
    k = Job(k_source, k_target, k_norm, k_scale)
    v = Job(v_source, v_target, None, v_scale)
    block = Block(tokens, live, slots, slot_stride, slot_count)
    angles = Angles(positions + tokens * position_stride, live, table, table_length, frequencies, attention_factor)
    if PLAN.grid == "tokens":
        turn = cos_sin(angles, SHAPE.pairs) if SHAPE.pairs > 0 else None
        if Q_STEPS > 0:
            for step in range(Q_STEPS):
                _step(q, block, step, angles, turn, "q", SHAPE, PLAN)
        if K_STEPS > 0:
            for step in range(K_STEPS):
                _step(k, block, step, angles, turn, "k", SHAPE, PLAN)
                if SHAPE.writes_cache:
                    _step(v, block, step, angles, turn, "v", SHAPE, PLAN)
    else:
        step = tl.program_id(0) % STEPS
        if step < Q_STEPS:
            if Q_STEPS > 0:
                _step(q, block, step, angles, None, "q", SHAPE, PLAN)
        elif K_STEPS > 0:
            if not SHAPE.writes_cache or step < Q_STEPS + K_STEPS:
                _step(k, block, step - Q_STEPS, angles, None, "k", SHAPE, PLAN)
            else:
                _step(v, block, step - Q_STEPS - K_STEPS, angles, None, "v", SHAPE, PLAN)
