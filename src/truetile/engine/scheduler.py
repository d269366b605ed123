"""Which tokens of which sequences run in each step. It touches no tensor."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from truetile.engine.pages import PagedCache
from truetile.engine.sampling import Sampling


class Chunk(NamedTuple):
    """A run of one sequence's tokens within a step."""

    token_ids: list[int]
    start: int  # the first token's position
    pages: tuple[int, ...]  # all of the sequence's
    sampling: Sampling | None  # None while more of the prompt follows


@dataclass(eq=False)
class Generation:
    """One prompt and what has followed it so far."""

    token_ids: list[int]
    limit: int  # the length, prompt included, at which it ends
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    cached: int = 0  # how many tokens have their keys and values in the cache
    pages: tuple[int, ...] = ()
    finish_reason: str | None = None  # whoever sets it ends the generation


class Scheduler:
    """First come, first served. A generation starts once it has every page that it could need, so none can stall."""

    def __init__(self, cache: PagedCache, max_batch: int, chunk_tokens: int) -> None:
        self.cache, self.chunk_tokens = cache, chunk_tokens
        self.max_batch = min(max_batch, chunk_tokens)
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []

    def next_step(self) -> list[Chunk]:
        """A chunk for each of the first running generations. Prompts end in order, so decodes come first."""
        self.retire()
        self._admit()
        chunks, room = [], self.chunk_tokens
        for generation in self.running:
            start = generation.cached
            token_ids = generation.token_ids[start : start + room]
            complete = start + len(token_ids) == len(generation.token_ids)
            chunks.append(Chunk(token_ids, start, generation.pages, generation.sampling if complete else None))
            room -= len(token_ids)
            if room == 0:
                break
        return chunks

    def advance(self, chunks: list[Chunk], sampled: list[int]) -> None:
        """Record a step that has run, given a token for each chunk that asked for one."""
        tokens = iter(sampled)
        for generation, chunk in zip(self.running, chunks, strict=False):
            generation.cached += len(chunk.token_ids)
            if chunk.sampling is not None:
                generation.token_ids.append(token := next(tokens))
                if token in generation.stop_tokens:
                    generation.finish_reason = "stop"
                elif len(generation.token_ids) == generation.limit:
                    generation.finish_reason = "length"

    def retire(self) -> None:
        """Free the pages of every generation that has ended."""
        for generation in [generation for generation in self.running if generation.finish_reason]:
            self.running.remove(generation)
            self.cache.give_back(generation.pages)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_batch:
            generation = self.waiting[0]
            if generation.finish_reason is None:
                pages = self.cache.take(generation.limit - 1)  # the last token is never run
                if pages is None:
                    return
                generation.pages = pages
                self.running.append(generation)
            self.waiting.popleft()
