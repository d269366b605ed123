"""One file a suite. Each has a `SUITE`: its workloads, and the verdicts on its targets."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetile.tools.bench.results import Row, Verdict

if TYPE_CHECKING:
    from truetile.tools.bench.workload import Workload

NAMES = ("rope", "linear", "quantised", "moe", "paged", "dense", "ragged", "delta_net", "decode")


@dataclass(frozen=True)
class Suite:
    workloads: Sequence["Workload"]
    verdicts: Callable[[Mapping[str, Row]], list[Verdict]]  # gets the rows that exist, by name


def load(name: str) -> Suite:
    return importlib.import_module(f"{__name__}.{name}").SUITE
