"""Where the time of a decode step and of a prefill goes, launch by launch, in the engine's own loop."""

import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truetile.engine.api import Engine
from truetile.tools.bench import plans, timing
from truetile.tools.bench.models import timeline
from truetile.tools.bench.models.matmuls import Matmul, around_each
from truetile.tools.bench.models.model import Model, ModelTest, shrunk, streams_apart
from truetile.tools.bench.models.step import DECODES, PREFILLS, Step
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import Order
from truetile.tools.model_bench.trials import Trial

_DECODE_STEPS = 32


class Profile(ModelTest):
    def figures(self, engine: Engine, order: Order) -> dict[str, Any]:
        trial = self.trial
        with streams_apart(engine, trial):
            warm_up, plain, first, second = _runs(engine, trial, random.Random(self.name), 4)
            warm_up()
            started = time.perf_counter()
            plain()
            seconds = time.perf_counter() - started
            trace(first, engine.device)  # it may pay for the profiler's start
            before = engine.counters()
            events = trace(second, engine.device)
        after = engine.counters()
        steps, hits = after.steps - before.steps, after.prefix_hit_tokens - before.prefix_hit_tokens
        if hits < trial.streams * (trial.depth - trial.depth % engine.page_size):
            return {"failure": "the prefix cache lost the depth, which was prefilled again"}
        if not events:
            return {"failure": "the profiler saw nothing run on a GPU"}
        launches = timeline.shares(timeline.labelled(events, matmul_labels(Step(engine, trial)), steps), steps)
        whole = round(sum(launch["own_us"] + launch["gap_us"] for launch in launches), 3)
        return {"steps": steps, "step_us": whole, "wall_us": round(1e6 * seconds / steps, 3), "launches": launches}


def _runs(engine: Engine, trial: Trial, draw: random.Random, count: int) -> list[Callable[[], None]]:
    """Fill the prefix cache to the trial's depth, and return runs that each add tokens of their own."""
    media = dict(engine.config.media_tokens)
    tokens = partial(draw.choices, [token for token in range(engine.config.vocabulary) if token not in media])

    def finish(prompts: Sequence[list[int]], max_tokens: int) -> None:
        for prompt in prompts:
            engine.submit(prompt, max_tokens=max_tokens, ignore_eos=True)
        while engine.busy:
            engine.step()

    prefixes = [tokens(k=trial.depth) for _ in range(trial.streams)]
    finish([[*prefix, 0] for prefix in prefixes], 1)
    prompts = ([prefix + tokens(k=trial.prompt or 1) for prefix in prefixes] for _ in range(count))
    return [partial(finish, each, trial.generated or 1) for each in prompts]


def trace(run: Callable[[], None], device: torch.device) -> list[timeline.Event]:
    """The kernels and copies of a run, with those within graphs. Tracing the host too would widen the gaps."""
    activities = torch.profiler.ProfilerActivity
    timing.synchronize(device)
    with torch.profiler.profile(activities=[activities.CUDA if device.type == "cuda" else activities.CPU]) as profiler:
        run()
        timing.synchronize(device)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return timeline.events_of(json.loads(path.read_text(errors="replace"), strict=False))


def matmul_labels(step: Step) -> dict[str, list[str]]:
    """The weights of each launch that the linear op makes in a step, by kernel. A trace knows only the kernel."""
    labels = defaultdict(list)

    @contextmanager
    def noting(call: Matmul) -> Iterator[None]:
        with plans.without_launches(lambda kernel: labels[kernel.__name__].append(call.weights)):
            yield

    with plans.without_launches(), around_each(noting):
        step.logits()
    return labels


def suite(model: Model, shrink: int = 1) -> Suite:
    trials = [*(replace(trial, generated=_DECODE_STEPS) for trial in DECODES), *PREFILLS]
    return Suite([Profile(model, trial) for trial in shrunk(trials, shrink)], lambda rows: [], whole=False)
