"""A model that is named on the command line, and a workload that runs one test on it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from gguf import LlamaFileType

from truetile.checkpoints.gguf.checkpoint import GgufCheckpoint
from truetile.checkpoints.locate import open_checkpoint
from truetile.engine.api import Engine
from truetile.engine.limits import Limits
from truetile.engine.placement import Budget
from truetile.engine.sampling import Sampling
from truetile.errors import DeviceError, TruetileError
from truetile.models.config import ModelConfig, describe
from truetile.models.shapes import SHAPES, named_shape
from truetile.models.weights import parameter_count
from truetile.planning import ceil_div
from truetile.tools.bench.results import one_line
from truetile.tools.bench.workload import Order, Workload
from truetile.tools.model_bench.timing import expect_fit
from truetile.tools.model_bench.trials import Trial
from truetile.tools.named_models import load_named, random_shape

# The titles of the models that the targets are about.
DENSE, MOE, HYBRID = (f"{shape} Q4_K_M" for shape in ("qwen3-8b", "qwen3-30b-a3b", "qwen3.6-35b-a3b"))

_LARGEST_PAGE = 256
_LOADING = "loading"
_FLAT = 1e4  # a temperature at which every token is about as likely


class Model:
    """Only its header is read until a worker asks for the engine."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.config, self.title = _described(name)
        self.trials: Sequence[Trial] = ()  # the engine gets room for these, as in `truetile bench`
        self._loaded: Engine | Exception | None = None
        self._reserved_before = 0

    def engine(self, order: Order) -> Engine:
        """A load that failed, or that took its process with it, is not tried again."""
        if _LOADING in order.excused:
            raise DeviceError(f"{self.title} did not load: {order.excused[_LOADING]}")
        if self._loaded is None:
            try:
                self._loaded = self._load(order)
            except Exception as error:
                self._loaded = DeviceError(str(error) if isinstance(error, TruetileError) else one_line(error))
            order.announce(None)
        if isinstance(self._loaded, Exception):
            raise self._loaded
        return self._loaded

    def peak_bytes(self, engine: Engine) -> int | None:
        """The most GPU memory that torch has held for it, apart from the cache and the states."""
        if engine.device.type != "cuda":
            return None
        budget, counters = Budget(engine.config, engine.dtype, engine.device, Limits()), engine.counters()
        caches = counters.pages * budget.page_bytes + counters.state_slots * budget.slot_bytes
        return torch.cuda.max_memory_reserved(engine.device) - self._reserved_before - caches

    def _load(self, order: Order) -> Engine:
        order.announce(_LOADING)
        if order.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(order.device)
            self._reserved_before = torch.cuda.memory_reserved(order.device)
        pages = max(trial.streams * (ceil_div(trial.length, _LARGEST_PAGE) + 1) for trial in self.trials)
        return load_named(
            self.name,
            device=order.device,
            progress=lambda stage, done, total: order.announce(_LOADING),
            max_batch=max(trial.streams for trial in self.trials),
            cache_tokens=pages * _LARGEST_PAGE,
        )


def _described(name: str) -> tuple[ModelConfig, str]:
    """Its config, and a title that is the same for all weights of one known shape and type."""
    if name.startswith("random:"):
        config, quantisation = random_shape(name)
        return config, f"{name.split(':')[1]} {quantisation or config.stored_dtype}"
    checkpoint = open_checkpoint(name)
    config = describe(checkpoint.config())
    shape = next((shape for shape in SHAPES if parameter_count(named_shape(shape)) == parameter_count(config)), None)
    if shape is not None and isinstance(checkpoint, GgufCheckpoint):
        types = {each.value: each.name.removeprefix("MOSTLY_") for each in LlamaFileType}
        if (kind := types.get(checkpoint.first.get("general.file_type", int, None))) is not None:
            return config, f"{shape} {kind}"
    return config, Path(name).name.removesuffix(".gguf")


@dataclass(frozen=True)
class ModelTest(Workload):
    model: Model
    trial: Trial

    @property
    def name(self) -> str:
        return row_name(self.model.title, self.trial)

    @property
    def group(self) -> str:
        return self.model.title

    def measure(self, order: Order) -> dict[str, Any]:
        if not order.timed:
            return {}  # loading is its own rehearsal
        engine = self.model.engine(order)
        expect_fit(engine, [self.trial])
        return {"model": Path(self.model.name).name} | self.figures(engine, order)

    @abstractmethod
    def figures(self, engine: Engine, order: Order) -> dict[str, Any]: ...


def row_name(title: str, trial: Trial) -> str:
    return f"{title}, {trial.name}" + f", {trial.streams} streams" * (trial.streams > 1)


def shrunk(trials: Sequence[Trial], factor: int) -> list[Trial]:
    lengths = ("prompt", "generated", "depth")
    changed = (replace(trial, **{key: ceil_div(getattr(trial, key), factor) for key in lengths}) for trial in trials)
    return list(dict.fromkeys(changed))


@contextmanager
def streams_apart(engine: Engine, trial: Trial) -> Iterator[None]:
    """Several streams each draw random tokens, as llama.cpp's are fed.

    Greedy streams of random weights can settle on one token. They would then share their experts, and read far less.
    """
    submit, seeds = engine.submit, count()

    def drawing(prompt: Any, **options: Any) -> Any:
        return submit(prompt, Sampling(temperature=_FLAT, seed=next(seeds)), **options)

    with patch.object(engine, "submit", drawing if trial.streams > 1 else submit):
        yield
