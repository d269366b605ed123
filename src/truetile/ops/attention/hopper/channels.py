"""The shared memory and barriers through which a program's warps hand work to each other.

Each buffer is a ring. Its writer waits for `free`, fills a slot and signals `full`, and its readers do the reverse.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.ops.attention.arguments import Sizes
from truetile.ops.attention.hopper.plan import WARPGROUP_ROWS
from truetile.ops.attention.items import Item
from truetile.ops.attention.records import COPY_COLUMNS
from truetile.runtime.barriers import new_barriers, wait

ROWS = gl.constexpr(WARPGROUP_ROWS)
COLUMNS = gl.constexpr(COPY_COLUMNS)
NO_MORE = gl.constexpr(-1)
_ITEMS_AHEAD = gl.constexpr(4)


class Ring(NamedTuple):
    slots: Any
    full: Any
    free: Any


class Channels(NamedTuple):
    items: Ring  # each slot is an item's index
    spoilt: Any  # beside each item, its first key whose value is not finite
    q: Any  # one ring for each warpgroup
    k: Ring
    v: Ring
    v_loaded: Any  # full, but not yet scrubbed
    turns: Any  # one barrier for each warpgroup, if they take turns


@gluon.constexpr_function
def swizzled(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 16, rank)


@gluon.constexpr_function
def scrubs(traits: Any) -> bool:
    """Whether a loaded tile can hold values that some row must not see."""
    return traits.right or traits.listed


@gluon.constexpr_function
def head_block(traits: Any) -> int:
    """Q and K are held in blocks of this many columns, because a buffer's width must be a power of two."""
    return traits.head_width if traits.head_width == traits.copied_head else COPY_COLUMNS


@gluon.jit
def _tiles(
    DTYPE: gl.constexpr,
    DEPTH: gl.constexpr,
    BLOCKS: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    slots = gl.allocate_shared_memory(DTYPE, [DEPTH * BLOCKS, HEIGHT, WIDTH], swizzled(2))
    return Ring(slots, new_barriers(DEPTH, 1), new_barriers(DEPTH, READERS))


@gluon.jit
def _words() -> Any:
    return gl.allocate_shared_memory(gl.int32, [_ITEMS_AHEAD, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def allocate(DTYPE: gl.constexpr, TRAITS: gl.constexpr, PLAN: gl.constexpr) -> Channels:
    TILE: gl.constexpr = TRAITS.numerics.key_tile
    WIDTH: gl.constexpr = head_block(TRAITS)
    BLOCKS: gl.constexpr = TRAITS.copied_head // WIDTH
    GROUPS: gl.constexpr = PLAN.warpgroups
    queries = [_tiles(DTYPE, 1, BLOCKS, ROWS, WIDTH, 1) for _ in (0, 1, 2)[:GROUPS]]
    keys = _tiles(DTYPE, PLAN.stages, BLOCKS, TILE, WIDTH, GROUPS)
    values = _tiles(DTYPE, PLAN.stages, 1, TILE, TRAITS.copied_value, GROUPS)
    items = Ring(_words(), new_barriers(_ITEMS_AHEAD, 1), new_barriers(_ITEMS_AHEAD, GROUPS + 1 + scrubs(TRAITS)))
    loaded = new_barriers(PLAN.stages, 1) if scrubs(TRAITS) else values.full
    # Nothing would keep an unused barrier's memory, and the chip may write its state back over whatever took its place.
    turns = [new_barriers(1, 1) for _ in (0, 1, 2)[:GROUPS]] if PLAN.turns else ()
    return Channels(items, _words(), queries, keys, values, loaded, turns)


@gluon.constexpr_function
def _one_word(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def write_word(words: gl.shared_memory_descriptor, slot: gl.tensor, value: gl.tensor) -> None:
    """Each thread has a word of its own. Only the first is read, and its thread is the one that signals."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    words.index(slot).slice(0, THREADS).store(gl.full((THREADS,), value, gl.int32, _one_word(gl.num_warps())))


@gluon.jit
def read_word(words: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.tensor:
    return words.index(slot).slice(0, 1).load(_one_word(gl.num_warps())).item()


@gluon.jit
def receive(items: Ring, nth: gl.tensor) -> gl.tensor:
    return read_word(items.slots, wait(items.full, nth))


@gluon.jit
def tiles_until(item: Item, end: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """An item without keys gets one tile, wholly hidden, which spares every warp a special case."""
    return gl.maximum(gl.cdiv(end - item.begin, TRAITS.numerics.key_tile), 1)


@gluon.jit
def seen_until(position: gl.tensor, item: Item, sizes: Sizes, TRAITS: gl.constexpr) -> gl.tensor:
    """The end of the item's keys that a query at this position sees."""
    return gl.minimum(position + sizes.right + 1, item.end) if TRAITS.right else item.end
