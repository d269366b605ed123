"""Guesses at a sequence's next tokens, and when they are worth making.

A step runs each guess as one more decode of the same sequence, and keeps it only if it equals the token that was drawn
before it. So a drafter decides the speed, and never a token.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from truetile.engine.generation import Generation

ROW_COST = 0.1  # of one more row in a decode, as a share of the step

_WAIT_COST = 0.1  # of not planning the next step while a drafted one runs, likewise
_FIRST_LENGTH, _LONGEST_PAUSE = 3, 31
_MATCHES = (6, 3)  # the lengths of the endings that are looked up


class Drafter(Protocol):
    cost: float  # of guessing and checking one token, as a share of a decode step

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        """For any of these generations, up to so many tokens that may follow its `token_ids`."""


class Lookup:
    """Guesses that a sequence goes on as it did the last time that it ended in the same few tokens."""

    cost = ROW_COST

    def __init__(self) -> None:
        # How far each generation is indexed, and where each run of tokens last ended.
        self._indexes: dict[Generation, tuple[int, dict[tuple[int, ...], int]]] = {}

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        # An index is many times the size of its tokens, and a caller may keep every generation that has ended.
        self._indexes = {each: index for each, index in self._indexes.items() if each.finish_reason is None}
        return {generation: self._continuation(generation, count) for generation, count in wanted.items()}

    def _continuation(self, generation: Generation, count: int) -> list[int]:
        tokens, length = generation.token_ids, len(generation.token_ids)
        indexed, ends = self._indexes.get(generation, (0, {}))
        for size in _MATCHES:
            ends |= {tuple(tokens[end - size : end]): end for end in range(max(indexed, size), length)}
        self._indexes[generation] = length, ends
        for size in _MATCHES:
            if (end := ends.get(tuple(tokens[-size:]))) is not None:
                return [tokens[end + index % (length - end)] for index in range(count)]  # a loop goes round again
        return []


class Drafting:
    """Paces a drafter. A sequence's drafts grow while they are right, and all drafts pause after a step that lost."""

    def __init__(self, drafter: Drafter, most: int) -> None:
        self.drafter, self.most = drafter, most
        self._lengths: WeakKeyDictionary[Generation, int] = WeakKeyDictionary()
        self._pause = self._resting = 0  # in steps

    def propose(self, generations: Sequence[Generation], room: int) -> dict[Generation, list[int]]:
        """Drafts for a decode step, of at most `room` tokens in all. Each follows any token that is still awaited."""
        if self._resting:
            self._resting -= 1
            return {}
        share, wanted = min(max(room // len(generations), 1), self.most), {}
        for generation in generations:
            left = generation.limit - generation.length - 1
            if (count := min(self._lengths.get(generation, _FIRST_LENGTH), share, room, left)) > 0:
                wanted[generation], room = count + generation.ahead, room - count
        guesses = self.drafter.propose(wanted)
        return {generation: guess[generation.ahead : wanted[generation]] for generation, guess in guesses.items()}

    def learn(self, results: Mapping[Generation, tuple[int, int]], batch: int) -> None:
        """Take in how many tokens were drafted and accepted for some of a step's `batch` sequences."""
        gain = -_WAIT_COST * batch
        for generation, (drafted, accepted) in results.items():
            self._lengths[generation] = 2 * drafted + 1 if accepted == drafted else accepted + 1
            gain += accepted - self.drafter.cost * drafted
        self._pause = self._pause // 4 if gain > 0 else min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._resting = 0 if gain > 0 else self._pause
