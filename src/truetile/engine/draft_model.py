"""Drafts from a small model with the same vocabulary."""

import secrets
from collections.abc import Mapping, Sequence

from truetile.engine.drafts import ROW_COST
from truetile.engine.generation import Generation, Logprob
from truetile.engine.limits import Limits
from truetile.engine.loop import Loop
from truetile.engine.runner import Runner
from truetile.engine.tally import History

_STEP_COST = 0.1  # of a step of any model, however small, as a share of the large model's


class _Twin(Generation):
    """A sequence as the small model has it. At its limit it pauses and keeps its pages, where another would end."""

    def __init__(self, original: Generation, salt: bytes) -> None:
        super().__init__([], original.prompt_length, 0, original.sampling, salt=salt)
        self.original, self.agreed = original, 0  # so many tokens are the original's, and the rest is a draft

    def history(self, draft: Sequence[int] = ()) -> History | None:
        return self.original.history(self.token_ids[self.agreed :])

    def accept(self, token: int, logprob: Logprob | None, probe: int | None) -> None:
        self.token_ids.append(token)

    def follow(self, count: int) -> int:
        """Take the original's new tokens, to draft `count` more. Returns how many have not changed and need not run."""
        new, kept = self.original.token_ids[self.agreed :], self.agreed
        for guess, token in zip(self.token_ids[self.agreed :], new, strict=False):
            if guess != token:
                break
            kept += 1
        self.token_ids[self.agreed :] = new
        self.agreed, self.limit = len(self.token_ids), len(self.token_ids) + count
        return min(kept, self.agreed - 1)


class DraftModel:
    """Each sequence has a twin in the small model's cache, which goes back to where its last draft went wrong.

    It draws with the sequence's own seed and positions, so both models see the same noise and often agree even when
    they sample. A twin goes back by way of the prefix cache, where it finds only its own unless `shares_prefixes`.
    """

    def __init__(self, runner: Runner, limits: Limits, relative_size: float, shares_prefixes: bool = True) -> None:
        self.cost = ROW_COST + _STEP_COST + relative_size
        self._loop, self._shares_prefixes = Loop(runner, limits), shares_prefixes
        self._twins: dict[Generation, _Twin] = {}

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        try:
            return self._propose(wanted)
        except BaseException:  # a twin may be half rewound, or await a token that no longer follows
            self._loop.restart()
            self._loop.scheduler.waiting.clear()
            self._twins.clear()
            raise

    def _propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        scheduler, context = self._loop.scheduler, self._loop.runner.context
        wanted = {each: count for each, count in wanted.items() if len(each.token_ids) + count <= context}
        for each in [each for each in self._twins if each not in wanted]:
            scheduler.remove(self._twins[each])
            if each.finish_reason or not each.pages:  # or it was preempted
                del self._twins[each]
        drafting = [self._resume(each, count) for each, count in wanted.items()]
        while any(len(twin.token_ids) < twin.limit for twin in drafting):
            self._loop.step()
            if scheduler.waiting:  # for room that paused twins would never give up
                for twin in drafting:
                    if len(twin.token_ids) == twin.limit:
                        scheduler.remove(twin)
        return {twin.original: twin.token_ids[twin.agreed :] for twin in drafting}

    def _resume(self, original: Generation, count: int) -> _Twin:
        if (twin := self._twins.get(original)) is None:
            salt = b"" if self._shares_prefixes else secrets.token_bytes(32)
            twin = self._twins[original] = _Twin(original, salt)
        self._loop.scheduler.rewind(twin, twin.follow(count))
        return twin
