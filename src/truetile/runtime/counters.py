"""Device counters from which a kernel's programs draw their work, or by which they learn that others have ended.

A kernel gets one at zero and leaves it at zero, so no launch pays for clearing it. Two launches that may overlap must
not share one: each stream has its own, and so has each launch captured in a graph, which may replay on any stream.
"""

import threading
from dataclasses import dataclass, field

import torch

from truetile.planning import ceil_div
from truetile.runtime.memory import lasting

_COUNTERS, _FOR_A_STREAM = 2**21, 1024
_SPACING = 4  # elements, so that every launch's counters have the same alignment


@dataclass
class _Supply:
    counters: torch.Tensor
    taken: int = 0
    taking: threading.Lock = field(default_factory=threading.Lock)
    of_stream: dict[int, torch.Tensor] = field(default_factory=dict)

    def take(self, count: int) -> torch.Tensor:
        with self.taking:
            first = self.taken
            end = self.taken = first + ceil_div(count, _SPACING) * _SPACING
        return self.counters[first:end] if end <= _COUNTERS else _cleared(self.counters.device, count)


_supplies: dict[torch.device, _Supply] = {}


def counter(device: torch.device, count: int = 1) -> torch.Tensor:
    """At least `count` int32 at zero, for the next launch on the current stream."""
    if device.type != "cuda" or count > _FOR_A_STREAM:
        return _cleared(device, count)
    current = torch.cuda.current_device()
    if device.index not in (None, current):
        with torch.cuda.device(device):
            return counter(device, count)
    supply = _supplies.get(device)
    if torch.cuda.is_current_stream_capturing():
        return _cleared(device, count) if supply is None else supply.take(count)
    if supply is None:
        supply = _supplies.setdefault(device, _Supply(lasting([0], device, _COUNTERS)))
    stream = torch._C._cuda_getCurrentRawStream(current)  # as Triton does: a Stream object is slow to make
    if stream not in supply.of_stream:
        supply.of_stream[stream] = supply.take(_FOR_A_STREAM)
    return supply.of_stream[stream]


def start_afresh() -> None:
    """Take back the counters of every graph. No graph that was captured before may be replayed again."""
    _supplies.clear()


def _cleared(device: torch.device, count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)
