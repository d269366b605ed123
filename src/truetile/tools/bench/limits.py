"""How near a workload comes to the memory bandwidth and the matrix rate that its run measured."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from truetile.tools.bench.results import Row, microseconds


class Limit(NamedTuple):
    microseconds: float
    name: str


def our_microseconds(row: Row | None) -> float | None:
    """The time for the row's `bytes` and `flops`. A row with only a speed counts those of one token."""
    return 1e6 / row["tokens_a_second"] if row and "tokens_a_second" in row else microseconds(row)


def share_of_bandwidth(row: Row | None) -> float | None:
    if row is None or (time := our_microseconds(row)) is None:
        return None
    return 1e6 * row["bytes"] / row["run"]["bandwidth"] / time


def limit_of(row: Row, run: Mapping[str, Any]) -> Limit | None:
    """The longer of the times to move the row's bytes and to do its flops. None if the run has no matrix rate."""
    if "matrix_rate" not in run:
        return None
    moving, multiplying = row["bytes"] / run["bandwidth"], row.get("flops", 0) / run["matrix_rate"]
    return max(Limit(1e6 * moving, "memory"), Limit(1e6 * multiplying, "matrix"))
