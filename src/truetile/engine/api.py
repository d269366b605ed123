"""Loading a model and generating from it."""

import hashlib
import struct
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from truetile.checkpoints.locate import open_checkpoint
from truetile.checkpoints.source import Progress, silent
from truetile.checkpoints.tokenizer import TextStream, Tokenizer
from truetile.engine.loading import build_runner
from truetile.engine.placement import Budget, Limits, choose_device, default_dtype, parse_dtype, what_runs
from truetile.engine.runner import Runner
from truetile.engine.sampling import Sampling, expect_integer, is_integer
from truetile.engine.scheduler import Generation, Scheduler
from truetile.errors import InputError
from truetile.models.config import ModelConfig, describe
from truetile.models.shapes import random_weights
from truetile.models.weights import as_stored, device_bytes, load_weights
from truetile.runtime.checks import dtype_name

Prompts = str | Sequence[str | Sequence[int]]


@dataclass(frozen=True)
class Completion:
    prompt_token_ids: list[int]
    token_ids: list[int]  # the stop token included, if one ended it
    text: str  # without stop tokens and special tokens
    finish_reason: str  # "stop", or "length" at max_tokens or the context's end

    @property
    def hash(self) -> str:
        """The first 16 hex digits of the SHA-256 of `token_ids` as little-endian int32."""
        return hashlib.sha256(struct.pack(f"<{len(self.token_ids)}i", *self.token_ids)).hexdigest()[:16]


@dataclass(frozen=True)
class Delta:
    """What one token adds to the text of prompt `index`. It is empty while a character is incomplete."""

    index: int
    text: str
    completion: Completion | None = None  # set in a prompt's last delta


class Engine:
    """A loaded model. Streams that are open at once, in one thread or several, share its batches."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer | None, limits: Limits) -> None:
        self._runner, self._tokenizer = runner, tokenizer
        self._scheduler = Scheduler(runner.cache, limits.max_batch, limits.chunk_tokens)
        self._stepping = threading.Lock()
        self._config = runner.decoder.config
        self.context = runner.context
        dtype = dtype_name(runner.decoder.weights.final_norm.dtype)
        self.description = f"{self._config.family} in {dtype}, running {what_runs(runner.device)}"

    def generate(
        self,
        prompts: Prompts,
        *,
        raw: bool = False,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Completion | list[Completion]:
        """Complete one text, or each of a list of texts and lists of token ids.

        A text becomes a user's turn in the model's chat template unless `raw`. Temperature 0 is greedy, and top_k 0
        and top_p 1 are off. Every prompt uses the same seed, so its tokens do not depend on its place in the list.
        """
        deltas = self.stream(
            prompts, raw=raw, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
        )
        with closing(deltas):
            ended = {delta.index: delta.completion for delta in deltas if delta.completion is not None}
        return ended[0] if isinstance(prompts, str) else [ended[index] for index in range(len(ended))]

    def stream(
        self,
        prompts: Prompts,
        *,
        raw: bool = False,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> Generator[Delta, None, None]:
        """As `generate`, a token at a time. Bad arguments raise at once. Closing or dropping it frees its pages."""
        sampling = Sampling(temperature, top_k, top_p, seed)
        expect_integer("max_tokens", max_tokens, 0)
        if not isinstance(prompts, str | list | tuple):
            raise InputError(f"prompts must be a str or a list, and is a {type(prompts).__name__}")
        stop_tokens = self._tokenizer.stop_tokens if self._tokenizer else frozenset()
        generations = []
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
            token_ids = self._prompt_tokens(f"prompt {index}", prompt, raw)
            generation = Generation(token_ids, min(len(token_ids) + max_tokens, self.context), sampling, stop_tokens)
            if len(token_ids) in (0, generation.limit):
                generation.finish_reason = "length" if token_ids else "stop"
            generations.append(generation)
        return self._deltas(generations)

    def _prompt_tokens(self, name: str, prompt: str | Sequence[int], raw: bool) -> list[int]:
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise InputError(f"{name} is text and this model has no tokenizer: pass a list of token ids")
            prompt = self._tokenizer.encode(prompt, raw=raw)
        elif not isinstance(prompt, list | tuple):
            raise InputError(f"{name} must be a str or a list of token ids, and is a {type(prompt).__name__}")
        if len(prompt) > self.context:
            bound = "the model's context" if self.context == self._config.context else "the cache (cache_tokens)"
            raise InputError(f"{name} has {len(prompt):,} tokens and {bound} holds {self.context:,}: shorten it")
        for token in prompt:
            if not (is_integer(token) and 0 <= token < self._config.vocabulary):
                last = self._config.vocabulary - 1
                raise InputError(f"{name} holds {token!r}, and this model's token ids are integers from 0 to {last:,}")
        return list(map(int, prompt))

    def _deltas(self, generations: list[Generation]) -> Generator[Delta, None, None]:
        readers = deque(_Reader(index, each, self._tokenizer) for index, each in enumerate(generations))
        started: list[_Reader] = []
        self._scheduler.waiting.extend(generations)
        try:
            while readers or started:
                with self._stepping:
                    # Another stream's steps may have done this one's work.
                    if not any(reader.has_news for reader in started) and not (readers and readers[0].has_news):
                        chunks = self._scheduler.next_step()
                        self._scheduler.advance(chunks, self._runner.run(chunks).tokens)
                    while readers and readers[0].has_news:  # prompts start in order
                        started.append(readers.popleft())
                    deltas = [delta for reader in started for delta in reader.read()]
                    started = [reader for reader in started if not reader.generation.finish_reason]
                yield from deltas
        finally:
            for generation in generations:
                generation.finish_reason = generation.finish_reason or "cancelled"
            # The garbage collector may close a stream in the middle of a step. The next step then frees the pages.
            if self._stepping.acquire(blocking=False):
                try:
                    self._scheduler.retire()
                finally:
                    self._stepping.release()


class _Reader:
    """Turns a generation's new tokens into deltas."""

    def __init__(self, index: int, generation: Generation, tokenizer: Tokenizer | None) -> None:
        self.index, self.generation = index, generation
        self.prompt_length = self.seen = len(generation.token_ids)
        self.stream = None if tokenizer is None else TextStream(tokenizer)
        self.pieces: list[str] = []

    @property
    def has_news(self) -> bool:
        return self.seen < len(self.generation.token_ids) or self.generation.finish_reason is not None

    def read(self) -> list[Delta]:
        token_ids, reason = self.generation.token_ids, self.generation.finish_reason
        pieces = [self.stream.push(token) if self.stream else "" for token in token_ids[self.seen :]]
        self.seen = len(token_ids)
        self.pieces += pieces
        deltas = [Delta(self.index, piece) for piece in pieces]
        if reason is not None:
            rest = self.stream.rest() if self.stream else ""
            prompt, new = token_ids[: self.prompt_length], token_ids[self.prompt_length :]
            completion = Completion(prompt, new, "".join(self.pieces) + rest, reason)
            deltas[-1:] = [Delta(self.index, "".join(pieces[-1:]) + rest, completion)]
        return deltas


