"""How the host's time and memory grow at ten times the context, the batch, the prompts and the reply.

Usage: python benchmarks/scaling.py [WORD] [--page-size 128] [--rounds 3]

WORD picks the cases that have it in their name. The engine runs as on a GPU, ahead and through graphs' inputs, with
everything that the device would do left out. Time is the process's CPU time, in the quickest round. Memory is the peak
of what Python and NumPy allocate, from the first request on. `truetile bench` times a real model.
"""

import argparse
import asyncio
import gc
import json
import time
import tracemalloc
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import tokenizers
import torch

from truetile.checkpoints.source import silent
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine import flight
from truetile.engine.api import Engine
from truetile.engine.draft_model import DraftModel
from truetile.engine.drafts import Lookup
from truetile.engine.limits import Limits
from truetile.engine.pages import PagedCache
from truetile.engine.runner import Runner
from truetile.engine.sampling import Sampling
from truetile.models.config import describe
from truetile.models.decoder import Decoder
from truetile.models.shapes import random_weights
from truetile.server.app import build_app
from truetile.server.driver import Driver

VOCABULARY, CONTEXT, STEPS = 151936, 131072, 256
SHAPE = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
HYBRID = {"model_type": "qwen3_5", "linear_key_head_dim": 2, "linear_value_head_dim": 2}
PENALTIES = Sampling(repetition_penalty=1.1, frequency_penalty=0.1)

# Does the work that is timed. If it returns a number of steps, the time is that of one.
Work = Callable[[], object]


def text(length: int, seed: int, vocabulary: int = VOCABULARY) -> list[int]:
    """Token ids whose frequencies follow Zipf's law."""
    return (vocabulary ** np.random.default_rng(seed).random(length)).astype(int).tolist()


@cache
def words(vocabulary: int) -> Tokenizer:
    codec = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0"))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return Tokenizer(codec, None, ())


class Hollow(Runner):
    """Has no cache and runs no model. Its token at each position is that of a script."""

    def __init__(self, settings: dict[str, Any], limits: Limits, page_size: int, script: list[int]) -> None:
        config, cpu = describe(settings), torch.device("cpu")
        pages = (limits.cache_tokens or limits.max_batch * config.context) // page_size
        slots = limits.useful_slots if config.recurrence else 0
        decoder = Decoder(config, random_weights(config, torch.float32, cpu), torch.empty(0))
        cache = PagedCache(config, pages, page_size, slots, torch.float32, torch.device("meta"))
        super().__init__(decoder, cache, config.context, limits)
        self.script, self.logits = torch.tensor(script, dtype=torch.int32), torch.zeros(self.max_rows, 256)
        self.record(lambda work: work, silent)

    def _forward(self, decoder: Decoder, batch: Any, draws: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.script.index_select(0, draws.positions), self.logits


def hollow_engine(
    page_size: int, vocabulary: int = VOCABULARY, hybrid: bool = False, draft: str | None = None, **sizes: int
) -> Engine:
    settings = {"model_type": "llama", "num_hidden_layers": 4, "head_dim": 8, **SHAPE, **(HYBRID if hybrid else {})}
    settings |= {"vocab_size": vocabulary, "max_position_embeddings": CONTEXT}
    limits, script = Limits(**sizes, draft_tokens=7 if draft else 0), text(CONTEXT + 1, 0, vocabulary)
    drafter = Lookup() if draft == "lookup" else None
    if draft == "model":  # which is wrong at every fifth position
        guesses = [token if position % 5 else 0 for position, token in enumerate(script)]
        drafter = DraftModel(Hollow(settings, Limits(**sizes), page_size, guesses), Limits(**sizes), 0.05)
    engine = Engine(Hollow(settings, limits, page_size, script), words(vocabulary), limits, drafter)
    engine._loop.runs_ahead = True
    return engine


def run(engine: Engine, steps: int) -> int:
    for _ in range(steps):
        engine.step()
    return steps


def finish(engine: Engine, prompts: list[list[int]], sampling: Sampling | None = None, **options: Any) -> None:
    for prompt in prompts:
        engine.submit(prompt, sampling or Sampling(), **options)
    while engine.busy:
        engine.step()


def decoding(engine: Engine, depth: int, batch: int = 8, waiting: int = 0, steps: int = STEPS, **options: Any) -> Work:
    """Steps once every prompt has been read. Lengths differ, so that sequences gain their pages in different steps."""
    prompts = [text(depth + 37 * row % 128, row + 1, engine.config.vocabulary) for row in range(batch)]
    last = [engine.submit(prompt, max_tokens=CONTEXT, **options) for prompt in prompts][-1]
    for _ in range(waiting):
        engine.submit([1, 2, 3])
    while last.seen < 8:
        engine.step()
    return partial(run, engine, steps)


def blocked(make: Callable[..., Engine], depth: int, steps: int = STEPS) -> Work:
    """Decoding, while a prompt that starts as the running one does waits for pages."""
    engine = make(cache_tokens=depth + 1024)
    work = decoding(engine, depth, 1, steps=steps)
    engine.submit(text(depth, 1, engine.config.vocabulary) + [1] * 1024)
    engine.step()
    return work


def reading(engine: Engine, length: int, count: int = 1, max_tokens: int = 1, **options: Any) -> Work:
    prompts = [text(length, seed, engine.config.vocabulary) for seed in range(count)]
    return partial(finish, engine, prompts, max_tokens=max_tokens, **options)


def generating(engine: Engine, count: int) -> Work:
    prompts = [text(32, seed, engine.config.vocabulary) for seed in range(count)]
    return partial(engine.generate, prompts, max_tokens=8)


def cancelling(engine: Engine, count: int) -> Work:
    requests = [engine.submit([1, 2, 3]) for _ in range(count)]
    return lambda: [engine.cancel(request) for request in reversed(requests)]


def serving(engine: Engine, length: int, count: int = 1, **fields: Any) -> Work:
    """Requests go straight to the application, with no socket."""
    body = json.dumps({"prompt": engine.tokenizer.decode(text(length, 1)), "max_tokens": 8} | fields).encode()
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}

    async def send(message: dict[str, Any]) -> None:
        assert message.get("status", 200) == 200

    async def ask(app: Any) -> None:
        (inbox := asyncio.Queue()).put_nowait({"type": "http.request", "body": body})
        await app(dict(scope), inbox.get, send)

    async def serve() -> None:
        driver.start()
        await asyncio.gather(*(ask(app) for _ in range(count)))
        driver.stop()

    app = build_app(driver := Driver(engine, count), "hollow", None)
    return lambda: asyncio.run(serve())


