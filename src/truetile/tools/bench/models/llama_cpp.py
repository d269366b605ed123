"""Runs one test in llama-bench or llama-batched-bench, under each setting that might be its best."""

import json
import os
import re
import statistics
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetile.errors import DeviceError, InputError
from truetile.planning import ceil_div
from truetile.tools.bench.results import one_line
from truetile.tools.model_bench.trials import Trial

LONGEST_SECONDS = 90  # for one run of a program

_SINGLE, _BATCHED = "llama-bench", "llama-batched-bench"
_LAUNCHER = "run"
_MICRO_BATCHES = (4096, 2048, 1024, 512, 256)
_DEFAULT_MICRO_BATCH = 512
_CONTEXT_GRAIN = 256  # it pads each stream's cache to this


@dataclass
class LlamaCpp:
    """If the folder also holds an executable `run`, each program is started as `run PROGRAM ...`."""

    folder: Path
    repetitions: int
    on_gpu: bool
    build: dict[str, str] = field(default_factory=dict)  # as its results state it

    def expect_ready(self) -> None:
        """A build that cannot see the GPU would quietly time the CPU."""
        for program in (_SINGLE, _BATCHED):
            if not os.access(self.folder / program, os.X_OK):
                raise InputError(f"--llama-cpp {self.folder} lacks the program {program}")
        devices = self._run(_SINGLE, "--list-devices")
        if self.on_gpu and not re.search(r"^\s*(CUDA|ROCm|Vulkan)\d+:", devices, re.MULTILINE):
            raise DeviceError(f"the llama.cpp in {self.folder} sees no GPU: build it for this one")

    def time(self, model: str, trial: Trial, heartbeat: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """An entry with the best setting's median. Each setting's first run is a warm-up, as it may capture a graph."""
        if trial.streams > 1:
            run, queue = self._batched, [["--no-kv-unified"], ["--kv-unified"]]
        else:  # all micro-batches that hold the whole prompt do the same work, and none matters to a decode
            sizes = [size for size in _MICRO_BATCHES if size < 2 * trial.prompt] or [_DEFAULT_MICRO_BATCH]
            run, queue = self._single, [[f"-ub {size}" for size in sizes]]
        medians, failures = {}, {}
        for settings in queue:  # those of one item share a process, which loads the model once
            heartbeat()
            try:
                samples = run(("-m", model, "-ngl", 999 if self.on_gpu else 0), trial, settings)
            except (DeviceError, KeyError, ValueError) as error:  # another version may print other results
                if len(settings) > 1:
                    queue += ([setting] for setting in settings)
                else:
                    failures[settings[0]] = one_line(error)
                continue
            for setting, seconds in zip(settings, samples, strict=True):
                medians[setting] = round(1e6 * statistics.median(seconds[1:]), 3)
        if not medians:
            return {"failure": next(iter(failures.values()))}
        best = min(medians, key=medians.__getitem__)
        setting = best + f"; it failed with {', '.join(failures)}" * bool(failures)
        return {"us": medians[best], "setting": setting, "settings": medians | failures} | self.build

    def _single(self, shared: Sequence[Any], trial: Trial, settings: Sequence[str]) -> list[list[float]]:
        tests = self._tests(
            len(settings), _SINGLE, *shared, "-fa", 1, "-b", max(_MICRO_BATCHES), *" ".join(settings).split(),
            "-p", trial.prompt, "-n", trial.generated, "-d", trial.depth, "-r", 1 + self.repetitions, "-o", "jsonl",
        )  # fmt: skip
        by_setting = {f"-ub {test['n_ubatch']}": test["samples_ns"] for test in tests}
        return [[time / 1e9 for time in by_setting[setting]] for setting in settings]

    def _batched(self, shared: Sequence[Any], trial: Trial, settings: Sequence[str]) -> list[list[float]]:
        """The streams' prompts stand for the depth, and only their generation counts."""
        context, runs = trial.streams * ceil_div(trial.length, _CONTEXT_GRAIN) * _CONTEXT_GRAIN, 1 + self.repetitions
        tests = self._tests(
            runs, _BATCHED, *shared, "-fa", "on", "-c", context, *settings, "-npp", trial.depth,
            "-ntg", trial.generated, "-npl", ",".join([str(trial.streams)] * runs), "--output-format", "jsonl",
        )  # fmt: skip
        return [[test["t_tg"] for test in tests]]

    def _tests(self, expected: int, program: str, *arguments: Any) -> list[dict[str, Any]]:
        lines = self._run(program, *arguments).splitlines()
        tests = [json.loads(found[0]) for line in lines if (found := re.search(r'\{".*\}', line))]
        if len(tests) != expected:
            raise DeviceError(f"{program} printed {len(tests)} results, and {expected} were asked for")
        if "build_commit" in tests[0]:
            self.build["commit"] = tests[0]["build_commit"]
        return tests

    def _run(self, program: str, *arguments: Any) -> str:
        launcher = self.folder / _LAUNCHER
        start = [launcher, program] if launcher.is_file() else [self.folder / program]
        words = list(map(str, (*start, *arguments)))
        try:
            ended = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=LONGEST_SECONDS)
        except subprocess.TimeoutExpired:
            raise DeviceError(f"{program} took over {LONGEST_SECONDS} s") from None
        except OSError as error:
            raise DeviceError(f"{program} cannot be started: {error.strerror}") from None
        if ended.returncode != 0:
            raise DeviceError(f"{program} ended with status {ended.returncode}: {ended.stderr.strip()[-600:]}")
        return ended.stdout
