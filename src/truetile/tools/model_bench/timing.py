"""One run of a test, by the wall clock from its first submission to its last token."""

import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truetile.engine.api import Engine
from truetile.engine.requests import Request
from truetile.errors import InputError
from truetile.tools.model_bench.trials import Trial


class Sample(NamedTuple):
    nanoseconds: int
    token_ids: list[int]  # one stream's, then the next's


def expect_fit(engine: Engine, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if trial.length > engine.context:
            raise InputError(
                f"{trial.name} needs {trial.length:,} tokens and the context holds {engine.context:,}: shorten the test"
            )
        if 0 < (slots := engine.counters().state_slots) < trial.streams:
            raise InputError(f"{trial.streams} streams cannot run at once in {slots} state slots: raise --state-slots")


def run_trial(engine: Engine, trial: Trial, repetition: int) -> Sample:
    """Each repetition has prompts of its own, so that only the depth is ever found in the cache."""
    media = dict(engine.config.media_tokens)
    vocabulary = [token for token in range(engine.config.vocabulary) if token not in media]
    prefixes = [random.Random(stream).choices(vocabulary, k=trial.depth) for stream in range(trial.streams)]
    if trial.depth:
        _finish(engine, [[*prefix, 0] for prefix in prefixes], 1)
    draw = random.Random(f"{trial} {repetition}")
    prompts = [prefix + draw.choices(vocabulary, k=max(trial.prompt, 1)) for prefix in prefixes]
    preemptions = engine.counters().preemptions
    if engine.device.type == "cuda":
        torch.cuda.synchronize(engine.device)

    started = time.perf_counter_ns()
    # A prompt's last step samples a token too. Without a prompt, the one random token is the first to be decoded.
    replies = _finish(engine, prompts, trial.generated + (trial.prompt > 0))
    elapsed = time.perf_counter_ns() - started

    cached = trial.depth - trial.depth % engine.page_size
    if engine.counters().preemptions > preemptions or any(request.cached_tokens < cached for request in replies):
        flags = "--cache-tokens or --state-slots" if engine.config.recurrence else "--cache-tokens"
        raise InputError(f"the cache cannot hold {trial.streams} of {trial.name}: raise {flags}, or shorten it")
    return Sample(elapsed, [token for token_ids in replies.values() for token in token_ids])


def _finish(engine: Engine, prompts: Sequence[list[int]], count: int) -> dict[Request, list[int]]:
    replies: dict[Request, list[int]] = {
        engine.submit(prompt, max_tokens=count, ignore_eos=True): [] for prompt in prompts
    }
    while engine.busy:
        for update in engine.step():
            replies[update.request] += update.token_ids
    return replies
