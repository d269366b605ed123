"""One call of the matmul, as its launchers and its kernels see it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from truetile.formats.weight import Weight
from truetile.ops.linear.partials import Partials
from truetile.ops.linear.tiles import MatmulPlan, Problem
from truetile.runtime.counters import counter
from truetile.runtime.memory import fresh, unwritten


@dataclass(frozen=True)
class Form:
    """What the kernel is compiled for, besides its plan and its decoders."""

    activation: str | None
    ragged: bool  # the last depth step is partial
    far: bool  # offsets within a tile of the input or the output need 64 bits
    paired: bool = False
    segment_depth: int = 0  # 0 is one chain
    up_segment_depth: int = 0
    segments: int = 1  # the parts that a tile is left in, if programs share it
    packed: bool = False
    joint: int = 0  # if two weights lie abreast, the first column of the second

    @property
    def unpaired(self) -> "Form":
        return replace(self, paired=False)


class Call(NamedTuple):
    x: torch.Tensor
    weights: tuple[Weight, ...]
    out: torch.Tensor
    bias: torch.Tensor | None
    residual: torch.Tensor | None
    activation: str | None
    row_map: torch.Tensor | None
    segment_depths: tuple[int, ...]
    joint: int

    def columns(self, run: slice, *weights: Weight) -> "Call":
        """The part of the call that these weights make."""
        bias, residual = (None if each is None else each[..., run] for each in (self.bias, self.residual))
        return self._replace(weights=weights, out=self.out[:, run], bias=bias, residual=residual, joint=0)


def split_scratch(device: torch.device, tiles: int, problem: Problem, plan: MatmulPlan) -> Partials | None:
    """Room for every segment of so many tiles, if programs share them."""
    if plan.sharers(problem) == 1:
        return None
    size = tiles * problem.segments * problem.weights * plan.row_tile * plan.column_tile
    return Partials(unwritten((size,), torch.float32, device), fresh(counter, device, tiles))
