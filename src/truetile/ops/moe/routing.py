"""The kernels around the experts' products: choosing experts, listing their tiles, and combining their results.

A pair is one slot of one token, numbered token * slots + slot.
"""

import triton
import triton.language as tl

from truetile.runtime.primitives import await_inputs, halve_to

_LEAST, _MOST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["tokens"])
def choose_experts(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns `PLAN.rows` tokens' logits, and fills their slots from the highest logit down."""
    token = tl.program_id(0).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    expert = tl.arange(0, PLAN.columns)[None, :]
    inside = (token < tokens) & (expert < EXPERTS)
    await_inputs(BRIEF=True)
    given = tl.load(logits + token * EXPERTS + expert, inside, float("-inf"))
    # Integers in the order of the logits, with NaN on top, so that even a row of NaN picks distinct, real experts.
    bits = given.to(tl.int32, bitcast=True)
    keys = tl.where(given != given, _MOST, tl.where(bits < 0, -(bits & _MOST), bits))
    slots = tl.full(keys.shape, -1, tl.int32)
    for slot in range(SLOTS):
        best = tl.max(keys, 1, keep_dims=True)
        taken = expert == tl.min(tl.where(keys == best, expert, PLAN.columns), 1, keep_dims=True)
        keys, slots = tl.where(taken, _LEAST, keys), tl.where(taken, slot, slots)

    if SOFTMAX:
        scores = tl.exp(given - tl.max(given, 1, keep_dims=True))
    else:
        scores = 1.0 / (1.0 + tl.exp(-given))
    if RENORMALIZE:
        scores = tl.where(slots >= 0, scores, 0.0)
    if SOFTMAX or RENORMALIZE:
        scores /= halve_to(scores, 1) + 1e-20  # every sigmoid may underflow
    pair, chosen = token * SLOTS + slots, inside & (slots >= 0)
    tl.store(ids + pair, tl.broadcast_to(expert, pair.shape), chosen)
    tl.store(weights + pair, scores, chosen)


@triton.jit(do_not_specialize=["pairs", "tiles", "row_tile"])
def list_tiles(
    ids: tl.tensor,
    order: tl.tensor,
    tile_list: tl.tensor,
    pairs: int,
    tiles: int,
    row_tile: int,
    CHUNK: tl.constexpr,
) -> None:
    """A program owns one expert: its run of `order`, which sorts the pairs by expert, and its entries in the tile list.

    An entry is (expert, first, end, unused), and its rows are `order[first:end]`. Every entry is written, and those
    that no expert needs have no rows.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, CHUNK)
    await_inputs(BRIEF=True)
    lower = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, pairs, CHUNK):
        chosen = tl.load(ids + start + lanes, start + lanes < pairs, -1)
        lower += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(lower)
    end = first
    for start in range(0, pairs, CHUNK):
        mine = (tl.load(ids + start + lanes, start + lanes < pairs, -1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, start + lanes, mine != 0)
        end += tl.sum(mine)

    first_tile = _most_tiles(first, expert, row_tile)
    end_tile = tl.where(expert == tl.num_programs(0) - 1, tiles, _most_tiles(end, expert + 1, row_tile))
    field = lanes % 4
    for start in range(first_tile, end_tile, CHUNK // 4):
        tile = start + lanes // 4
        top = tl.minimum(first + (tile - first_tile).to(tl.int64) * row_tile, end).to(tl.int32)
        entry = tl.where(field == 0, expert, tl.where(field == 1, top, tl.minimum(top + row_tile, end)))
        tl.store(tile_list + tile * 4 + field, entry, tile < end_tile)


@triton.jit
def _most_tiles(pairs: tl.tensor, experts: tl.tensor, row_tile: tl.tensor) -> tl.tensor:
    """As `Grouping.tiles`. Each further expert raises this by at least its own tiles, so programs need not confer."""
    return tl.minimum(pairs, pairs // row_tile + experts)


@triton.jit(do_not_specialize=["tokens"])
def combine_slots(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    out: tl.tensor,
    tokens: int,
    experts: int,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns one tile of the output: an fp32 chain over the slots in order, and then the shared expert."""
    ACROSS: tl.constexpr = (HIDDEN + PLAN.columns - 1) // PLAN.columns
    token = (tl.program_id(0) // ACROSS).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)
    column = tl.program_id(0) % ACROSS * PLAN.columns + tl.arange(0, PLAN.columns)[None, :]
    inside = (token < tokens)[:, None] & (column < HIDDEN)
    await_inputs()
    total = tl.full(inside.shape, 0.0, tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        expert = tl.load(ids + pair, token < tokens, -1)[:, None]
        weight = tl.load(weights + pair, token < tokens, 0.0).to(tl.float32)[:, None]
        # A row that no expert wrote is loaded and dropped, so that no load waits for another.
        result = tl.load(results + pair[:, None] * HIDDEN + column, inside, 0.0).to(tl.float32)
        total = tl.where((expert >= 0) & (expert < experts), tl.fma(result, weight, total), total)
    if shared is not None:
        total += tl.load(shared + token[:, None] * HIDDEN + column, inside, 0.0).to(tl.float32)
    tl.store(out + token[:, None] * HIDDEN + column, total.to(out.dtype.element_ty), inside)
