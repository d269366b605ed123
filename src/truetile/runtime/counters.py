"""Device counters from which a persistent kernel's programs draw their work.

A kernel gets one at zero and leaves it at zero, so no launch pays for clearing it. Two launches that may overlap must
not share one: each stream has its own, and so has each launch captured in a graph, which may replay on any stream.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

_COUNTERS = 32768
_SPACING = 4  # elements, so that every counter has the same alignment


@dataclass
class _Supply:
    counters: torch.Tensor
    unused: Iterator[int] = field(default_factory=itertools.count)
    of_stream: dict[int, torch.Tensor] = field(default_factory=dict)

    def take(self) -> torch.Tensor:
        index = next(self.unused)
        return self.counters[index] if index < _COUNTERS else _cleared(self.counters.device)


_supplies: dict[torch.device, _Supply] = {}


def counter(device: torch.device) -> torch.Tensor:
    """An int32 at zero, for the next launch on the current stream."""
    if device.type != "cuda":
        return _cleared(device)
    with torch.cuda.device(device):
        capturing, stream = torch.cuda.is_current_stream_capturing(), torch.cuda.current_stream()
    supply = _supplies.get(device)
    if capturing:
        return _cleared(device) if supply is None else supply.take()
    if supply is None:
        counters = torch.zeros((_COUNTERS, _SPACING), dtype=torch.int32, device=device)
        stream.synchronize()  # once, so that other streams find them cleared
        supply = _supplies.setdefault(device, _Supply(counters))
    if stream.cuda_stream not in supply.of_stream:
        supply.of_stream[stream.cuda_stream] = supply.take()
    return supply.of_stream[stream.cuda_stream]


def _cleared(device: torch.device) -> torch.Tensor:
    return torch.zeros(_SPACING, dtype=torch.int32, device=device)
