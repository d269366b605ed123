"""What the promise costs: a whole step, against the same step with the fastest segments for each of its calls."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from truetile.engine.api import Engine
from truetile.tools.bench.heat import Heat
from truetile.tools.bench.models import freedom
from truetile.tools.bench.models.matmuls import Matmul
from truetile.tools.bench.models.model import DENSE, MOE, Model, ModelTest, row_name, shrunk
from truetile.tools.bench.models.step import DECODES, PREFILLS, Step
from truetile.tools.bench.results import OURS, Role, Row, Verdict, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import Check, Contender, Order, Outputs

FREE = "free segments"

_CHOOSING_SECONDS_EACH, _SECONDS_EACH = 0.25, 1.0
# Other roundings can send a token to other experts, so this only catches nonsense. Unrelated logits are 1.4 apart.
_TOLERANCE = 1.0


@dataclass(frozen=True)
class Cost(ModelTest):
    """Each choice is timed within the whole step, where its launches overlap their neighbours and L2 is cold."""

    settled: dict[Matmul | str, int | None]  # the matmuls of the model's earlier steps. None is as promised

    def figures(self, engine: Engine, order: Order) -> dict[str, Any]:
        step = Step(engine, self.trial)
        choices = freedom.choices(step, engine.page_size)
        lengths = {call: length for call, length in self.settled.items() if call in choices and length is not None}
        unsettled = {call: options for call, options in choices.items() if call not in self.settled}
        if order.device.type == "cuda":
            compile_choices(step, unsettled)
        promised = step.logits().double()
        check = Check(lambda: promised, lambda outputs: outputs[0], _TOLERANCE)

        def under(name: str, role: Role, lengths: freedom.Lengths) -> Contender:
            def call(copy: int) -> Outputs:
                with freedom.segmented(lengths):
                    return [step.logits()]

            return Contender(name, role, lambda: call, check)

        tried: dict[str, dict[str, Any]] = {}
        for call, options in unsettled.items():
            named: dict[str, int | None] = {f"{call}, as promised": None}
            named |= {f"{call}, {_spelled(length)}": length for length in options}
            heat = Heat(order, 1)
            for name, length in named.items():
                heat.enter(under(name, Role.CANDIDATE, lengths if length is None else {**lengths, call: length}))
            heat.race(_CHOOSING_SECONDS_EACH)
            tried |= heat.entries
            times = {name: entry["us"] for name, entry in heat.entries.items() if "us" in entry}
            if (best := named[min(times, key=times.__getitem__)] if times else None) is not None:
                lengths[call] = best
            if isinstance(call, Matmul) and len(times) == len(named):
                self.settled[call] = best

        heat = Heat(order, 1)
        heat.enter(Contender(OURS, Role.OURS, lambda: lambda copy: [step.logits()], check))
        heat.enter(under(FREE, Role.PEER, lengths))
        rounds = heat.race(_SECONDS_EACH)
        setting = "; ".join(f"{call}, {_spelled(length)}" for call, length in lengths.items())
        heat.entries[FREE]["setting"] = setting or "as promised"
        return {"tokens": self.trial.tokens, "rounds": rounds, "entries": heat.entries | tried}


def compile_choices(step: Step, choices: Mapping[Matmul | str, list[int]]) -> None:
    """Side by side. One that does not compile is reported when it runs."""
    from truetile.runtime.compiling import compiling_ahead

    with suppress(Exception), compiling_ahead():
        step.logits()
        for index in range(max(map(len, choices.values()), default=0)):
            with freedom.segmented({call: options[index] for call, options in choices.items() if options[index:]}):
                step.logits()


def _spelled(length: int) -> str:
    return "one segment" if length == freedom.ONE_SEGMENT else f"segments of {length}"


def suite(model: Model, shrink: int = 1) -> Suite:
    settled: dict[Matmul | str, int | None] = {}
    workloads = [Cost(model, trial, settled) for trial in shrunk((*DECODES, *PREFILLS), shrink)]
    return Suite(workloads, verdicts, whole=False)


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def fair_ratio(row: Row | None) -> float | None:
        """A choice that failed might have been the fastest."""
        return None if any("failure" in entry for entry in (row or {}).get("entries", {}).values()) else ratio(row)

    return [
        lowest(
            f"aim, 8B and 30B, {kind}, the free time over ours",
            round(1 / 1.05, 4),
            (fair_ratio(rows.get(row_name(title, trial))) for title in (DENSE, MOE) for trial in trials),
        )
        for kind, trials in (("decode", DECODES), ("prefill", PREFILLS))
    ]
