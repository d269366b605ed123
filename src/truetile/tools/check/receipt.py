"""What a run of `check` prints, and the record that an owner can pass on. It names no person, machine or path."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import triton

import truetile
from truetile import numerics
from truetile.tools.check.run import Result, Verdict
from truetile.tools.check.site import Site

FORMAT = 1


def lines_of(outcome: Result | Verdict) -> str:
    if isinstance(outcome, Verdict):
        line = f"{f'control/{outcome.control}':40} {outcome.gate} {'caught' if outcome.caught else 'MISSED'}"
        return "\n    ".join([line, *(() if outcome.caught else outcome.faults)])
    if outcome.skipped is not None:
        return f"{outcome.case:40} skipped: {outcome.skipped}"
    states = "  ".join(f"{gate} {'FAILED' if faults else 'ok'}" for gate, faults in outcome.faults.items())
    details = (f"{gate}: {fault}" for gate, faults in outcome.faults.items() for fault in faults)
    return "\n    ".join([f"{outcome.case:40} {states}", *details])


def receipt_of(
    site: Site, most_plans: int | None, results: Sequence[Result], verdicts: Sequence[Verdict]
) -> dict[str, Any]:
    """`passed` and `failed` count each gate of each case."""
    gates = [faults for result in results for faults in result.faults.values()]
    return {
        "format": FORMAT,
        "arch": site.arch.name,
        "card": torch.cuda.get_device_name(site.device) if site.executed_on == "gpu" else None,
        "compute_units": site.arch.compute_units,
        "versions": {
            "truetile": truetile.__version__,
            "numerics": numerics.VERSION,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        },
        "plans": "all" if most_plans is None else most_plans,
        "summary": {
            "passed": sum(not faults for faults in gates),
            "failed": sum(bool(faults) for faults in gates),
            "skipped": sum(result.skipped is not None for result in results),
            "controls": len(verdicts),
            "controls_caught": sum(verdict.caught for verdict in verdicts),
            "executed_on": site.executed_on,
        },
        "results": [asdict(result) for result in results],
        "controls": [asdict(verdict) for verdict in verdicts],
    }


def holds(receipt: dict[str, Any]) -> bool:
    """Whether something passed, nothing failed and no control was missed."""
    summary = receipt["summary"]
    return summary["passed"] > 0 and summary["failed"] == 0 and summary["controls_caught"] == summary["controls"]


def summary_line(receipt: dict[str, Any]) -> str:
    fields = {"arch": receipt["arch"], "triton": receipt["versions"]["triton"], "plans": receipt["plans"]}
    words = (f"{name}={value}" for name, value in (fields | receipt["summary"]).items())
    return " ".join(["SUMMARY", "PASS" if holds(receipt) else "FAIL", *words])