# What is timed, the usual size, and the work at a size, given a maker of engines.
CASES: list[tuple[str, int, Callable[[Any, int], Work]]] = [
    ("a step of 8, by depth", 12800, lambda make, n: decoding(make(), n)),
    ("a step of 64, by depth", 12800, lambda make, n: decoding(make(), n, 64)),
    ("a step of 8, hybrid", 12800, lambda make, n: decoding(make(hybrid=True), n)),
    ("a step of 8, stops and log-probabilities", 12800, lambda make, n: decoding(make(), n, stop="w1 x", logprobs=5)),
    ("a step of 8, penalties", 12800, lambda make, n: decoding(make(), n, sampling=PENALTIES)),
    ("a step of 8, lookup drafts", 12800, lambda make, n: decoding(make(draft="lookup"), n)),
    ("a step of 8, a draft model", 12800, lambda make, n: decoding(make(draft="model"), n, steps=64)),
    ("a step of 1, a long prompt waiting", 12800, blocked),
    ("a step, by batch", 64, lambda make, n: decoding(make(max_batch=n), 128, n)),
    ("a step of 64, by prompts waiting", 1000, lambda make, n: decoding(make(), 128, 64, n)),
    ("a prompt, by length", 12800, lambda make, n: reading(make(), n)),
    ("a prompt, hybrid", 12800, lambda make, n: reading(make(hybrid=True), n)),
    ("a prompt, scored", 12800, lambda make, n: reading(make(), n, prompt_logprobs=5)),
    ("a prompt, indexed for lookup", 12800, lambda make, n: reading(make(draft="lookup"), n, max_tokens=8)),
    ("a reply, by length", 2000, lambda make, n: reading(make(), 8, 1, n, stop="w1 x", logprobs=5)),
    ("a reply, penalties", 2000, lambda make, n: reading(make(), 8, 1, n, sampling=PENALTIES)),
    ("`submit` and `step`, by prompts", 1000, lambda make, n: reading(make(), 32, n, 8)),
    ("`generate`, by prompts", 1000, lambda make, n: generating(make(), n)),
    ("`cancel`, by prompts", 1000, lambda make, n: cancelling(make(), n)),
    ("the server, by a prompt's length", 12800, lambda make, n: serving(make(), n)),
    ("the server, by a stream's length", 2000, lambda make, n: serving(make(), 8, max_tokens=n, stream=True)),
    ("the server, by requests at once", 100, lambda make, n: serving(make(), 32, n)),
]


def seconds(prepare: Callable[[], Work]) -> float:
    work = prepare()
    gc.collect()
    start = time.process_time()
    steps = work()
    return (time.process_time() - start) / (steps if isinstance(steps, int) else 1)


def peak_bytes(case: Callable[[Any, int], Work], make: Callable[..., Engine], size: int) -> int:
    def traced(**options: Any) -> Engine:
        engine = make(**options)
        tracemalloc.start()
        return engine

    case(traced, size)()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def skip_what_follows_the_logits() -> None:
    script = torch.tensor(text(CONTEXT + 1, 0), dtype=torch.int32)
    flight.edits = SimpleNamespace(penalise=lambda *tensors: None, shift=lambda *tensors: None)
    flight.sample = lambda logits, *draws: script.index_select(0, draws[-1])
    flight.logprobs = lambda logits, tokens, top: (tokens[:, None].expand(-1, 1 + top), logits[:, : 1 + top])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--page-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    make = partial(hollow_engine, given.page_size)
    skip_what_follows_the_logits()
    words(VOCABULARY)
    gc.freeze()  # as `truetile serve` does
    print("| Case | Usual size | ms | At ten times | MiB | At ten times |\n|---|---|---|---|---|---|")
    for name, usual, case in CASES:
        if given.word in name:
            sizes = (usual, 10 * usual)
            times = [min(seconds(partial(case, make, size)) for _ in range(given.rounds)) for size in sizes]
            cells = [f"{1e3 * each:.{2 if each < 0.01 else 0}f}" for each in times]
            cells += [f"{peak_bytes(case, make, size) / 2**20:.1f}" for size in sizes]
            print(f"| {name} | {usual:,} | {' | '.join(cells)} |", flush=True)
    gc.unfreeze()


if __name__ == "__main__":
    main()
