"""Loading a model and generating from it."""

import hashlib
import logging
import struct
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from truetile.checkpoints.source import Progress, silent
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.drafts import Drafter
from truetile.engine.fingerprint import fingerprint
from truetile.engine.generation import Generation
from truetile.engine.limits import Limits
from truetile.engine.loading import MakeWeights, build, from_checkpoint, from_shape
from truetile.engine.loop import Loop
from truetile.engine.placement import choose_device, parse_dtype, what_runs
from truetile.engine.requests import Logprob, Order, Prompt, Request, Update
from truetile.engine.runner import Runner
from truetile.engine.sampling import Sampling, expect_integer
from truetile.engine.scheduler import Counters
from truetile.errors import InputError
from truetile.models.config import ModelConfig
from truetile.models.shapes import random_weights
from truetile.runtime.checks import dtype_name

Prompts = str | Sequence[Prompt]

_GREEDY = Sampling()
_LOOKUP, _HEAD = "lookup", "head"
_DRAFT_TOKENS, _MOST_DRAFT_TOKENS = 7, 63

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Completion:
    prompt_token_ids: list[int]
    token_ids: list[int]  # the stop token included, if one ended it
    text: str  # without stop tokens and special tokens, and cut before a stop string
    finish_reason: str  # "stop", or "length" at max_tokens or the context's end
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # for each prompt token but the first

    @property
    def hash(self) -> str:
        """The first 16 hex digits of the SHA-256 of `token_ids` as little-endian int32."""
        return token_hash(self.token_ids)


def token_hash(token_ids: Sequence[int]) -> str:
    return hashlib.sha256(struct.pack(f"<{len(token_ids)}i", *token_ids)).hexdigest()[:16]


@dataclass(frozen=True)
class Delta:
    """What one token adds to the text of prompt `index`. It is empty while a character is incomplete."""

    index: int
    text: str
    completion: Completion | None = None  # set in a prompt's last delta


class Engine:
    """A loaded model. Requests, and streams that are open at once in one thread or several, share its batches."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer | None, limits: Limits, drafter: Drafter | None = None
    ) -> None:
        self._runner, self._loop = runner, Loop(runner, limits, drafter)
        self._scheduler = self._loop.scheduler
        self._stepping = threading.Lock()
        self._submitted: dict[Generation, Request] = {}
        self._touched: dict[Generation, None] = {}  # those of them that may have news, so that no step reads the queue
        self.tokenizer, self.config, self.context = tokenizer, runner.decoder.config, runner.context
        self.device, self.dtype = runner.device, runner.decoder.weights.embedding.dtype
        self.weights, self.page_size = runner.decoder.weights, runner.cache.page_size
        self.description = f"{self.config.family} in {dtype_name(self.dtype)}, running {what_runs(runner.device)}"

    @cached_property
    def fingerprint(self) -> str:
        """16 hex digits that change with whatever fixes the logits' bits, and with no limit or draft."""
        return fingerprint(self._runner.decoder)

    def generate(self, prompts: Prompts, **options: Any) -> Completion | list[Completion]:
        """Complete one text, or each of a list of texts and lists of token ids. The options are those of `stream`."""
        with closing(self.stream(prompts, **options)) as deltas:
            ended = {delta.index: delta.completion for delta in deltas if delta.completion is not None}
        return ended[0] if isinstance(prompts, str) else [ended[index] for index in range(len(ended))]

    def stream(
        self,
        prompts: Prompts,
        *,
        raw: bool = False,
        max_tokens: int = 256,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        **sampling: Any,
    ) -> Generator[Delta, None, None]:
        """As `generate`, a token at a time. Bad arguments raise at once. Closing or dropping it frees its pages.

        A text becomes a user's turn in the model's chat template unless `raw`. The other keywords are the fields of
        `Sampling`. Every prompt uses the same seed, so its tokens do not depend on its place in the list.
        """
        order = self._order(Sampling(**sampling), raw, max_tokens, stop, ignore_eos, logprobs, prompt_logprobs)
        if not isinstance(prompts, str | list | tuple):
            raise InputError(f"prompts must be a str or a list, and is a {type(prompts).__name__}")
        listed = [prompts] if isinstance(prompts, str) else prompts
        return self._deltas([order.request(f"prompt {index}", prompt) for index, prompt in enumerate(listed)])

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling = _GREEDY,
        *,
        raw: bool = False,
        max_tokens: int = 256,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> Request:
        """Queue one prompt, whose results `step` will return. Whatever is wrong with it raises InputError here."""
        order = self._order(sampling, raw, max_tokens, stop, ignore_eos, logprobs, prompt_logprobs)
        request = order.request("prompt", prompt)
        with self._stepping:
            self._scheduler.add([request.generation])
            self._submitted[request.generation] = request
            if request.has_news:
                self._touched[request.generation] = None
        return request

    def cancel(self, request: Request) -> None:
        """Free a request's pages. It gets no more updates."""
        with self._stepping:
            self._submitted.pop(request.generation, None)
            self._touched.pop(request.generation, None)
            self._scheduler.cancel(request.generation)
            self._scheduler.sweep()

    @property
    def busy(self) -> bool:
        """Whether any submitted request has an update to come."""
        return bool(self._submitted)

    def step(self) -> list[Update]:
        """Wait for one step of the model, and return an update for each submitted request that has news."""
        seen: dict[Request, int] = {}
        try:
            with self._stepping:
                self._advance()
                seen = {each: each.seen for each in map(self._submitted.get, self._touched) if each and each.has_news}
                updates = [request.read() for request in seen]
                self._touched.clear()
                for update in updates:
                    if update.finish_reason is not None:
                        del self._submitted[update.request.generation]
        except BaseException:  # the caller gets no update, so the next step has to make them again
            with self._stepping:
                for request, count in seen.items():
                    request.seen = count
                    self._submitted[request.generation], self._touched[request.generation] = request, None
            raise
        return updates

    def counters(self) -> Counters:
        return self._scheduler.counters()

    def _advance(self) -> None:
        try:
            self._touched |= {each: None for each in self._loop.step() if each in self._submitted}
        except BaseException:  # some may have had their tokens
            self._touched = dict.fromkeys(self._submitted)
            raise

    def _order(self, *options: Any) -> Order:
        return Order(self.config, self.context, self.tokenizer, *options)

    def _deltas(self, requests: list[Request]) -> Generator[Delta, None, None]:
        queued = deque(enumerate(requests))
        started: list[tuple[int, Request]] = []
        try:
            with self._stepping:
                self._scheduler.add(request.generation for request in requests)
            while queued or started:
                with self._stepping:
                    # Another stream's steps may have done this one's work.
                    if not any(request.has_news for _, request in started) and not (queued and queued[0][1].has_news):
                        self._advance()
                    while queued and queued[0][1].has_news:  # prompts start in order
                        started.append(queued.popleft())
                    deltas = [delta for index, request in started for delta in _read(index, request)]
                    started = [(index, request) for index, request in started if not request.generation.finish_reason]
                yield from deltas
        finally:
            for request in requests:
                self._scheduler.cancel(request.generation)
            # The garbage collector may close a stream in the middle of a step. The next step then frees the pages.
            if self._stepping.acquire(blocking=False):
                try:
                    self._scheduler.sweep()
                finally:
                    self._stepping.release()


