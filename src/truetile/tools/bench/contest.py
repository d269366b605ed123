"""A workload on which contenders are checked, and then timed in turn."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from truetile.ops.case import same_bits
from truetile.runtime import counters
from truetile.tools.bench import plans, timing
from truetile.tools.bench.results import Role, one_line
from truetile.tools.bench.workload import CHECKED, Contender, Inputs, Order, Outputs, Workload

_SECONDS_EACH, _SWEEP_SECONDS_EACH = 0.03, 0.008
_MOST_COPIES, _SWEEP_MOST_COPIES = 128, 48
_GRAPH_SECONDS = 5e-4  # launching a graph costs about 1% of this
_BYTES_A_SECOND, _FLOPS_A_SECOND = 3e12, 5e14  # only to guess how many calls fill a graph


class Contest(Workload):
    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def bytes(self) -> int:
        """What one call must read and write."""

    @abstractmethod
    def contenders(self, inputs: Inputs) -> list[Contender]:
        """Ours first."""

    def copies(self, order: Order) -> int:
        """How many calls fill a graph."""
        guess = max(self.bytes / _BYTES_A_SECOND, self.flops / _FLOPS_A_SECOND)
        most = 1 if not order.timed else _SWEEP_MOST_COPIES if order.sweep else _MOST_COPIES
        return min(max(round(_GRAPH_SECONDS / guess), 1), most if order.device.type == "cuda" else min(most, 2))

    def measure(self, order: Order) -> dict[str, Any]:
        copies = self.copies(order)
        torch.manual_seed(0)
        counters.start_afresh()
        heat = _Heat(order, copies)
        for contender in self.contenders(Inputs(order.device, copies)):
            for variant in heat.enter(contender):
                heat.enter(variant)
        order.announce(None)
        rounds = heat.race()
        return {"flops": self.flops, "bytes": self.bytes, "copies": copies, "rounds": rounds, "entries": heat.entries}


class _Heat:
    """The contenders of one workload, from their first call to their medians."""

    def __init__(self, order: Order, copies: int) -> None:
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

    def race(self) -> int:
        """Time everyone that qualified, and return the number of rounds."""
        if not self.qualified:
            return 0
        replays, first_durations = zip(*self.qualified.values(), strict=True)
        rounds = timing.rounds_for(first_durations, _SWEEP_SECONDS_EACH if self.order.sweep else _SECONDS_EACH)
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
