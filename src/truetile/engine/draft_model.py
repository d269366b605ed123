"""Drafts from a small model with the same vocabulary."""

from collections.abc import Mapping

from truetile.engine.drafts import ROW_COST
from truetile.engine.generation import Generation
from truetile.engine.loop import Loop
from truetile.engine.placement import Limits
from truetile.engine.runner import Runner

_STEP_COST = 0.1  # of a step of any model, however small, as a share of the large model's


class DraftModel:
    """Each draft is a short generation of its own, which finds the sequence's earlier pages in its prefix cache.

    It draws with the sequence's own seed and positions, so both models see the same noise and often agree even when
    they sample.
    """

    def __init__(self, runner: Runner, limits: Limits, relative_size: float) -> None:
        self.cost = ROW_COST + _STEP_COST + relative_size
        self._loop = Loop(runner, limits)

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        twins = {
            each: Generation(list(each.token_ids), each.prompt_length, limit, each.sampling)
            for each, count in wanted.items()
            if (limit := len(each.token_ids) + count) <= self._loop.runner.context
        }
        self._loop.scheduler.add(twins.values())
        while not all(twin.finish_reason for twin in twins.values()):
            self._loop.step()
        return {each: twin.token_ids[len(each.token_ids) :] for each, twin in twins.items()}
