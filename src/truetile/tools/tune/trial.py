"""One workload under each of its candidate plans: their bits, and then their times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truetile import tables
from truetile.arch import Arch
from truetile.ops.case import same_bits
from truetile.planning import PLANNERS, Plan
from truetile.runtime import counters
from truetile.runtime.device import arch_of, cpu_as
from truetile.tools.bench import plans, timing
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import Role, one_line
from truetile.tools.bench.workload import Contender, Inputs, Order, Outputs

DEFAULT, TWIN = "default", "default again"  # the second is recorded apart, so that the two differ only by noise
OTHER_BITS = "its bits differ from the default plan's"

_HEATS, _SECONDS_EACH, _LONGEST_SECONDS = 2, 0.01, 0.2
_LEAST_NOISE = 0.02

# Gets the workload's name, the named replays, a number of rounds and the device. Returns each replay's median seconds.
Timer = Callable[[str, Mapping[str, timing.Replay], int, torch.device], list[float]]


def interleaved(name: str, replays: Mapping[str, timing.Replay], rounds: int, device: torch.device) -> list[float]:
    return timing.interleaved(list(replays.values()), rounds, device)


@dataclass(frozen=True)
class Slot:
    """A place in the table: an op, and the problem that it is tuned as."""

    op: str
    problem: Any

    @property
    def key(self) -> str:
        return tables.key_of(self.op, tables.record(self.problem))


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call under the default plans
    noise: float  # the share by which two times may differ for no reason
    speedups: Mapping[tuple[Slot, Plan], float]  # of each candidate that qualified, in its worse heat
    rejected: Mapping[str, str]  # the others, and why


@dataclass(frozen=True)
class Trial(Contest):
    workload: Contest
    timer: Timer = interleaved

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def group(self) -> str:
        return self.workload.group

    @property
    def flops(self) -> int:
        return self.workload.flops

    @property
    def bytes(self) -> int:
        return self.workload.bytes

    def contenders(self, inputs: Inputs) -> list[Contender]:
        return [each for each in self.workload.contenders(inputs) if each.role is Role.OURS]

    def slots(self, arch: Arch) -> set[Slot]:
        """Those that decide this workload's plans. It touches neither a GPU nor its tensors' memory."""
        with cpu_as(arch):
            (ours,) = self.contenders(Inputs(torch.device("cpu"), filled=False))
            return {_slot(choice, arch) for choice in plans.choices_of(ours)}

    def measure(self, order: Order) -> dict[str, Any]:
        if not order.timed:
            return {}
        arch, copies = arch_of(order.device), self.copies(order)
        assert arch is not None
        counters.start_afresh()  # once they ran out, a plan that needs some would also pay for clearing them
        torch.manual_seed(0)
        (ours,) = self.contenders(Inputs(order.device, copies))
        field, entered = _Field(order, copies), {}
        for name in (DEFAULT, TWIN):
            field.enter(name, ours)
            if field.rejected:
                return {"failure": field.rejected[name]}
        if order.device.type == "cuda" and field.first_seconds[-1] > _LONGEST_SECONDS:
            return {"failure": f"one call takes {field.first_seconds[-1] / copies:.1f} s, too long to try every plan"}
        for index, choice in enumerate(plans.choices_of(ours), 1):
            others = [plan for plan in choice.candidates if plan != choice.plan]
            for plan, variant in zip(others, plans.variants(ours, [choice]), strict=True):
                entered[name := f"launch {index}, {variant.name}"] = _slot(choice, arch), plan
                field.enter(name, variant)
        rounds, heats = timing.rounds_for(field.first_seconds, _SECONDS_EACH), []
        for _ in range(_HEATS):
            order.announce(None)
            medians = self.timer(self.name, field.replays, rounds, order.device)
            heats.append(dict(zip(field.replays, medians, strict=True)))
        speedups = {
            place: min(min(heat[DEFAULT], heat[TWIN]) / heat[name] for heat in heats)
            for name, place in entered.items()
            if name in field.replays
        }
        noise = max(_LEAST_NOISE, *(2 * abs(heat[TWIN] / heat[DEFAULT] - 1) for heat in heats))
        return {"timing": Timing(min(heat[DEFAULT] for heat in heats) / copies, noise, speedups, field.rejected)}


def _slot(choice: plans.Choice, arch: Arch) -> Slot:
    return Slot(choice.op, PLANNERS[choice.op].tuned_as(choice.problem, arch))


class _Field:
    """The recorded calls whose outputs have the bits of the first."""

    def __init__(self, order: Order, copies: int) -> None:
        self.order, self.copies, self.recorder = order, copies, timing.Recorder(order.device)
        self.replays: dict[str, timing.Replay] = {}
        self.rejected: dict[str, str] = {}
        self.first_seconds: list[float] = []
        self.calls: list[Any] = []  # they own buffers that the graphs read
        self.answer: Outputs | None = None

    def enter(self, name: str, contender: Contender) -> None:
        if name in self.order.excused:
            self.rejected[name] = self.order.excused[name]
            return
        self.order.announce(name)
        try:
            self._qualify(name, contender)
        except timing.BrokenProcess:
            raise
        except Exception as error:
            timing.synchronize(self.order.device)  # a bad access ends the process, however it first showed
            self.rejected[name] = one_line(error)

    def _qualify(self, name: str, contender: Contender) -> None:
        self.calls.append(call := contender.prepare())
        for copy in range(self.copies):  # each alignment has its own binary, which must not load within a capture
            call(copy)
        timing.synchronize(self.order.device)
        replay, outputs = self.recorder.record(call, self.copies)
        contender.check.reset(outputs)
        (seconds,) = timing.durations([replay], self.order.device)
        if self.answer is None:
            self.answer = [output.clone() for output in outputs]
        if all(map(same_bits, outputs, self.answer)):
            self.replays[name] = replay
            self.first_seconds.append(seconds)
        else:
            self.rejected[name] = OTHER_BITS
