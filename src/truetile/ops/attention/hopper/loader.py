"""The two warps that draw items and have the copy engine fetch their queries, keys and values."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from truetile.ops.attention.arguments import Sizes, revealed
from truetile.ops.attention.hopper.channels import (
    COLUMNS,
    NO_MORE,
    ROWS,
    Channels,
    Ring,
    receive,
    swizzled,
    tiles_until,
    write_word,
)
from truetile.ops.attention.items import Item, item_count, locate
from truetile.runtime.barriers import signal, wait
from truetile.runtime.gluon import async_load, reinterpret

_NOWHERE = gl.constexpr(-1)  # a copy from outside a tensor reads no memory and gives zeros


@gluon.jit
def load_keys(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    page_table: gl.tensor,
    work: gl.tensor,
    counter: gl.tensor,
    channels: Channels,
    disguised: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """It draws an item only once the last one's keys are all asked for, so that no program hoards long items."""
    sizes = revealed(disguised)
    items, index = item_count(work, sizes, TRAITS, PLAN), gl.program_id(0)
    nth_item, nth_tile = gl.to_tensor(0), gl.to_tensor(0)
    while index < items:
        _announce(channels.items, nth_item, index)
        item = locate(index, work, sizes, TRAITS, PLAN)
        pages = _pages(page_table, item, item.begin, sizes, TRAITS)
        for tile in range(tiles_until(item, item.end, TRAITS)):
            start = item.begin + tile * TRAITS.numerics.key_tile
            next_pages = _pages(page_table, item, start + TRAITS.numerics.key_tile, sizes, TRAITS)
            _fetch_tile(k, channels.k, channels.k.full, nth_tile, pages, item, start, TRAITS.copied_head, TRAITS)
            if tile == 0:
                _fetch_queries(q, channels.q, nth_item, item, sizes, TRAITS, PLAN)
            pages, nth_tile = next_pages, nth_tile + 1
        index, nth_item = _draw(counter, items), nth_item + 1
    _announce(channels.items, nth_item, NO_MORE)


@gluon.jit
def load_values(
    v: tma.tensor_descriptor,
    page_table: gl.tensor,
    work: gl.tensor,
    channels: Channels,
    disguised: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Values have a warp of their own, because with small pages one warp cannot issue all the copies in time."""
    sizes = revealed(disguised)
    nth_item, nth_tile = gl.to_tensor(0), gl.to_tensor(0)
    index = receive(channels.items, nth_item)
    while index != NO_MORE:
        signal(channels.items.free, nth_item)
        item = locate(index, work, sizes, TRAITS, PLAN)
        pages = _pages(page_table, item, item.begin, sizes, TRAITS)
        for tile in range(tiles_until(item, item.end, TRAITS)):
            start = item.begin + tile * TRAITS.numerics.key_tile
            next_pages = _pages(page_table, item, start + TRAITS.numerics.key_tile, sizes, TRAITS)
            _fetch_tile(v, channels.v, channels.v_loaded, nth_tile, pages, item, start, TRAITS.copied_value, TRAITS)
            pages, nth_tile = next_pages, nth_tile + 1
        nth_item += 1
        index = receive(channels.items, nth_item)


@gluon.jit
def _announce(items: Ring, nth: gl.tensor, index: gl.tensor) -> None:
    write_word(items.slots, wait(items.free, nth, True), index)
    signal(items.full, nth)


@gluon.jit
def _draw(counter: gl.tensor, items: gl.tensor) -> gl.tensor:
    """The next item that no program has taken. Each item ends in one draw, so the last draw is known, and resets."""
    index = items
    if items > gl.num_programs(0):
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, drawn == items - 1)
        index = gl.num_programs(0) + drawn
    return index


@gluon.jit
def _pages(page_table: gl.tensor, item: Item, start: gl.tensor, sizes: Sizes, TRAITS: gl.constexpr) -> gl.tensor:
    """Where on the batch axis each run of a tile's keys lies: one lane for each run."""
    run = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    if TRAITS.paged:
        key = start + run * TRAITS.copied_keys
        pointers = page_table + item.sequence.to(gl.int64) * sizes.table_row
        pointers += (key // TRAITS.page_size if TRAITS.page_size else key * 0) * sizes.table_column
        live = (key < item.end) & (run < TRAITS.numerics.key_tile // TRAITS.copied_keys)
        pages = gl.load(pointers, live, _NOWHERE)
        if pages.dtype == gl.int64:
            pages = gl.where((pages >= 0) & (pages < sizes.pages), pages, _NOWHERE).to(gl.int32)
    else:
        pages = run * 0
    return pages


@gluon.jit
def _boxes(ring: Ring, descriptor: tma.tensor_descriptor) -> Any:
    """A ring's slots as the copy engine's boxes. A swizzled tile is stored in whole blocks of COLUMNS."""
    BOX: gl.constexpr = descriptor.block_shape
    COUNT: gl.constexpr = ring.slots.numel // descriptor.block_type.numel
    return reinterpret(ring.slots, descriptor.dtype, [COUNT, BOX[0], BOX[1], BOX[2], BOX[3]], swizzled(4))


@gluon.jit
def _fetch_tile(
    descriptor: tma.tensor_descriptor,
    ring: Ring,
    arrival: gl.shared_memory_descriptor,
    nth: gl.tensor,
    pages: gl.tensor,
    item: Item,
    start: gl.tensor,
    WIDTH: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:
    RUNS: gl.constexpr = TRAITS.numerics.key_tile // TRAITS.copied_keys
    BLOCKS: gl.constexpr = WIDTH // COLUMNS
    boxes, slot = _boxes(ring, descriptor), wait(ring.free, nth, True)
    mbarrier.expect(arrival.index(slot), RUNS * BLOCKS * descriptor.block_type.nbytes)
    for run in gl.static_range(RUNS):
        batch, token = item.sequence * 0 if TRAITS.ragged_keys else item.sequence, item.first_key + start
        if TRAITS.paged:
            batch = gl.sum(gl.where(gl.arange(0, 32, pages.type.layout) == run, pages, 0), 0)
            if TRAITS.page_size:
                token = (start + run * TRAITS.copied_keys) % TRAITS.page_size
        for block in gl.static_range(BLOCKS):
            box = boxes.index((slot * BLOCKS + block) * RUNS + run)
            async_load(descriptor, [batch, token, item.kv_head, block * COLUMNS], arrival.index(slot), box)


@gluon.jit
def _fetch_queries(
    descriptor: tma.tensor_descriptor,
    rings: gl.tuple,
    nth: gl.tensor,
    item: Item,
    sizes: Sizes,
    TRAITS: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    BLOCKS: gl.constexpr = TRAITS.copied_head // COLUMNS
    head = item.kv_head * sizes.group + item.first_member
    for group in gl.static_range(len(rings)):
        ring, first = rings[group], group * (ROWS // PLAN.pack)
        batch = gl.where(first < item.queries, item.sequence * 0 if TRAITS.ragged_queries else item.sequence, _NOWHERE)
        boxes, slot = _boxes(ring, descriptor), wait(ring.free, nth, True)
        mbarrier.expect(ring.full.index(slot), BLOCKS * descriptor.block_type.nbytes)
        for block in gl.static_range(BLOCKS):
            place = [batch, item.first_query + first, head, block * COLUMNS]
            async_load(descriptor, place, ring.full.index(slot), boxes.index(slot * BLOCKS + block))
