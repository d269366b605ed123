"""The gates, and the three of them that run a trial. They run it wherever ops now run."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum

import torch

from truetile.ops.case import Trial, relative_error, same_bits
from truetile.ops.registry import under_each_plan
from truetile.tools.check.guards import POISONS, Guard


class Gate(StrEnum):
    RIGHT = "right"
    BITS = "bits"
    MEMORY = "memory"
    FITS = "fits"


RUNNING = (Gate.RIGHT, Gate.BITS, Gate.MEMORY)


def run_gates(trial: Trial, most_plans: int | None = None, repeats: int = 0) -> dict[Gate, list[str]]:
    """The faults that gates 1 to 3 find, under every candidate plan or an even spread of `most_plans`.

    Every run is guarded but the `repeats`, whose launches follow each other as closely as a user's do.
    """
    guard, (poison, other_poison) = Guard(), POISONS
    bits, memory = [], []
    runs = under_each_plan(replace(trial, run=lambda: guard.run(trial.run, poison)), most_plans)
    _, default = next(runs)
    if not _same(default, guard.run(trial.run, other_poison)):
        if _same(default, guard.run(trial.run, poison)):
            memory.append("the output depends on poison: part of it is never written, or padding is read")
        else:
            bits.append("a repeat gives other bits")
    bits += (f"other bits under {plan}" for plan, outputs in runs if not _same(default, outputs))
    if trial.part is not None:
        alone = guard.run(trial.part.run, poison)
        if not _same([output[trial.part.rows] for output in default[: len(alone)]], alone):
            bits.append("part of the batch gives other bits alone")
    memory += guard.faults
    if not memory and not all(_same(default, trial.run()) for _ in range(repeats)):
        bits.append("a repeat gives other bits")
    errors = [relative_error(result, exact) for result, exact in zip(default, trial.exact(), strict=True)]
    right = [
        f"output {index} is off by {error:.1e} of its norm, and {trial.tolerance:.1e} is allowed"
        for index, error in enumerate(errors)
        if error > trial.tolerance
    ]
    return {Gate.RIGHT: right, Gate.BITS: list(dict.fromkeys(bits)), Gate.MEMORY: memory}


def _same(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    return all(same_bits(a, b) for a, b in zip(these, those, strict=True))
