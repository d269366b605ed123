"""One file a suite. Each has a `SUITE`: its workloads, and the verdicts on its targets."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from truetile.tools.bench.results import Row, Verdict

if TYPE_CHECKING:
    from truetile.tools.bench.workload import Workload

NAMES = ("rope", "linear", "quantised", "moe", "paged", "dense", "ragged", "delta_net", "decode")
MODEL_NAMES = ("llama_cpp", "profile", "promise")  # in `models`: their workloads follow from the models that are given
COMPETING_NAMES = (*NAMES, "llama_cpp")  # the other suites hold our kernels up to no peer and no limit


@dataclass(frozen=True)
class Suite:
    workloads: Sequence["Workload"]
    verdicts: Callable[[Mapping[str, Row]], list[Verdict]]  # gets the rows that exist, by name
    whole: bool = True  # these are all its workloads, so a result file's row of another name is stale


def load(name: str) -> Suite:
    return importlib.import_module(f"{__name__}.{name}").SUITE
