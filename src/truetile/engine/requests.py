"""Checking what a caller asks for, and handing its results back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.generation import Generation, Logprob
from truetile.engine.sampling import Sampling, expect_integer, is_integer
from truetile.engine.text import Transcript
from truetile.errors import InputError
from truetile.models.config import ModelConfig

__all__ = ["Logprob", "Request", "Update"]

MOST_STOPS, MOST_TOP_TOKENS = 64, 20

Prompt = str | Sequence[int]


@dataclass(frozen=True)
class Update:
    """What a request has gained since its last update."""

    request: "Request"
    text: str  # empty while a character or a stop string may be incomplete
    token_ids: list[int]
    logprobs: list[Logprob] | None  # one for each token
    prompt_logprobs: list[Logprob] | None  # in the first update, for each prompt token but the first
    finish_reason: str | None  # in the last update


class Request:
    """A handle on one prompt's generation."""

    def __init__(self, generation: Generation) -> None:
        self.generation, self.prompt_token_ids = generation, generation.token_ids[: generation.prompt_length]
        self.seen = 0  # new tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the prefix cache."""
        return self.generation.reused or 0

    @property
    def has_news(self) -> bool:
        return self.seen < len(self.generation.pieces) or self.generation.finish_reason is not None

    def read(self) -> Update:
        generation, seen = self.generation, self.seen
        self.seen = len(generation.pieces)
        return Update(
            self,
            "".join(generation.pieces[seen:]),
            generation.token_ids[generation.prompt_length + seen :],
            None if generation.wants_logprobs is None else generation.logprobs[seen:],
            None if generation.wants_prompt_logprobs is None or seen else generation.prompt_logprobs,
            generation.finish_reason,
        )


@dataclass(frozen=True)
class Order:
    """What is asked of one prompt or several, checked against the model."""

    config: ModelConfig
    context: int
    tokenizer: Tokenizer | None
    sampling: Sampling
    raw: bool
    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, Sampling):
            raise InputError(f"sampling must be a Sampling, and is a {type(self.sampling).__name__}")
        self._expect_tokens("logit_bias", self.sampling.logit_bias)
        expect_integer("max_tokens", self.max_tokens, 0)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                expect_integer(name, getattr(self, name), 0, MOST_TOP_TOKENS)
        if not isinstance(self.ignore_eos, bool):
            raise InputError(f"ignore_eos must be True or False, and is {self.ignore_eos!r:.40}")
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError(f"stop must be a str or a list of them, none empty, and is {self.stop!r:.40}")
        if len(stops) > MOST_STOPS:
            raise InputError(f"stop has {len(stops):,} strings: pass at most {MOST_STOPS}")
        if stops and self.tokenizer is None:
            raise InputError("stop is text and this model has no tokenizer: leave it out")
        object.__setattr__(self, "stop", tuple(stops))

    def request(self, name: str, prompt: Prompt) -> Request:
        token_ids, tokenizer = self._prompt_tokens(name, prompt), self.tokenizer
        generation = Generation(
            token_ids,
            prompt_length=len(token_ids),
            limit=min(len(token_ids) + int(self.max_tokens), self.context),
            sampling=self.sampling,
            stop_tokens=frozenset() if tokenizer is None or self.ignore_eos else tokenizer.stop_tokens,
            transcript=None if tokenizer is None else Transcript(tokenizer, self.stop, continuing=self.raw),
            wants_logprobs=self.logprobs,
            wants_prompt_logprobs=self.prompt_logprobs,
        )
        if len(token_ids) in (0, generation.limit) and not generation.is_scoring:
            generation.finish_reason = "length" if token_ids else "stop"
        return Request(generation)

    def _prompt_tokens(self, name: str, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer is None:
                raise InputError(f"{name} is text and this model has no tokenizer: pass a list of token ids")
            prompt = self.tokenizer.encode(prompt, raw=self.raw)
        elif not isinstance(prompt, list | tuple):
            raise InputError(f"{name} must be a str or a list of token ids, and is a {type(prompt).__name__}")
        if len(prompt) > self.context:
            bound = "the model's context" if self.context == self.config.context else "the cache (cache_tokens)"
            raise InputError(f"{name} has {len(prompt):,} tokens and {bound} holds {self.context:,}: shorten it")
        self._expect_tokens(name, prompt)
        self.config.expect_text(name, prompt)
        return list(map(int, prompt))

    def _expect_tokens(self, name: str, tokens: Any) -> None:
        last = self.config.vocabulary - 1
        if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= last:
            return  # the usual case, without a Python loop
        for token in tokens:
            if not (is_integer(token) and 0 <= token <= last):
                raise InputError(f"{name} holds {token!r}, and this model's token ids are integers from 0 to {last:,}")
