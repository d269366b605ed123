"""Which tokens a sequence holds, counted as they come, so that no draw's penalties read the whole sequence."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class History(NamedTuple):
    """The distinct tokens before a draw."""

    in_prompt: np.ndarray
    in_reply: np.ndarray
    counts: np.ndarray  # of each in the reply


class Tally:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._in_prompt, self._length = np.unique(np.asarray(prompt, np.int32)), len(prompt)
        self._in_reply, self._counts = array("i"), array("i")
        self._places: dict[int, int] = {}

    def history(self, token_ids: Sequence[int], draft: Sequence[int]) -> History:
        """After the prompt and its reply so far, which only ever grow, and then a draft, which is not remembered."""
        for token in token_ids[self._length :]:
            _count(token, self._places, self._in_reply, self._counts)
            self._length += 1
        in_reply, counts = self._in_reply[:], self._counts[:]
        places = {token: self._places[token] for token in draft if token in self._places}
        for token in draft:
            _count(token, places, in_reply, counts)
        return History(self._in_prompt, np.asarray(in_reply), np.asarray(counts))


def _count(token: int, places: dict[int, int], tokens: "array[int]", counts: "array[int]") -> None:
    if (place := places.setdefault(token, len(tokens))) == len(tokens):
        tokens.append(token)
        counts.append(0)
    counts[place] += 1
