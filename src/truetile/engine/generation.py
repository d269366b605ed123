"""One sequence's state, and the chunks of it that steps run."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from truetile.engine.sampling import Sampling
from truetile.engine.tally import History, Tally
from truetile.engine.text import Transcript

NO_SLOT = -1


class Logprob(NamedTuple):
    """A token's log-probability under the model's own logits, before any sampling option."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens at its position, best first


class Chunk(NamedTuple):
    """A run of one sequence's tokens within a step."""

    token_ids: list[int]
    start: int  # the first token's position
    pages: Sequence[int]  # all of the sequence's
    sampling: Sampling | None  # None unless the next token is to be drawn
    awaits: int | None = None  # the row of the last step that draws this chunk's one token
    history: History | None = None
    logprobs: int | None = None  # if the draw's log-probability is wanted, with how many top tokens
    scored: Sequence[int] = ()  # the prompt tokens that the last rows before any draw predict
    prompt_logprobs: int | None = None
    drafted: bool = False  # its one token is a guess, and follows the chunk before it
    following: int = 0  # the prompt's next token, if none is drawn
    reads: int = NO_SLOT  # the recurrent state that it starts from, unless it is drafted
    writes: Mapping[int, int] = {}  # the slots that get the recurrent state after some of its tokens, by position


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(len(chunk.token_ids) == 1 and chunk.sampling is not None for chunk in chunks)


@dataclass(eq=False)
class Generation:
    """One prompt and what has followed it so far."""

    token_ids: list[int]
    prompt_length: int
    limit: int  # the length, prompt included, at which it ends
    sampling: Sampling
    stop_tokens: frozenset[int] = frozenset()
    transcript: Transcript | None = None
    wants_logprobs: int | None = None
    wants_prompt_logprobs: int | None = None
    salt: bytes = b""  # it shares pages only with generations that have the same

    pieces: list[str] = field(default_factory=list)  # of text, one for each new token
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    probes: list[int] = field(default_factory=list)  # of each new token's logits, while the runner has a probe
    reused: int | None = None  # how many prompt tokens were cached when it first ran
    finish_reason: str | None = None  # set within a step, or by `Scheduler.cancel`, so that a sweep follows

    # These count a step from when it is planned, and not from when it has run.
    pages: Sequence[int] = ()  # replaced and never changed, since chunks hold it
    cached: int = 0  # tokens that have their keys and values in the cache
    scored: int = 0  # prompt tokens that have their log-probabilities
    ahead: int = 0  # tokens that are drawn and have not reached the host
    row: int = 0  # of the last of those, in its step
    published: int = 0  # pages

    _page_keys: list[bytes] = field(default_factory=list)
    _tally: Tally | None = None

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.ahead

    @property
    def goal(self) -> int:
        """How many tokens must be cached for it to go on. The very last is never run."""
        return min(self.length, self.limit - 1)

    @property
    def is_scoring(self) -> bool:
        return self.wants_prompt_logprobs is not None and self.scored < self.prompt_length - 1

    def add_pages(self, pages: Sequence[int]) -> None:
        """They are kept as an array, which fills a row of a page table in one copy."""
        self.pages = array("i", self.pages) + array("i", pages)

    def page_key(self, page: int, size: int) -> bytes:
        """Names a full page by its tokens and, through the key of the page before it, all earlier ones."""
        keys = self._page_keys
        for index in range(len(keys), page + 1):
            tokens = array("i", self.token_ids[index * size : (index + 1) * size])
            keys.append(hashlib.sha256((keys[-1] if keys else self.salt) + tokens.tobytes()).digest())
        return keys[page]

    def forget_keys(self, pages: int) -> None:
        """For when its tokens have changed after so many pages."""
        del self._page_keys[pages:]

    def history(self, draft: Sequence[int] = ()) -> History | None:
        if not self.sampling.penalises:
            return None
        self._tally = self._tally or Tally(self.token_ids[: self.prompt_length])
        return self._tally.history(self.token_ids, draft)

    def accept(self, token: int, logprob: Logprob | None, probe: int | None) -> None:
        reason = "stop" if token in self.stop_tokens else "length" if len(self.token_ids) + 1 == self.limit else None
        piece, stopped = self.transcript.push(token, reason is not None) if self.transcript else ("", False)
        self.token_ids.append(token)
        if logprob is not None:
            self.logprobs.append(logprob)
        if probe is not None:
            self.probes.append(probe)
        self.pieces += [piece]  # the token counts from here on, and no call follows in which an interrupt could land
        if stopped or reason:
            self.finish_reason = "stop" if stopped else reason

    def recover(self) -> None:
        """After a step has failed at any point: keep the tokens that have their text, and nothing that is cached."""
        count = len(self.pieces)
        del self.token_ids[self.prompt_length + count :], self.logprobs[count:], self.probes[count:]
        self.pages, self.cached, self.published, self.ahead = (), 0, 0, 0
        self.scored, self._tally = len(self.prompt_logprobs), None
        if self.transcript is not None:
            self.transcript.replay(self.token_ids[self.prompt_length :])
