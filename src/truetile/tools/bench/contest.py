"""A workload on which contenders are checked, and then timed in turn."""

from abc import abstractmethod
from typing import Any

import torch

from truetile.tools.bench.heat import Heat
from truetile.tools.bench.workload import Contender, Inputs, Order, Workload

_SECONDS_EACH, _SWEEP_SECONDS_EACH = 0.03, 0.008
_MOST_COPIES, _SWEEP_MOST_COPIES = 128, 48
_GRAPH_SECONDS = 5e-4  # launching a graph costs about 1% of this
_BYTES_A_SECOND, _FLOPS_A_SECOND = 3e12, 5e14  # only to guess how many calls fill a graph


class Contest(Workload):
    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def bytes(self) -> int:
        """What one call must read and write."""

    @abstractmethod
    def contenders(self, inputs: Inputs) -> list[Contender]:
        """Ours first."""

    def copies(self, order: Order) -> int:
        """How many calls fill a graph."""
        guess = max(self.bytes / _BYTES_A_SECOND, self.flops / _FLOPS_A_SECOND)
        most = 1 if not order.timed else _SWEEP_MOST_COPIES if order.sweep else _MOST_COPIES
        return min(max(round(_GRAPH_SECONDS / guess), 1), most if order.device.type == "cuda" else min(most, 2))

    def measure(self, order: Order) -> dict[str, Any]:
        copies = self.copies(order)
        torch.manual_seed(0)
        heat = Heat(order, copies)
        for contender in self.contenders(Inputs(order.device, copies)):
            for variant in heat.enter(contender):
                heat.enter(variant)
        rounds = heat.race(_SWEEP_SECONDS_EACH if order.sweep else _SECONDS_EACH)
        return {"flops": self.flops, "bytes": self.bytes, "copies": copies, "rounds": rounds, "entries": heat.entries}
