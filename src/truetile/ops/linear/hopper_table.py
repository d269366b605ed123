"""The 16-bit tiles that are tried on Hopper, and the table that picks one.

A dense product is one chain over the depth, so few rows get their parallelism from narrow column tiles and their
bandwidth from a deep pipeline. Under 113 KiB of shared memory, a program can start beside the last kernel's.
"""

from collections.abc import Callable
from typing import NamedTuple

from truetile.ops.linear.tiles import MatmulPlan, Problem
from truetile.planning import Evidence

EVIDENCE = Evidence.MEASURED

# How tiles move. Each includes the one before it.
_POINTERS, _TMA, _TMA_OUT, _PERSISTENT = range(4)


def _tile(
    rows: int, columns: int, depth: int, warps: int, stages: int, moves: int, prefetch_mib: int = 0
) -> MatmulPlan:
    return MatmulPlan(
        row_tile=rows,
        column_tile=columns,
        depth_tile=depth,
        warps=warps,
        stages=stages,
        copy_engine=moves >= _TMA,
        copy_out=moves >= _TMA_OUT,
        persistent=moves >= _PERSISTENT,
        prefetch_mib=prefetch_mib,
    )


class Choice(NamedTuple):
    most_rows: float
    least_fill: float  # tiles for each compute unit
    plan: MatmulPlan
    why: str
    suits: Callable[[Problem], bool] = lambda problem: True


def _unpaired(problem: Problem) -> bool:
    return not problem.paired


def _unsegmented(problem: Problem) -> bool:
    """The total that segments are folded into would halve a tile of four warps."""
    return problem.segment_depth == 0


def _short(problem: Problem) -> bool:
    return problem.short


def _short_by_vectors(problem: Problem) -> bool:
    return problem.short and problem.vectorised


_ANY = float("inf")

# Among the rows with the tightest bound that admits the problem, the first that suits it and fills the chip wins.
RULE = (
    Choice(16, 2.5, _tile(16, 32, 256, 2, 4, _POINTERS, 8), "few rows stream the weights, several programs to a unit"),
    Choice(16, 1.01, _tile(16, 32, 256, 2, 4, _POINTERS, 8), "two or three programs share a unit", _unpaired),
    Choice(16, 0.9, _tile(16, 32, 256, 2, 6, _POINTERS, 8), "so few programs each need a deep pipeline"),
    Choice(16, 0.5, _tile(16, 32, 256, 4, 6, _POINTERS, 8), "with units idle, each program loads with four warps"),
    Choice(16, 0.0, _tile(16, 16, 512, 2, 4, _POINTERS, 8), "few columns take the narrowest tile, with two warps"),
    Choice(32, 0.7, _tile(32, 64, 64, 4, 4, _TMA), "one row tile reads each weight once"),
    Choice(32, 0.25, _tile(32, 64, 256, 4, 4, _TMA), "a unit's only program takes long steps"),
    Choice(32, 0.0, _tile(32, 32, 256, 4, 4, _TMA, 8), "few columns need narrow tiles to fill the chip"),
    Choice(64, 1.01, _tile(64, 64, 64, 4, 4, _TMA), "one row tile reads each weight once"),
    Choice(64, 0.51, _tile(64, 64, 128, 4, 6, _TMA, 8), "a unit's only program needs a deep pipeline"),
    Choice(64, 0.25, _tile(32, 64, 256, 4, 4, _TMA), "two row tiles that overlap copy no missing rows", _short),
    Choice(64, 0.25, _tile(64, 64, 128, 4, 6, _TMA, 8), "a unit's only program needs a deep pipeline"),
    Choice(64, 0.0, _tile(64, 32, 256, 4, 4, _TMA, 8), "few columns need narrow tiles to fill the chip"),
    Choice(_ANY, 2.5, _tile(256, 128, 64, 8, 4, _PERSISTENT), "the largest tile loads the least for each product"),
    Choice(_ANY, 1.4, _tile(128, 128, 64, 4, 5, _PERSISTENT), "over waves, loads can hide the epilogue", _unsegmented),
    Choice(_ANY, 1.01, _tile(128, 128, 64, 8, 5, _TMA_OUT), "the largest tile that fills the chip"),
    Choice(_ANY, 0.51, _tile(128, 128, 64, 8, 5, _POINTERS), "pointers skip the missing rows", _short_by_vectors),
    Choice(_ANY, 0.51, _tile(128, 128, 64, 8, 5, _TMA_OUT), "smaller tiles would need a second round"),
    Choice(_ANY, 0.51, _tile(64, 128, 128, 8, 4, _TMA), "two row tiles that overlap copy no missing rows", _short),
    Choice(_ANY, 0.51, _tile(128, 64, 128, 4, 4, _TMA), "smaller tiles would need a second round"),
    Choice(_ANY, 0.0, _tile(64, 64, 128, 4, 6, _TMA, 8), "a small product needs small tiles to fill the chip"),
)

