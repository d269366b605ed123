"""Checks contenders, and then times them in turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from truetile.ops.case import same_bits
from truetile.runtime import counters
from truetile.tools.bench import plans, timing
from truetile.tools.bench.results import Role, one_line
from truetile.tools.bench.workload import CHECKED, Contender, Order, Outputs


class Heat:
    """The contenders of one workload, from their first call to their medians. No earlier graph may replay after it."""

    def __init__(self, order: Order, copies: int) -> None:
        counters.start_afresh()
        self.order, self.copies = order, copies
        self.recorder = timing.Recorder(order.device)
        self.entries: dict[str, dict[str, Any]] = {}
        self.qualified: dict[str, tuple[timing.Replay, float]] = {}
        self.calls: list[Any] = []  # they own buffers that the graphs read
        self.default_outputs: Outputs | None = None

    def enter(self, contender: Contender) -> list[Contender]:
        """Record and check a contender, and return its variants if this is a sweep."""
        entry = self.entries[contender.name] = {"role": contender.role}
        choices: list[plans.Choice] = []
        if contender.role in (Role.OURS, Role.ALSO):
            with self._surviving(contender.name):
                choices = plans.choices_of(contender)
                entry["plans"] = [choice.describe() for choice in choices]
        if contender.name in self.order.excused:
            entry["failure"] = self.order.excused[contender.name]
        elif "failure" not in entry:
            with self._surviving(contender.name):
                self._qualify(contender, entry)
        return plans.variants(contender, choices) if self.order.sweep and contender.role is Role.OURS else []

    def race(self, seconds_each: float) -> int:
        """Time everyone that qualified, and return the number of rounds."""
        self.order.announce(None)
        if not self.qualified:
            return 0
        replays, first_durations = zip(*self.qualified.values(), strict=True)
        rounds = timing.rounds_for(first_durations, seconds_each)
        for name, seconds in zip(self.qualified, timing.interleaved(replays, rounds, self.order.device), strict=True):
            self.entries[name]["us"] = round(seconds / self.copies * 1e6, 3)
        return rounds

    def _qualify(self, contender: Contender, entry: dict[str, Any]) -> None:
        call, check = contender.prepare(), contender.check
        outputs = call(CHECKED)
        timing.synchronize(self.order.device)
        if not self.order.timed:
            check.error(outputs)
            return
        self.calls.append(call)
        replay, outputs = self.recorder.record(call, self.copies)
        check.reset(outputs)  # what is checked is the graph's own work
        (seconds,) = timing.durations([replay], self.order.device)
        error = check.error(outputs)
        if not error <= check.tolerance:
            entry["failure"] = f"wrong result: a row's relative error is {error:.2g}, and {check.tolerance} is allowed"
            return
        entry["error"] = float(f"{error:.2g}")
        self.qualified[contender.name] = replay, seconds
        if contender.role is Role.OURS and self.order.sweep:
            self.default_outputs = [output.clone() for output in outputs]
        elif contender.role is Role.CANDIDATE and self.default_outputs is not None:
            entry["same_bits"] = all(map(same_bits, outputs, self.default_outputs))

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        self.order.announce(name)
        try:
            yield
        except timing.BrokenProcess:
            raise
        except Exception as error:
            timing.synchronize(self.order.device)  # a bad access ends the process, however it first showed
            self.entries[name]["failure"] = one_line(error)
