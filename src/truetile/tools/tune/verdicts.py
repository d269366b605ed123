"""From timings to the table's rows, and to what is said of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import permutations
from statistics import geometric_mean
from typing import Any

from truetile.ops.attention.records import AttentionPlan
from truetile.planning import Plan
from truetile.tools.bench.contest import Contest
from truetile.tools.tune.made import Made
from truetile.tools.tune.trial import Slot, Timing

Win = tuple[Plan, float]  # and its speedup
Winners = Mapping[Slot, Win | None]


def may_keep(slot: Slot, plan: Plan) -> bool:
    """Without its merge, attention is a little faster on even lengths and many times slower on skewed ones.

    No row can tell the two apart, since lengths stay on the device.
    """
    if not isinstance(plan, AttentionPlan):
        return True
    return plan.split or not slot.problem.traits.segmented or slot.problem.never_splits


def winner(slot: Slot, timings: Sequence[Timing]) -> Win | None:
    """The plan with the best mean speedup, if that is beyond the noise and it loses beyond the noise on no workload."""
    means = {}
    for plan in (plan for place, plan in timings[0].speedups if place == slot and may_keep(slot, plan)):
        results = [(timing.speedups.get((slot, plan), 0.0), timing.noise) for timing in timings]
        if all(speedup * (1 + noise) > 1 for speedup, noise in results):
            mean = geometric_mean(speedup for speedup, _ in results)
            if mean > 1 + sum(noise for _, noise in results) / len(results):
                means[plan] = mean
    return max(means.items(), key=lambda item: item[1], default=None)


def gain(timing: Timing, winners: Winners) -> float:
    """Plans were timed one change at a time, so only a workload's best kept change counts."""
    kept = ((slot, won[0]) for slot, won in winners.items() if won is not None)
    return max((timing.speedups[place] for place in kept if place in timing.speedups), default=1.0)


def inversions(timed: Sequence[tuple[Contest, Timing]], winners: Winners) -> Iterator[str]:
    """The workloads that, once tuned, take longer than one that differs only in having more of something."""
    tuned = [(each.name, _sizes(each), timing.seconds / gain(timing, winners), timing.noise) for each, timing in timed]
    worst: dict[str, tuple[float, str]] = {}
    for (name, sizes, seconds, noise), (other, other_sizes, other_seconds, other_noise) in permutations(tuned, 2):
        if seconds > other_seconds * (1 + noise + other_noise) and _is_smaller(sizes, other_sizes):
            line = f"{name} takes {seconds * 1e6:,.1f} us, and {other} only {other_seconds * 1e6:,.1f}"
            worst[name] = min(worst.get(name, (seconds, "")), (other_seconds, line))
    return (line for _, line in worst.values())


def _sizes(workload: Contest) -> tuple[Any, ...]:
    record = workload.call if isinstance(workload, Made) else workload
    return (type(record), *(getattr(record, item.name) for item in (fields(record) if is_dataclass(record) else ())))


def _is_smaller(sizes: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    changed = [pair for pair in zip(sizes, others, strict=False) if pair[0] != pair[1]]
    return len(changed) == 1 and all(type(size) is int for size in changed[0]) and 0 < changed[0][0] < changed[0][1]
