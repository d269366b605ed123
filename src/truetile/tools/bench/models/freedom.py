"""Our kernels with the segments that suit each call, which moves the bits. Only a benchmark may run them so."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from truetile import numerics
from truetile.numerics import SEGMENT_GRAIN
from truetile.planning import ceil_div, choosing
from truetile.tools.bench import plans
from truetile.tools.bench.models.matmuls import Matmul, around_each
from truetile.tools.bench.models.step import Step

ATTENTION = "attention"
ONE_SEGMENT = 0

# The length of a segment for each distinct call. One that is absent has those of the promise.
Lengths = Mapping[Matmul | str, int]

_MATMUL_COUNTS, _ATTENTION_COUNTS = (2, 4, 8, 16), (2, 4, 8, 16, 32, 64, 128)
_KEYS_A_SPLIT_QUERY = 16  # with fewer, the work list never runs segments side by side


@contextmanager
def segmented(lengths: Lengths) -> Iterator[None]:
    from truetile.ops.linear import launcher

    promised = numerics.attention_numerics

    def attention(*arguments: Any, **options: Any) -> numerics.AttentionNumerics:
        fixed, length = promised(*arguments, **options), lengths.get(ATTENTION)
        return fixed if length is None else replace(fixed, zones=((0, length),) if length else ())

    def matmul(call: Matmul) -> AbstractContextManager[Any]:
        return (
            patch.object(launcher, "segment_depth", lambda weight: lengths[call]) if call in lengths else nullcontext()
        )

    with patch.object(numerics, "attention_numerics", attention), around_each(matmul):
        yield


def choices(step: Step, key_tile: int) -> dict[Matmul | str, list[int]]:
    """For each of a step's distinct calls, the other lengths than the promised ones that could be faster.

    Several segments can pay only where they run side by side, so a call that would fold them gets just one.
    """
    counts = _ATTENTION_COUNTS if step.keys >= _KEYS_A_SPLIT_QUERY * step.queries else ()
    found: dict[Matmul | str, list[int]] = {ATTENTION: [ONE_SEGMENT, *_lengths(step.keys, counts, key_tile)]}
    promised = _planned(step, {})
    found |= {call: [ONE_SEGMENT] if length else [] for call, (length, _) in promised.items()}
    for count in _MATMUL_COUNTS:
        lengths = {call: length for call in promised for length in _lengths(call.depth, (count,), SEGMENT_GRAIN)}
        for call, (length, split) in _planned(step, dict(lengths.items())).items():
            if split and length not in (promised[call][0], *found[call]):
                found[call].append(length)
    return {call: lengths for call, lengths in found.items() if lengths}


def _lengths(whole: int, counts: tuple[int, ...], grain: int) -> list[int]:
    """Whole grains that cut it into about so many segments."""
    lengths = (ceil_div(whole, count * grain) * grain for count in counts)
    return [length for length in dict.fromkeys(lengths) if length < whole]


def _planned(step: Step, lengths: Lengths) -> dict[Matmul, tuple[int, bool]]:
    """Each matmul's segment length, and whether its plan runs the segments side by side. Nothing is launched."""
    found: dict[Matmul, tuple[int, bool]] = {}

    def noting(call: Matmul) -> AbstractContextManager[None]:
        def note(op: str, problem: Any, plan: Any, candidates: Any) -> Any:
            found.setdefault(call, (problem.segment_depth, getattr(plan, "split", False)))
            return plan

        return choosing(note)

    with plans.without_launches(), segmented(lengths), around_each(noting):
        step.logits()
    return found
