"""Slabs for Gluon kernels: a thread loads its words straight into registers, and decodes them where they are."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.formats.expansion import expand, field_count, field_of
from truetile.formats.language import prefetch_bytes
from truetile.formats.slabs import BAND_ROWS, SLAB_DEPTH


@gluon.constexpr_function
def _word_layout(columns: int, words: int, warps: int) -> Any:
    """[column, lane, word], held as the matrix instruction holds its A operand when the warps lie along the columns."""

    def steps(first: int, end: int) -> list[int]:
        return [1 << bit for bit in range(first.bit_length() - 1, end.bit_length() - 1)]

    registers = [[0, 0, step] for step in steps(1, words)] + [[step, 0, 0] for step in [8, *steps(16 * warps, columns)]]
    lanes = [[0, 1, 0], [0, 2, 0], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    bands = [[step, 0, 0] for step in steps(16, 16 * warps)]
    return gl.DistributedLinearLayout(registers, lanes, bands, [], [columns, 4, words])


@gluon.jit
def fetch(
    stored: gl.tuple,
    first: gl.tensor,
    columns: gl.tensor,
    slab: gl.tensor,
    COLUMNS: gl.constexpr,
    DECODER: gl.constexpr,
) -> gl.tuple:
    """The words of one slab, which must exist, for the columns from `first` on, which starts a band.

    Bands past `columns` repeat the last one, so that no load needs a mask.
    """
    words = ()
    for index in gl.static_range(field_count(DECODER)):
        words += (_fetch_field(stored, first, columns, slab, COLUMNS, index, DECODER),)  # type: ignore[assignment]
    return words


@gluon.constexpr_function
def _distances(decoder: Any, index: int) -> tuple[int, int, int]:
    """In words: to a field in slab 0, from an even slab to the one after it, and from an even slab to the next such."""
    layout = decoder.layout
    field, start, record = layout.fields[index], layout.offsets[index], layout.offsets[-1]
    if layout.record_depth == SLAB_DEPTH:
        return start, record, 2 * record
    assert layout.record_depth == 2 * SLAB_DEPTH
    return start, BAND_ROWS * field.row_words if field.run_depth == SLAB_DEPTH else 0, record


@gluon.jit
def _fetch_field(
    stored: gl.tuple,
    first: gl.tensor,
    columns: gl.tensor,
    slab: gl.tensor,
    COLUMNS: gl.constexpr,
    INDEX: gl.constexpr,
    DECODER: gl.constexpr,
) -> gl.tensor:
    """The terms are kept apart so that a thread holds one address for each field, and the rest are constants."""
    FIELD: gl.constexpr = field_of(DECODER, INDEX)
    LAYOUT: gl.constexpr = _word_layout(COLUMNS, FIELD.run_words, gl.num_warps())
    DISTANCES: gl.constexpr = _distances(DECODER, INDEX)
    down = gl.arange(0, COLUMNS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    lane = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    word = gl.arange(0, FIELD.run_words, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    bands = gl.minimum((first >> 4) + (down >> 4), (columns - 1) >> 4)
    own = (down & 7) * FIELD.row_words + lane * (FIELD.run_words if FIELD.lanes == 4 else 0)
    pointers = stored.words + bands.to(gl.int64) * stored.band_stride + own
    count = gl.to_tensor(slab).to(gl.uint32)
    pointers += (count >> 1).to(gl.int64) * DISTANCES[2]
    pointers += (count & 1).to(gl.int32) * DISTANCES[1]
    return gl.load(pointers + (DISTANCES[0] + (down & 8) * FIELD.row_words + word))


@gluon.constexpr_function
def _slab_words(decoder: Any) -> int:
    """A band's mean words a slab. Where a record is longer, a prefetch by slabs is a little early or late."""
    return decoder.layout.offsets[-1] * SLAB_DEPTH // decoder.layout.record_depth


@gluon.jit
def prefetch(
    stored: gl.tuple, first: gl.tensor, columns: gl.tensor, slab: gl.tensor, count: gl.tensor, DECODER: gl.constexpr
) -> None:
    """Ask L2 for `count` slabs from `slab` on. One thread of each warp asks for the warp's band."""
    WORDS: gl.constexpr = _slab_words(DECODER)
    threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    bands = (first.to(gl.int64) >> 4) + threads // 32
    sizes = gl.where((threads % 32 == 0) & (bands * 16 < columns), count * (4 * WORDS), 0)
    prefetch_bytes(stored.words + bands * stored.band_stride + slab * WORDS, sizes)


@gluon.jit
def decode(words: gl.tuple, LAYOUT: gl.constexpr, DECODER: gl.constexpr) -> gl.tensor:
    """What `fetch` gave, as the [columns, 128] A operand of LAYOUT."""
    weights = gl.permute(expand(words, 16, DECODER), (0, 2, 1, 3))
    return gl.convert_layout(gl.reshape(weights, (weights.shape[0], 128)), LAYOUT, assert_trivial=True)
