"""One run of `truetile tune`. A separate process holds the GPU, so a plan that crashes or hangs costs only itself."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from statistics import geometric_mean

import torch

from truetile import tables
from truetile.arch import Arch
from truetile.errors import DeviceError
from truetile.planning import without_own_table
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.workers import Workers
from truetile.tools.tune import verdicts
from truetile.tools.tune.trial import OTHER_BITS, Slot, Timer, Timing, Trial, interleaved

_FIRST_BATCH, _MOST_JOBS = 12, 16  # the workloads that first compile together, and the processes that share them
_PATIENCE_SECONDS = 120
_MOST_LINES = 12  # of each kind, in the summary


def chip_on(device: torch.device) -> Arch:
    """Asked of another process: once this one had touched the GPU, its forks could not."""
    with closing(Workers([], device, 1)) as workers:
        try:
            return workers.query("arch")
        except DeviceError as error:
            raise DeviceError(f"nothing can be timed on {device}: {error}") from None


def tune(
    workloads: Sequence[Contest], arch: Arch, device: torch.device, seconds: float, timer: Timer = interleaved
) -> bool:
    """Time the workloads in order until the time is up, and save as it goes. Returns whether all was well."""
    started, trials = time.monotonic(), [Trial(workload, timer) for workload in workloads]

    def say(text: str) -> None:
        print(f"[{time.monotonic() - started:.0f} s] {text}", file=sys.stderr, flush=True)

    if (kept := tables.update(arch, {})) is not None:  # first, so that a folder that cannot be written costs no time
        say(f"the earlier table could not be used, and is now {kept}")
    with without_own_table(), closing(Workers(trials, device, 1, _PATIENCE_SECONDS)) as workers:
        say(f"tuning {len(trials)} workloads on {arch.name}, for about {seconds:g} s at most")
        ledger, deadline, compiled = _Ledger(trials, arch), started + seconds, 0
        for index, trial in enumerate(trials):
            if index == compiled and device.type == "cuda" and time.monotonic() < deadline:
                from truetile.tools.bench.ahead import compile_ahead

                say("compiling")
                jobs = min(os.cpu_count() or 1, _MOST_JOBS)
                compiled += max(compiled, _FIRST_BATCH)  # later workloads mostly share their binaries
                compile_ahead(trials[index:compiled], arch, True, jobs, deadline)
            for row in workers.run([index], True, deadline):
                if "timing" in row:
                    ledger.add(index, row["timing"])
                else:
                    ledger.failures[trial.name] = row["failure"]
                say(f"{index + 1}/{len(trials)} {trial.name}: {row.get('failure') or _outcome(row['timing'])}")
    print(*ledger.summary(), sep="\n")
    return bool(ledger.timings) and not ledger.broken_promises


def _outcome(timing: Timing) -> str:
    best = max(timing.speedups.values(), default=1.0)
    return (
        f"{timing.seconds * 1e6:,.1f} us, and the best of {len(timing.speedups)} other plans {best:.2f} times as fast"
    )


class _Ledger:
    """A slot is decided once every workload that meets it has been timed: a win at one depth may lose at another."""

    def __init__(self, trials: Sequence[Trial], arch: Arch) -> None:
        self.trials, self.arch = trials, arch
        self.meeting: defaultdict[Slot, list[int]] = defaultdict(list)
        for index, trial in enumerate(trials):
            for slot in trial.slots(arch):
                self.meeting[slot].append(index)
        self.timings: dict[int, Timing] = {}
        self.failures: dict[str, str] = {}
        self.winners: dict[Slot, verdicts.Win | None] = {}

    def add(self, index: int, timing: Timing) -> None:
        self.timings[index], changes = timing, dict[str, tables.Row | None]()
        for slot, indices in self.meeting.items():
            if index in indices and all(each in self.timings for each in indices):
                won = self.winners[slot] = verdicts.winner(slot, [self.timings[each] for each in indices])
                problem = tables.record(slot.problem)
                changes[slot.key] = won and tables.Row(slot.op, problem, tables.record(won[0]), round(won[1], 3))
        if changes:
            tables.update(self.arch, changes)

    @property
    def rejections(self) -> dict[str, str]:
        timed = ((self.trials[index].name, timing) for index, timing in self.timings.items())
        return {f"{name}, {plan}": why for name, timing in timed for plan, why in timing.rejected.items()}

    @property
    def broken_promises(self) -> bool:
        return OTHER_BITS in (*self.failures.values(), *self.rejections.values())

    def summary(self) -> Iterator[str]:
        timed = [(self.trials[index].workload, timing) for index, timing in self.timings.items()]
        troubles = {"not timed": self.failures, "rejected": self.rejections}
        kinds = {
            kind: [f"{name}: {why}" for name, why in sorted(found.items(), key=lambda item: item[1] != OTHER_BITS)]
            for kind, found in troubles.items()
        }
        kinds["smaller yet slower"] = list(verdicts.inversions(timed, self.winners))
        for kind, lines in kinds.items():
            yield from (f"{kind}: {line}" for line in lines[:_MOST_LINES])
            if len(lines) > _MOST_LINES:
                yield f"{kind}: {len(lines) - _MOST_LINES} more"
        if self.broken_promises:
            yield "Some bits differed, which is a fault in truetile: run `truetile check`, and report it."
        unreached = len(self.trials) - len(timed) - len(self.failures)
        advice = f"; {unreached} were not reached: raise --seconds" if unreached else ""
        yield f"Timed {len(timed)} of {len(self.trials)} workloads{advice}."
        if timed:
            bests = [max(timing.speedups.values(), default=1.0) for _, timing in timed]
            near, fair = (sum(best <= bound for best in bests) for bound in (1.05, 1.15))
            yield f"The default plan is within 5% of the best on {near}, and within 15% on {fair}."
            gains = [verdicts.gain(timing, self.winners) for _, timing in timed]
            yield f"Tuned plans are {geometric_mean(gains):.3f} times as fast on average, and at most {max(gains):.3f}."
        kept = sum(won is not None for won in self.winners.values())
        yield f"Kept a faster plan for {kept} of {len(self.winners)} launches, in {tables.own_path(self.arch)}"
