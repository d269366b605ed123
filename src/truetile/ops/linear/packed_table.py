"""The 16-bit tiles for packed weights.

A warp decodes 16 columns of its own, straight into the matrix instruction's operand, and so a tile has a warp for each
16 columns. Every row tile decodes its weights again, which makes long row tiles worth more than with dense weights.
"""

from collections.abc import Iterator
from dataclasses import replace

from truetile.arch import Family
from truetile.ops.linear.tiles import PACKED_STEP, MatmulPlan, Scheduled, Streamed

_ANY = float("inf")

# (row tile, column tile, depth step, warps, stages), from narrowest to widest: for few rows, and then for many.
_RDNA = (
    ((16, 16, 128, 1, 2), (16, 32, 128, 2, 2), (16, 64, 128, 4, 2), (16, 128, 128, 8, 2)),
    ((32, 64, 64, 4, 2), (64, 64, 64, 4, 2), (64, 128, 64, 8, 2)),
)
TILES = {
    Family.CDNA: (
        ((16, 16, 128, 1, 2), (16, 32, 128, 2, 2), (16, 64, 128, 4, 2), (16, 128, 128, 8, 2)),
        ((32, 64, 128, 4, 2), (64, 64, 128, 4, 2), (128, 64, 128, 4, 2), (128, 128, 128, 8, 2)),
    ),
    Family.RDNA: _RDNA,
    Family.GFX125: _RDNA,
    Family.AMPERE: (
        ((16, 16, 128, 1, 4), (16, 32, 128, 2, 4), (16, 64, 128, 4, 4), (16, 128, 128, 8, 4)),
        ((32, 64, 128, 4, 3), (64, 64, 128, 4, 3), (64, 128, 128, 8, 3)),
    ),
}


def _tile(rows: int, columns: int, depth: int, stages: int, prefetch_mib: int = 0) -> MatmulPlan:
    return MatmulPlan(
        row_tile=rows,
        column_tile=columns,
        depth_tile=depth,
        warps=columns // 16,
        stages=stages,
        copy_engine=rows >= 64,
        prefetch_mib=prefetch_mib,
    )


# By the most rows that they suit, from narrowest to widest.
HOPPER = {
    16: (_tile(16, 16, 128, 5, 16), _tile(16, 32, 128, 5, 16), _tile(16, 64, 128, 4, 16), _tile(16, 128, 128, 4, 16)),
    _ANY: (_tile(64, 64, 128, 3, 16), _tile(128, 64, 128, 3), _tile(128, 128, 128, 3)),
}
HOPPER_SEARCH = (  # for few rows
    _tile(16, 32, 256, 4, 16),
    _tile(16, 64, 128, 6),
    replace(_tile(16, 64, 128, 4, 16), warps=2),  # mma.sync, where Triton waits for each wgmma in turn
)
SCHEDULED = tuple(
    Scheduled(row_tile=rows, column_tile=128, depth_tile=PACKED_STEP, warps=4, stages=stages, persistent=True)
    for rows, stages in ((64, 8), (128, 6), (256, 3))
)


def streamed(rows: int, split: bool) -> Iterator[Streamed]:
    def tile(row_tile: int, columns: int, lookahead: int, overlaps: bool = True) -> Streamed:
        return Streamed(
            row_tile=row_tile,
            column_tile=columns,
            depth_tile=PACKED_STEP,
            warps=columns // 16,
            stages=3 if row_tile <= 32 else 2,
            split=split,
            lookahead=lookahead,
            overlaps=overlaps,
        )

    tall = min(max(rows, 8), 64)
    for overlaps in (True, False):
        yield from (tile(tall, 64, lookahead, overlaps) for lookahead in ((8, 0, 4, 16) if tall <= 16 else (8,)))
        yield tile(tall, 128, 8, overlaps)
        if tall == 64:
            yield from (tile(32, columns, 8, overlaps) for columns in (64, 128))
