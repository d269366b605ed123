"""Puts cases and controls through the gates, on the GPU that is present or on code compiled for a chip."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from truetile.emulator import emulating
from truetile.errors import UnsupportedError
from truetile.ops.case import Case, Trial
from truetile.tools.check.controls import controls_for
from truetile.tools.check.fitting import Report, compile_together, fit
from truetile.tools.check.gates import RUNNING, Gate, run_gates
from truetile.tools.check.site import Site
from truetile.tools.console import abridged

_GPU_REPEATS = 3  # the emulator has no timing, so there the guarded repeat is enough
_PATH = re.compile(r"(?<![\w.])~?/[^\s'\",:]+")


@dataclass(frozen=True)
class Result:
    case: str
    faults: dict[Gate, list[str]] = field(default_factory=dict)  # of each gate that ran
    binaries: list[Report] = field(default_factory=list)
    skipped: str | None = None  # why the op refuses the case on this chip


@dataclass(frozen=True)
class Verdict:
    control: str
    gate: Gate
    caught: bool
    faults: list[str]


class Check:
    """One run: some cases, under every candidate plan or an even spread of `most_plans`, and all the controls."""

    def __init__(self, site: Site, cases: Mapping[str, Case], most_plans: int | None) -> None:
        self.site, self.most_plans = site, most_plans
        self.cases = [(name, case.build(site.device), case.aligned) for name, case in cases.items()]
        self.controls = [
            (control, control.build(site.device, site.arch))
            for control in controls_for(site.arch)
            if control.gate is Gate.FITS or site.executed_on != "none"
        ]

    def compile(self, progress: Callable[[int, int], None]) -> None:
        trials = [(trial, self.most_plans) for _, trial, _ in self.cases] + [
            (trial, None) for _, trial in self.controls
        ]
        compile_together(trials, self.site.device, self.site.arch, progress)

    def verdicts(self) -> Iterator[Verdict]:
        for control, trial in self.controls:
            try:
                if control.gate is Gate.FITS:
                    faults = _faults_of(fit(trial, self.site.device, self.site.arch, True, None))
                else:
                    faults = self._run(trial, None)[control.gate]
            except Exception as error:
                yield Verdict(control.name, control.gate, False, [_told(error)])
            else:
                yield Verdict(control.name, control.gate, any(control.words in fault for fault in faults), faults)

    def results(self) -> Iterator[Result]:
        return (self._result(*case) for case in self.cases)

    def _result(self, name: str, trial: Trial, aligned: bool) -> Result:
        try:
            reports = fit(trial, self.site.device, self.site.arch, aligned, self.most_plans)
        except UnsupportedError as error:
            return Result(name, skipped=str(error))
        except Exception as error:
            return Result(name, {Gate.FITS: [_told(error)]})
        try:
            faults = {} if self.site.executed_on == "none" else self._run(trial, self.most_plans)
        except Exception as error:
            faults = {gate: [_told(error)] for gate in RUNNING}
        return Result(name, faults | {Gate.FITS: _faults_of(reports)}, reports)

    def _run(self, trial: Trial, most_plans: int | None) -> dict[Gate, list[str]]:
        if self.site.executed_on == "gpu":
            return run_gates(trial, most_plans, _GPU_REPEATS)
        with emulating(self.site.arch):
            return run_gates(trial, most_plans)


def _faults_of(reports: list[Report]) -> list[str]:
    return list(dict.fromkeys(f"{report.kernel}: {fault}" for report in reports for fault in report.faults))


def _told(error: Exception) -> str:
    """An error in one line, without the paths that would name its owner."""
    return f"{type(error).__name__}: {abridged(_PATH.sub('<path>', str(error)))}"