def load(
    model: str | Path,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    cache_tokens: int | None = None,
    max_batch: int = Limits.max_batch,
    chunk_tokens: int = Limits.chunk_tokens,
) -> Engine:
    """Load a model, on a GPU if there is one, and compile every kernel that it needs.

    `model` is a folder, a GGUF file, a hub repository, or one of its GGUF files by tag, as in "owner/name:Q4_K_M".
    `progress` gets (stage, done, total). The cache holds `cache_tokens`, or else is sized from free memory. A step
    runs at most `max_batch` prompts and `chunk_tokens` tokens.
    """
    limits, progress = Limits(max_batch, chunk_tokens, cache_tokens), progress or silent
    dtype, device = parse_dtype(dtype), choose_device(device)
    checkpoint = open_checkpoint(model, progress)
    config = describe(checkpoint.config())
    budget = Budget(config, dtype or default_dtype(config, device), device, limits)
    budget.cache_pages(loaded=False)  # before any weight is downloaded
    tokenizer, tensors = checkpoint.tokenizer(), checkpoint.tensors()
    config = as_stored(config, tensors)
    dtype = dtype or default_dtype(config, device)
    budget = Budget(config, dtype, device, limits, device_bytes(config, dtype, tensors))
    runner = build_runner(budget, partial(load_weights, tensors=tensors, progress=progress), progress)
    return Engine(runner, tokenizer, limits)


def load_random(
    config: ModelConfig,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    progress: Progress = silent,
    **sizes: Any,
) -> Engine:
    """For benchmarks and tests: as `load`, with random weights. Prompts are token ids, and no token stops them."""
    limits, device = Limits(**sizes), choose_device(device)
    budget = Budget(config, parse_dtype(dtype) or default_dtype(config, device), device, limits)
    return Engine(build_runner(budget, random_weights, progress), None, limits)
