"""Finds every op's cases, and runs one under each of its candidate plans."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truetile import ops
from truetile.errors import InputError
from truetile.ops.case import Case, Trial
from truetile.planning import Plan, choosing


def all_cases() -> dict[str, Case]:
    """Every case, under the name `op/case`."""
    folders = [module.name for module in pkgutil.iter_modules(ops.__path__) if module.ispkg]
    listed = {folder: importlib.import_module(f"truetile.ops.{folder}.cases").CASES for folder in folders}
    return {f"{folder}/{case.name}": case for folder, cases in listed.items() for case in cases}


def select_cases(prefix: str) -> dict[str, Case]:
    """The case of that name, or else those whose names start so."""
    cases = all_cases()
    names = [prefix] if prefix in cases else [name for name in cases if name.startswith(prefix)]
    if not names:
        known = ", ".join(dict.fromkeys(name.partition("/")[0] for name in cases))
        raise InputError(f"no op or case starts with {prefix!r}: use one of {known}")
    return {name: cases[name] for name in names}


def under_each_plan(trial: Trial, most: int | None = None) -> Iterator[tuple[Plan | None, Sequence[torch.Tensor]]]:
    """Yield the outputs under the default plans, then under each other candidate, or an even spread of `most`."""
    others: list[tuple[str, Any, Plan]] = []

    def note(op: str, problem: Any, default: Plan, candidates: Sequence[Plan]) -> Plan:
        others.extend((op, problem, plan) for plan in candidates if plan != default)
        return default

    with choosing(note):
        outputs = trial.run()
    yield None, outputs
    others = list(dict.fromkeys(others))
    if most is not None and len(others) > most:
        others = [others[(2 * i + 1) * len(others) // (2 * most)] for i in range(most)]
    for other in others:

        def force(op: str, problem: Any, default: Plan, candidates: Sequence[Plan], other: Any = other) -> Plan:
            return other[2] if (op, problem) == other[:2] else default

        with choosing(force):
            outputs = trial.run()
        yield other[2], outputs
