"""One stream of a model with random bf16 weights, through the engine's own loop, as a share of memory bandwidth."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from truetile.engine.api import Engine, load_random
from truetile.models.config import ModelConfig
from truetile.models.shapes import named_shape
from truetile.models.weights import parameter_count
from truetile.runtime.compiling import watching_compiles
from truetile.tools.bench.limits import share_of_bandwidth
from truetile.tools.bench.results import Row, Verdict, lowest
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import Order, Workload

_ROUNDS = 3


@dataclass(frozen=True)
class Decode(Workload):
    title: str
    config: ModelConfig
    prompt_tokens: int = 128
    new_tokens: int = 128

    @property
    def name(self) -> str:
        return f"{self.title}, {self.new_tokens} tokens after {self.prompt_tokens}"

    @property
    def group(self) -> str:
        return "decode"

    @property
    def step_bytes(self) -> int:
        """The weights that a step reads. Of an embedding that is not also the head, it reads one row."""
        config = self.config
        return 2 * (parameter_count(config) - (0 if config.tied_head else (config.vocabulary - 1) * config.hidden))

    def measure(self, order: Order) -> dict[str, Any]:
        if not order.timed:
            return {}  # loading is its own rehearsal
        engine = load_random(
            self.config,
            dtype=torch.bfloat16,
            device=order.device,
            progress=lambda stage, done, total: order.announce(None),
            max_batch=1,
            chunk_tokens=self.prompt_tokens,
        )
        prompt = torch.randint(self.config.vocabulary, (self.prompt_tokens,)).tolist()
        with watching_compiles() as compiles:
            runs = [self._decode(engine, prompt, self.new_tokens) for _ in range(_ROUNDS)]
            tokens = runs[0][0]
            prefilled, _ = self._decode(engine, prompt + tokens[:-1], 1)
        if any(other != tokens for other, _ in runs) or prefilled != tokens[-1:]:
            return {"failure": "wrong result: the tokens differ between runs, or between decoding and prefilling"}
        speed = (self.new_tokens - 1) / statistics.median(seconds for _, seconds in runs)
        return {"tokens_a_second": round(speed, 2), "bytes": self.step_bytes, "late_compiles": len(compiles)}

    @staticmethod
    def _decode(engine: Engine, prompt: list[int], count: int) -> tuple[list[int], float]:
        """The greedy tokens, and the seconds from the first to the last."""
        stamps, tokens = [], []
        for delta in engine.stream([prompt], max_tokens=count):
            stamps.append(time.perf_counter())
            if delta.completion is not None:
                tokens = delta.completion.token_ids
        return tokens, stamps[-1] - stamps[0]


WORKLOADS = [Decode("Qwen3-8B", named_shape("qwen3-8b"))]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    timed = [row for row in rows.values() if "failure" not in row]
    return [
        lowest("share of memory bandwidth", 0.7, map(share_of_bandwidth, timed)),
        lowest("1 if no kernel compiled after loading", 1.0, [float(row["late_compiles"] == 0) for row in timed]),
    ]


SUITE = Suite(WORKLOADS, verdicts)
