"""Log-probabilities, in the two shapes that OpenAI gives them."""

from collections.abc import Sequence
from typing import Any

from truetile.checkpoints.text_stream import TextStream
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.requests import Logprob

_LOWEST = -9999.0  # JSON has no infinity


class Spellings(dict[int, tuple[str, list[int] | None]]):
    """Each token's name and bytes, worked out when first asked for. Part of a character is named by its bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def __missing__(self, token: int) -> tuple[str, list[int] | None]:
        data = self.tokenizer.token_bytes(token)
        try:
            name = f"token_id:{token}" if data is None else data.decode()
        except UnicodeDecodeError as error:
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in error.object)
        self[token] = name, None if data is None else list(data)
        return self[token]


class Offsets:
    """Where each token in turn starts within a text. The tokens of one character all start where it does."""

    def __init__(self, tokenizer: Tokenizer, start: int, continuing: bool) -> None:
        self.stream, self.settled, self.reached = TextStream(tokenizer, continuing), start, start

    def __call__(self, token: int) -> int:
        self.reached = max(self.reached, self.settled + self.stream.held_before(token))
        self.settled += len(self.stream.push(token))
        return self.reached


def for_completion(
    spellings: Spellings, token_ids: Sequence[int], logprobs: Sequence[Logprob | None], offsets: Sequence[int]
) -> dict[str, Any]:
    def top(entry: Logprob) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in (*entry.top, (entry.token_id, entry.logprob)):
            named.setdefault(spellings[token][0], max(_LOWEST, value))  # of two tokens with one name, the likelier
        return named

    return {
        "tokens": [spellings[token][0] for token in token_ids],
        "token_logprobs": [entry and max(_LOWEST, entry.logprob) for entry in logprobs],
        "top_logprobs": [entry and top(entry) for entry in logprobs],
        "text_offset": offsets,
    }


def for_chat(spellings: Spellings, logprobs: Sequence[Logprob]) -> dict[str, Any]:
    def described(token: int, value: float) -> dict[str, Any]:
        name, data = spellings[token]
        return {"token": name, "logprob": max(_LOWEST, value), "bytes": data}

    content = [
        described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}
        for entry in logprobs
    ]
    return {"content": content, "refusal": None}