# By the most rows that they suit. The rule's tiles for those rows are candidates too.
SEARCH = {
    16: (
        _tile(16, 16, 256, 1, 6, _POINTERS),
        _tile(16, 16, 256, 1, 6, _POINTERS, 8),
        _tile(16, 16, 512, 1, 4, _TMA, 8),
        _tile(16, 32, 128, 2, 8, _POINTERS, 8),
        _tile(16, 32, 256, 2, 6, _POINTERS),
        _tile(16, 32, 256, 2, 6, _POINTERS, 16),
        _tile(16, 32, 256, 2, 6, _TMA, 8),
        _tile(16, 32, 512, 2, 3, _TMA, 8),
        _tile(16, 32, 512, 2, 5, _TMA, 8),
        _tile(16, 64, 128, 4, 3, _TMA),
        _tile(16, 64, 128, 4, 5, _POINTERS, 8),
        _tile(16, 64, 128, 4, 5, _TMA),
        _tile(16, 64, 256, 4, 5, _POINTERS, 8),
        _tile(16, 64, 256, 4, 5, _TMA, 8),
        _tile(16, 128, 128, 4, 3, _TMA, 8),
    ),
    64: (
        _tile(16, 64, 128, 4, 5, _TMA, 8),
        _tile(32, 32, 256, 4, 4, _POINTERS, 8),
        _tile(32, 64, 128, 4, 4, _TMA, 8),
        _tile(32, 64, 128, 4, 8, _TMA),
        _tile(32, 64, 128, 4, 8, _POINTERS, 8),
        _tile(32, 64, 256, 4, 4, _TMA),
        _tile(64, 32, 128, 4, 5, _POINTERS, 8),
        _tile(64, 64, 128, 4, 3, _TMA, 8),
        _tile(64, 64, 128, 4, 6, _TMA, 8),
        _tile(64, 64, 64, 4, 6, _TMA, 8),
        _tile(64, 64, 64, 4, 6, _POINTERS),
        _tile(64, 128, 64, 4, 4, _TMA),
        _tile(64, 128, 128, 8, 4, _TMA, 8),
    ),
    256: (
        _tile(32, 64, 256, 4, 4, _TMA, 8),
        _tile(64, 64, 64, 4, 6, _TMA),
        _tile(64, 64, 128, 4, 5, _TMA),
        _tile(64, 128, 128, 8, 4, _TMA),
        _tile(128, 64, 64, 4, 4, _TMA),
        _tile(128, 64, 64, 4, 8, _TMA, 8),
        _tile(128, 64, 64, 4, 4, _POINTERS),
        _tile(128, 128, 64, 8, 3, _TMA_OUT),
        _tile(128, 128, 64, 8, 5, _POINTERS),
        _tile(128, 128, 64, 8, 6, _PERSISTENT),
        _tile(128, 256, 64, 8, 4, _TMA_OUT),
        _tile(256, 64, 64, 4, 5, _TMA_OUT),
    ),
    _ANY: (
        _tile(64, 64, 128, 4, 5, _TMA),
        _tile(128, 64, 64, 4, 4, _TMA),
        _tile(128, 128, 64, 4, 3, _TMA_OUT),
        _tile(128, 128, 64, 8, 3, _TMA_OUT),
        _tile(128, 128, 64, 8, 4, _POINTERS),
        _tile(128, 128, 64, 8, 6, _PERSISTENT),
        _tile(128, 128, 128, 8, 3, _TMA_OUT),
        _tile(128, 256, 64, 8, 4, _TMA_OUT),
        _tile(128, 256, 64, 8, 4, _PERSISTENT),
        _tile(256, 64, 64, 4, 5, _TMA_OUT),
        _tile(256, 128, 64, 8, 3, _PERSISTENT),
        _tile(256, 128, 64, 8, 4, _POINTERS),
        _tile(256, 128, 64, 8, 4, _TMA),
    ),
}
