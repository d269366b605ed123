"""The recurrence in Gluon, for long sequences. It owns only the movement of data, and gives the portable kernel's bits.

A long sequence leaves each warp alone on its scheduler, where nothing hides a load's latency. So a block of tokens
waits in shared memory while the next is on its way to registers. No instruction here is Hopper's own, which lets the
emulator run it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.ops.delta_net.records import (
    DECAY,
    FACTORS,
    OVERLAP,
    STEP_INDICES,
    STEP_INTEGERS,
    STRENGTH,
    Mixed,
    Rows,
    below,
    columns_of,
    is_slot,
    key_head_of,
    span_of,
)
from truetile.ops.delta_net.rule import RUN, STRANDS, Tile, advance, chains, load_state, store_state
from truetile.runtime.gluon import barrier, reinterpret
from truetile.runtime.primitives import await_inputs

_UNROLLED = gl.constexpr(4)  # tokens, so that one's loads and sums overlap the next one's arithmetic
_ROW = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class _Block(NamedTuple):
    """Some tokens' inputs, a row for each, in registers or in shared memory."""

    pairs: gl.tensor
    value: gl.tensor
    factors: gl.tensor


@gluon.constexpr_function
def _state_layout(warps: int, warp_columns: int, wave: int) -> gl.BlockedLayout:
    """A lane has one strand of adjacent columns."""
    lanes = wave // STRANDS.value
    return gl.BlockedLayout([1, 1, 1, warp_columns // lanes], [2, 2, 2, lanes], [1, 1, 1, warps], [3, 2, 1, 0])


@gluon.constexpr_function
def _along(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in reversed(range(4)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.constexpr_function
def _strand_layout(size: int, warps: int, wave: int) -> gl.DistributedLinearLayout:
    """A row of runs, of which a lane has all that are its strand's."""
    bits = [[2**bit] for bit in range(size.bit_length() - 1)]  # two within a run, then three for the strand
    unused = (wave // STRANDS.value).bit_length() - 1
    return gl.DistributedLinearLayout(
        bits[:2] + bits[5:], [[0]] * unused + bits[2:5], [[0]] * (warps.bit_length() - 1), [], [size]
    )


@gluon.constexpr_function
def _copy_layout(width: int, warps: int, wave: int) -> gl.BlockedLayout:
    lanes = min(width // 4, wave)
    return gl.BlockedLayout([1, 4], [wave // lanes, lanes], [warps, 1], [1, 0])


@gluon.jit(do_not_specialize=[*STEP_INTEGERS, "abreast"], do_not_specialize_on_alignment=STEP_INDICES)
def recur_staged(
    table: Rows,
    mixed: Mixed,
    recalled: gl.tensor,
    read_slots: gl.tensor,
    write_slots: gl.tensor,
    query_starts: gl.tensor,
    tokens: gl.tensor,
    sequences: gl.tensor,
    abreast: gl.tensor,
    slots: gl.tensor,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    WAVE: gl.constexpr,
) -> None:
    """One program holds some columns of one head's state in registers, through all of a sequence's tokens.

    Only `abreast` sequences run at once, so that the empty ones of a padded batch cost no programs.
    """
    PARTS: gl.constexpr = (LAYER.value_size + PLAN.columns - 1) // PLAN.columns
    PROGRAMS: gl.constexpr = PARTS * LAYER.value_heads
    LAYOUT: gl.constexpr = _state_layout(PLAN.warps, PLAN.warp_columns, WAVE)
    ROW: gl.constexpr = LAYER.value_heads * LAYER.value_size
    program = gl.program_id(0)
    head, first_column = program // PARTS % LAYER.value_heads, program % PARTS * PLAN.columns
    strands = 4 * gl.arange(0, 2, _along(0, LAYOUT))[:, None, None, None]
    strands += 2 * gl.arange(0, 2, _along(1, LAYOUT))[None, :, None, None]
    strands += gl.arange(0, 2, _along(2, LAYOUT))[None, None, :, None]
    columns = first_column + gl.arange(0, PLAN.columns, _along(3, LAYOUT))[None, None, None, :]
    tile = Tile(head, strands, columns, below(columns, LAYER.value_size, PLAN.columns))
    staged = _Block(
        gl.allocate_shared_memory(gl.float32, [PLAN.staged, 2 * LAYER.key_width], _ROW),
        gl.allocate_shared_memory(gl.float32, [PLAN.staged, PLAN.columns], _ROW),
        gl.allocate_shared_memory(gl.float32, [PLAN.staged, FACTORS], _ROW),
    )
    await_inputs()
    for sequence in range(program // PROGRAMS, sequences, abreast):
        start, end = span_of(query_starts, sequence, tokens)
        if start < end:
            coming, named = _fetch(mixed, write_slots, start, end, head, first_column, LAYER, PLAN, WAVE)
            state = load_state(table, gl.load(read_slots + sequence), slots, tile, LAYER)
            for first in range(start, end, PLAN.staged):
                for field in gl.static_range(len(staged)):
                    reinterpret(staged[field], gl.float32, coming[field].shape, _MATRIX).store(coming[field])
                barrier()  # or the compiler would put one within each loop below
                writes = gl.max(is_slot(named, slots).to(gl.int32), 0)
                coming, named = _fetch(
                    mixed, write_slots, first + PLAN.staged, end, head, first_column, LAYER, PLAN, WAVE
                )
                target = recalled + gl.cast(first, gl.int64) * ROW + head * LAYER.value_size + columns
                keyed = chains(state, _vectors(staged, 0, LAYER, PLAN, WAVE)[1])
                if (writes == 0) & (first + PLAN.staged <= end):
                    for turn in range(0, PLAN.staged, _UNROLLED):
                        for offset in gl.static_range(_UNROLLED):
                            state, keyed, result = _advance(state, keyed, staged, turn + offset, LAYER, PLAN, WAVE)
                            gl.store(target + offset * ROW, result, tile.inside)
                        target += _UNROLLED * ROW
                else:
                    for token in range(gl.minimum(end - first, PLAN.staged)):
                        slot = gl.load(write_slots + first + token)
                        state, keyed, result = _advance(state, keyed, staged, token, LAYER, PLAN, WAVE)
                        gl.store(target + token * ROW, result, tile.inside)
                        store_state(table, slot, slots, tile, state, LAYER)


@gluon.jit
def _fetch(
    mixed: Mixed,
    write_slots: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    head: gl.tensor,
    first_column: gl.tensor,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    WAVE: gl.constexpr,
) -> tuple[_Block, gl.tensor]:
    """The block that starts at a row, and its write slots. Every warp has all of those, and so asks no other."""
    PAIR: gl.constexpr = 2 * LAYER.key_width
    row, count = first.to(gl.int64), end - first
    place = row * LAYER.value_heads + head
    pairs = mixed.pairs + (row * LAYER.key_heads + key_head_of(head, LAYER)) * PAIR
    values = mixed.value + place * LAYER.value_size + first_column
    left = PLAN.columns if LAYER.value_size % PLAN.columns == 0 else LAYER.value_size - first_column
    block = _Block(
        _rows(pairs, count, PAIR, LAYER.key_heads * PAIR, PAIR, PLAN, WAVE),
        _rows(values, count, left, LAYER.value_heads * LAYER.value_size, PLAN.columns, PLAN, WAVE),
        _rows(mixed.factors + place * FACTORS, count, FACTORS, LAYER.value_heads * FACTORS, FACTORS, PLAN, WAVE),
    )
    rows = gl.arange(0, PLAN.staged, gl.BlockedLayout([1], [WAVE], [PLAN.warps], [0]))
    return block, gl.load(write_slots + first + rows, rows < count, -1)


@gluon.jit
def _rows(
    base: gl.tensor,
    count: gl.tensor,
    size: gl.tensor,
    STRIDE: gl.constexpr,
    WIDTH: gl.constexpr,
    PLAN: gl.constexpr,
    WAVE: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = _copy_layout(WIDTH, PLAN.warps, WAVE)
    rows = gl.arange(0, PLAN.staged, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(base + (rows * STRIDE + columns), (rows < count) & (columns < size))


@gluon.jit
def _vectors(
    staged: _Block, token: gl.tensor, LAYER: gl.constexpr, PLAN: gl.constexpr, WAVE: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """A token's query and key, link by link. One that is not used is not loaded."""
    LAYOUT: gl.constexpr = _state_layout(PLAN.warps, PLAN.warp_columns, WAVE)
    LINKS: gl.constexpr = LAYER.links
    pair = staged.pairs.index(token).load(_strand_layout(2 * LAYER.key_width, PLAN.warps, WAVE))
    pair = gl.permute(gl.reshape(pair, (2 * LINKS // RUN, STRANDS, RUN)), (1, 0, 2))
    links = columns_of(gl.reshape(pair, (STRANDS, 2 * LINKS)))
    query: gl.tuple = ()
    key: gl.tuple = ()
    for link in gl.static_range(LINKS):
        query += (_spread(links[link], (2, 2, 2, 1), LAYOUT),)
        key += (_spread(links[LINKS + link], (2, 2, 2, 1), LAYOUT),)
    return query, key


@gluon.jit
def _advance(
    state: gl.tuple,
    keyed: gl.tensor,
    staged: _Block,
    token: gl.tensor,
    LAYER: gl.constexpr,
    PLAN: gl.constexpr,
    WAVE: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """A step begins with the sum across lanes, which other work can overlap, and ends with the next key's chains."""
    LAYOUT: gl.constexpr = _state_layout(PLAN.warps, PLAN.warp_columns, WAVE)
    query, key = _vectors(staged, token, LAYER, PLAN, WAVE)
    next_key = _vectors(staged, (token + 1) & (PLAN.staged - 1), LAYER, PLAN, WAVE)[1]
    value = staged.value.index(token).load(_along(3, LAYOUT))[None, None, None, :]
    factors = staged.factors.index(token).load(gl.BlockedLayout([FACTORS], [WAVE], [PLAN.warps], [0]))
    factors = columns_of(gl.reshape(factors, (1, FACTORS)))
    decay, strength = _spread(factors[DECAY], (1, 1, 1, 1), LAYOUT), _spread(factors[STRENGTH], (1, 1, 1, 1), LAYOUT)
    overlap = _spread(factors[OVERLAP], (1, 1, 1, 1), LAYOUT)
    state, result = advance(state, query, key, keyed, value, decay, strength, overlap)
    return state, chains(state, next_key), result


@gluon.jit
def _spread(values: gl.tensor, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.reshape(values, SHAPE), LAYOUT, assert_trivial=True)