def _read(index: int, request: Request) -> list[Delta]:
    generation = request.generation
    deltas = [Delta(index, piece) for piece in generation.pieces[request.seen :]]
    request.seen += len(deltas)
    if generation.finish_reason is not None:
        whole = Request(generation).read()
        fields = (whole.token_ids, whole.text, generation.finish_reason, whole.logprobs, whole.prompt_logprobs)
        deltas[-1:] = [Delta(index, deltas[-1].text if deltas else "", Completion(request.prompt_token_ids, *fields))]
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
    prefix_cache: bool = True,
    draft: str | Path | None = None,
    draft_tokens: int | None = None,
    state_slots: int | None = None,
) -> Engine:
    """Load a model, on a GPU if there is one, and compile every kernel that it needs.

    `model` is a folder, a GGUF file, a hub repository, or one of its GGUF files by tag, as in "owner/name:Q4_K_M".
    `progress` gets (stage, done, total). The cache holds `cache_tokens`, or else is sized from free memory. A step
    runs at most `max_batch` prompts and `chunk_tokens` tokens. `draft` is "lookup", "head" for the checkpoint's own
    prediction head, or a small model with the same vocabulary, and guesses up to `draft_tokens` (7) ahead. Neither it
    nor `prefix_cache` changes a token. A hybrid model keeps `state_slots` recurrent states, snapshots included.
    """
    if not isinstance(draft, str | Path | None):
        raise InputError(f"draft must be None, 'lookup', 'head' or a model's name or path, and is {draft!r:.40}")
    limits = Limits(
        max_batch, chunk_tokens, cache_tokens, prefix_cache, _draft_tokens(draft, draft_tokens), state_slots
    )
    setting = (parse_dtype(dtype), choose_device(device))
    progress = progress or silent
    target = from_checkpoint(model, *setting, limits, progress, head=draft == _HEAD)
    small = None
    if draft is not None and draft not in (_LOOKUP, _HEAD):
        small = from_checkpoint(draft, *setting, replace(limits, state_slots=None), progress)
    runner, drafter = build(target, small, progress)
    return Engine(runner, target.tokenizer, limits, drafter)


def load_random(
    config: ModelConfig,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    progress: Progress = silent,
    draft: str | ModelConfig | None = None,
    draft_tokens: int | None = None,
    make_weights: MakeWeights = random_weights,
    tokenizer: Tokenizer | None = None,
    **sizes: Any,
) -> Engine:
    """For benchmarks and tests: as `load`, with random weights. Without a tokenizer, prompts are token ids."""
    if draft not in (None, _LOOKUP, _HEAD) and not isinstance(draft, ModelConfig):
        raise InputError(f"draft must be None, 'lookup', 'head' or a shape for random weights, and is {draft!r:.40}")
    limits = Limits(**sizes, draft_tokens=_draft_tokens(draft, draft_tokens))
    setting = (parse_dtype(dtype), choose_device(device), limits)
    config = config.with_predictor() if draft == _HEAD else config
    small = from_shape(draft, make_weights, *setting) if isinstance(draft, ModelConfig) else None
    runner, drafter = build(from_shape(config, make_weights, *setting), small, progress)
    return Engine(runner, tokenizer, limits, drafter)


def _draft_tokens(draft: object, tokens: int | None) -> int:
    if tokens is not None:
        expect_integer("draft_tokens", tokens, 1, _MOST_DRAFT_TOKENS)
        if draft is None:  # not an error, since programs pass it with a draft that may be None
            _log.warning("truetile drafts nothing: draft_tokens needs a draft, such as 'lookup'")
    return 0 if draft is None else tokens or _DRAFT_TOKENS
