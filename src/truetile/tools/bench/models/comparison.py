"""`truetile bench` beside llama.cpp on the same GGUF file, a test at a time."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetile.engine.api import Engine
from truetile.tools.bench.models.demand import demand
from truetile.tools.bench.models.llama_cpp import LlamaCpp
from truetile.tools.bench.models.model import DENSE, HYBRID, MOE, Model, ModelTest, row_name, shrunk, streams_apart
from truetile.tools.bench.results import OURS, Role, Row, Verdict, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import Order
from truetile.tools.model_bench.timing import run_trial
from truetile.tools.model_bench.traffic import weight_bytes
from truetile.tools.model_bench.trials import Trial

PEER = "llama.cpp"

TG, DEEP_TG = Trial(0, 128), Trial(0, 128, 16_384)
SHORT_PP, LONG_PP = Trial(128, 0), Trial(4096, 0)
PROMPTS = (LONG_PP, SHORT_PP, Trial(512, 0), Trial(512, 0, 16_384))
EIGHT, THIRTY_TWO = (Trial(0, 64, 128, streams) for streams in (8, 32))
TRIALS = (TG, *PROMPTS, DEEP_TG, EIGHT, THIRTY_TWO)
HYBRID_TRIALS = (TG, LONG_PP, SHORT_PP, *(Trial(512, 0, depth) for depth in (4096, 16_384, 32_768)))


@dataclass(frozen=True)
class Comparison(ModelTest):
    peer: LlamaCpp

    def figures(self, engine: Engine, order: Order) -> dict[str, Any]:
        with streams_apart(engine, self.trial):
            _, *samples = (run_trial(engine, self.trial, run) for run in range(-1, self.peer.repetitions))
        times = [round(sample.nanoseconds / 1e3) for sample in samples]
        ours = {"role": Role.OURS, "us": statistics.median(times), "samples_us": times}
        theirs = self.peer.time(self.model.name, self.trial, lambda: order.announce(None))
        flops, moved = demand(engine.config, weight_bytes(engine), self.trial)
        return {
            "tokens": self.trial.tokens,
            "flops": flops,
            "bytes": moved,
            "file_bytes": Path(self.model.name).stat().st_size,
            "peak_bytes": self.model.peak_bytes(engine),
            "entries": {OURS: ours, PEER: {"role": Role.PEER} | theirs},
        }


def suite(model: Model, peer: LlamaCpp, shrink: int = 1) -> Suite:
    trials = TRIALS if model.config.recurrence is None else HYBRID_TRIALS
    return Suite([Comparison(model, trial, peer) for trial in shrunk(trials, shrink)], verdicts, whole=False)


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def ratios(titles: Iterable[str], trials: Sequence[Trial]) -> list[float | None]:
        return [ratio(rows.get(row_name(title, trial))) for title in titles for trial in trials]

    both, hybrid = (DENSE, MOE), (rows.get(row_name(HYBRID, trial), {}) for trial in HYBRID_TRIALS)
    memory = [row["file_bytes"] / row["peak_bytes"] if row.get("peak_bytes") else None for row in hybrid]
    return [
        lowest("8B and 30B, tg128 at depths 0 and 16,384", 1.3, ratios(both, [TG, DEEP_TG])),
        lowest("8B and 30B, pp128, pp512, pp4096 and pp512 at depth 16,384", 2.0, ratios(both, PROMPTS)),
        lowest("8B, pp4096", 2.5, ratios([DENSE], [LONG_PP])),
        lowest("8B and 30B, 8 streams", 1.4, ratios(both, [EIGHT])),
        lowest("8B and 30B, 32 streams", 2.0, ratios(both, [THIRTY_TWO])),
        lowest("35B, tg128", 1.2, ratios([HYBRID], [TG])),
        lowest("35B, the file's size over our GPU memory without cache and state", round(1 / 1.15, 4), memory),
        lowest("aim, 8B, tg128", 1.6, ratios([DENSE], [TG])),
        lowest("aim, 8B and 30B, pp4096", 3.0, ratios(both, [LONG_PP])),
    ]
