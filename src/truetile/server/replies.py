"""The JSON of a reply. An unstreamed choice is the chunk of all its updates joined, so the two cannot differ."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from truetile.engine.requests import Logprob, Update
from truetile.server import logprobs
from truetile.server.bodies import ChatBody, CompletionBody, Generating
from truetile.server.driver import Job, News
from truetile.server.logprobs import Offsets, Spellings

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
DONE = "data: [DONE]\n\n"


def event(content: dict[str, Any]) -> str:
    return f"data: {_to_json(content)}\n\n"


class Reply(ABC):
    ID: str
    WHOLE: str
    CHUNK: str

    def __init__(self, body: Generating, job: Job, served: dict[str, str], spellings: Spellings | None) -> None:
        """`served` holds the fields that name the model."""
        self.body, self.job, self.spellings = body, job, spellings
        self.head = {"id": self.ID + secrets.token_hex(12), "object": self.CHUNK, "created": int(time.time()), **served}
        self.with_usage = body.stream_options is not None and body.stream_options.include_usage
        # What every chunk repeats is encoded once.
        self._opening = event(self.head | ({"usage": None} if self.with_usage else {})).rstrip()[:-1] + ',"choices":['
        self.unfinished, self.new_tokens = len(job.choices), 0
        self.begun: set[int] = set()

    def count(self, news: News) -> None:
        for _, update in news:
            self.new_tokens += len(update.token_ids)
            self.unfinished -= update.finish_reason is not None

    def events(self, news: News) -> str:
        """A chunk for each update, and after the last of all, the end of the stream."""
        text = "".join(f"{self._opening}{_to_json(self._choice(index, update))}]}}\n\n" for index, update in news)
        if self.unfinished:
            return text
        return text + (event(self.head | {"choices": [], "usage": self._usage()}) if self.with_usage else "") + DONE

    def whole(self, news: News) -> str:
        updates: list[list[Update]] = [[] for _ in self.job.choices]
        for index, update in news:
            updates[index].append(update)
        choices = [self._choice(index, _joined(own)) for index, own in enumerate(updates)]
        return _to_json(self.head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()})

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        firsts = self.job.requests[:: self.body.n]
        prompt_tokens = sum(len(request.prompt_token_ids) for request in firsts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.new_tokens,
            "total_tokens": prompt_tokens + self.new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }

    def _choice(self, index: int, update: Update) -> dict[str, Any]:
        choice = {"index": index, **self._content(index, update), "finish_reason": update.finish_reason}
        self.begun.add(index)
        if self.body.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    @abstractmethod
    def _content(self, index: int, update: Update) -> dict[str, Any]:
        """A choice's text and log-probabilities."""


class CompletionReply(Reply):
    ID, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, body: Generating, job: Job, served: dict[str, str], spellings: Spellings | None) -> None:
        super().__init__(body, job, served, spellings)
        self._offsets: dict[int, Offsets] = {}

    def _content(self, index: int, update: Update) -> dict[str, Any]:
        echoing = self.body.echo and index not in self.begun
        echo = self._prompt_text(index) if echoing else ""
        if self.body.logprobs is None or self.spellings is None:
            return {"text": echo + update.text, "logprobs": None}
        tokenizer = self.spellings.tokenizer
        if index not in self.begun:
            self._offsets[index] = Offsets(tokenizer, len(echo), continuing=True)
        token_ids, offsets = update.token_ids, list(map(self._offsets[index], update.token_ids))
        entries: list[Logprob | None] = [*(update.logprobs or ())]
        if echoing:
            prompt = update.request.prompt_token_ids
            token_ids, entries = prompt + token_ids, [None, *(update.prompt_logprobs or ()), *entries]
            offsets[:0] = map(Offsets(tokenizer, 0, continuing=False), prompt)
        found = logprobs.for_completion(self.spellings, token_ids, entries, offsets)
        return {"text": echo + update.text, "logprobs": found}

    def _prompt_text(self, index: int) -> str:
        prompt = self.body.prompt[index // self.body.n]
        if isinstance(prompt, str):
            return prompt
        return "" if self.spellings is None else self.spellings.tokenizer.decode(prompt)


class ChatReply(Reply):
    ID, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def _content(self, index: int, update: Update) -> dict[str, Any]:
        message = {"content": update.text} if index in self.begun else {"role": "assistant", "content": update.text}
        found = None
        if self.body.logprobs and self.spellings is not None:
            found = logprobs.for_chat(self.spellings, update.logprobs or ())
        return {"delta" if self.body.stream else "message": message, "logprobs": found}


def _joined(updates: Sequence[Update]) -> Update:
    return Update(
        request=updates[0].request,
        text="".join(update.text for update in updates),
        token_ids=[token for update in updates for token in update.token_ids],
        logprobs=[entry for update in updates for entry in update.logprobs or ()],
        prompt_logprobs=updates[0].prompt_logprobs,
        finish_reason=updates[-1].finish_reason,
    )
