"""Gate 4: compiles a trial's launches, and judges each binary. Nothing is launched."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass

import torch

from truetile.arch import Arch
from truetile.ops.case import Trial
from truetile.ops.registry import under_each_plan
from truetile.runtime.compiling import Binary, compiling_ahead, targeting
from truetile.tools.check.assembly import delays, disagreements, faults, usage


@dataclass(frozen=True)
class Report:
    """One binary."""

    kernel: str
    default: bool
    warps: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    faults: list[str]


def fit(trial: Trial, device: torch.device, arch: Arch, aligned: bool, most_plans: int | None) -> list[Report]:
    """Report each binary of the default plans, and of every candidate or an even spread of `most_plans`."""
    with _target(device, arch):
        with compiling_ahead() as defaults:
            _launch_all(trial, 0)
        with compiling_ahead() as every:
            _launch_all(trial, most_plans)
    binaries: dict[str, Binary] = {binary.compiled.hash: binary for binary in every}
    reports = []
    for key, binary in binaries.items():
        default, used = any(key == each.compiled.hash for each in defaults), usage(binary, arch)
        found = [*faults(binary, arch), *(delays(binary, arch, used, aligned) if default else ())]
        warps = binary.compiled.metadata.num_warps
        reports.append(Report(binary.name, default, warps, binary.shared_bytes, **asdict(used), faults=found))
    for disagreement in disagreements(list(binaries.values()), arch):
        reports[-1].faults.append(disagreement)
    return reports


def compile_together(
    trials: Iterable[tuple[Trial, int | None]], device: torch.device, arch: Arch, progress: Callable[[int, int], None]
) -> None:
    """Keep every core busy, which one trial's few binaries would not. `fit` meets any error again, and reports it."""
    with _target(device, arch), suppress(Exception), compiling_ahead(progress):
        for trial, most_plans in trials:
            with suppress(Exception):
                _launch_all(trial, most_plans)


def _launch_all(trial: Trial, most_plans: int | None) -> None:
    list(under_each_plan(trial, most_plans))
    if trial.part is not None:
        trial.part.run()


def _target(device: torch.device, arch: Arch) -> AbstractContextManager[None]:
    return targeting(arch) if device.type == "cpu" else nullcontext()
