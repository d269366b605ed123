"""Shares a stretch of the GPU's time out among the launches in it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

_ON_THE_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_LONGEST_NAME = 60
_TIMES = ("own_us", "gap_us", "overlap_us")


class Event(NamedTuple):
    """One kernel or copy, with its times in microseconds."""

    start: float
    end: float
    name: str
    detail: str = ""


def events_of(trace: Mapping[str, Any]) -> list[Event]:
    """What the GPU ran in one of torch.profiler's Chrome traces, in the order that it started."""
    events = []
    for item in trace["traceEvents"]:
        if item.get("cat") in _ON_THE_GPU:
            grid = item.get("args", {}).get("grid")
            name = item["name"].removeprefix("void ").replace("(anonymous namespace)::", "").partition("<")[0]
            detail = f"{math.prod(grid)} programs" if grid else ""
            events.append(Event(item["ts"], item["ts"] + item["dur"], name[:_LONGEST_NAME], detail))
    return sorted(events)


def labelled(events: Sequence[Event], labels: Mapping[str, Sequence[str]], steps: int) -> list[Event]:
    """Add what each launch works on. `labels` has those of one step in order, by kernel.

    A kernel that did not run exactly as often as they say gets none, since they might then be the wrong ones.
    """
    names = [event.name for event in events]
    queues = {name: cycle(own) for name, own in labels.items() if names.count(name) == steps * len(own)}
    return [
        event._replace(name=f"{event.name} {next(queues[event.name])}") if event.name in queues else event
        for event in events
    ]


def shares(events: Iterable[Event], steps: int = 1) -> list[dict[str, Any]]:
    """A step's figures for each kind of launch, by falling total time. Own times and gaps add up to the whole stretch.

    A kernel may start while the one before it runs, and then waits for that one. So its own time begins only when all
    earlier ones have ended, and the rest of its duration is overlap. A gap belongs to the launch that ends it.
    """
    totals: dict[str, list[float]] = {}
    busy_until = None
    for event in sorted(events):
        busy_until = event.start if busy_until is None else busy_until
        own, gap = max(event.end - max(event.start, busy_until), 0), max(event.start - busy_until, 0)
        total = totals.setdefault(", ".join(filter(None, (event.name, event.detail))), [0, 0, 0, 0])
        for index, amount in enumerate((1, own, gap, event.end - event.start - own)):
            total[index] += amount
        busy_until = max(busy_until, event.end)
    found: list[dict[str, Any]] = [
        {"name": name, "count": count / steps}
        | {key: round(t / steps, 3) for key, t in zip(_TIMES, times, strict=True)}
        for name, (count, *times) in totals.items()
    ]
    return sorted(found, key=lambda launch: -launch["own_us"] - launch["gap_us"])
