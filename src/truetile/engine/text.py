"""A reply's text, a token at a time, up to the first stop string."""

from collections.abc import Sequence

from truetile.checkpoints.text_stream import TextStream
from truetile.checkpoints.tokenizer import Tokenizer


class Transcript:
    """Its pieces join to the decoded tokens, cut where the first stop string starts."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], continuing: bool = False) -> None:
        self._tokenizer, self._stops, self._continuing = tokenizer, tuple(stops), continuing
        self._longest = max(map(len, stops), default=0)
        self.replay(())

    def replay(self, tokens: Sequence[int]) -> None:
        """Be as after pushing just these tokens."""
        self._stream = TextStream(self._tokenizer, self._continuing)
        self._held = ""  # it may be the start of a stop string
        for token in tokens:
            self.push(token, last=False)

    def push(self, token: int, last: bool) -> tuple[str, bool]:
        """The text that this token settles, and whether it completes a stop string."""
        text = self._held + self._stream.push(token)
        whole = text + self._stream.rest() if last or self._spells_a_stop(text) else text
        if starts := [start for stop in self._stops if (start := whole.find(stop)) >= 0]:
            return whole[: min(starts)], True
        if last:
            return whole, False
        settled = min((_unfinished(text, stop) for stop in self._stops), default=len(text))
        self._held = text[settled:]
        return text[:settled], False

    def _spells_a_stop(self, text: str) -> bool:
        """The stream holds back whole characters too, such as a newline that is spelt as a byte."""
        spelt = self._stream.spelt
        if not (spelt and self._stops):
            return False
        # They grow at their end, or a bad byte turns them all into replacement characters.
        first, last = text + "".join(spelt[: self._longest]), "".join(spelt[-self._longest :])
        return any(stop in first or stop in last for stop in self._stops)


def _unfinished(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(len(text) - len(stop), 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
