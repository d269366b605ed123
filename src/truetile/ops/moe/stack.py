"""One matrix of each expert, as rows of a single weight."""

from typing import NamedTuple

import torch

from truetile.errors import InputError
from truetile.formats.dense import Dense, as_weight
from truetile.formats.weight import Weight
from truetile.runtime.checks import expect


class Stack(NamedTuple):
    """Expert e is the `columns` rows of `weight` from row e * `pitch`."""

    weight: Weight
    experts: int
    columns: int
    pitch: int

    def decode(self, expert: int) -> torch.Tensor:
        first, weight = expert * self.pitch, self.weight
        if weight.plain is not None:
            return weight.plain[first : first + self.columns]
        return weight.decode(torch.arange(first, first + self.columns, device=weight.device))


def as_stacks(
    x: torch.Tensor, gate: torch.Tensor | Weight, up: torch.Tensor | Weight, down: torch.Tensor | Weight
) -> tuple[Stack, Stack, Stack]:
    """Check the experts against x and each other. `down` tells how many there are, and how wide."""
    hidden = x.shape[1]
    if isinstance(down, torch.Tensor) and down.ndim == 3:
        experts, width = down.shape[0], down.shape[2]
    else:
        rows, width = as_weight("down", down, x.dtype, x.device).shape
        experts = rows // hidden
    if experts == 0 or width == 0:
        raise InputError(f"down must hold at least one expert of shape ({hidden}, width), and has {tuple(down.shape)}")
    last = _as_stack("down", down, experts, hidden, width, x)
    first, second = _as_stack("gate", gate, experts, width, hidden, x), _as_stack("up", up, experts, width, hidden, x)
    if first.pitch != second.pitch:  # one launch reads both, at the same rows
        first, second = _closed_up(first, gate), _closed_up(second, up)
    return first, second, last


def _closed_up(stack: Stack, given: torch.Tensor | Weight) -> Stack:
    if isinstance(given, Weight) or stack.pitch == stack.columns:
        return stack
    return stack._replace(weight=Dense(given.flatten(0, 1)), pitch=stack.columns)


def _as_stack(
    name: str, given: torch.Tensor | Weight, experts: int, columns: int, depth: int, x: torch.Tensor
) -> Stack:
    if not isinstance(given, torch.Tensor) or given.ndim != 3:
        weight = as_weight(name, given, x.dtype, x.device)
        if weight.shape != (experts * columns, depth):
            raise InputError(
                f"{name} must have shape ({experts}, {columns}, {depth}), or ({experts * columns}, {depth}) "
                f"if stacked, and has {weight.shape}"
            )
        return Stack(weight, experts, columns, columns)
    expect(name, given, (experts, columns, depth), x.dtype, x.device)
    expert_stride, row_stride, step = given.stride()
    if row_stride == 0 or expert_stride % row_stride:
        return Stack(Dense(given.flatten(0, 1)), experts, columns, columns)
    # The rows between two experts, such as the other half of a fused gate and up, never reach a result.
    pitch = expert_stride // row_stride
    matrix = given.as_strided(((experts - 1) * pitch + columns, depth), (row_stride, step))
    return Stack(Dense(matrix), experts, columns, pitch)
