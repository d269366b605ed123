"""Steps in around each of the linear op's calls, to learn what it multiplies or to change how."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from truetile import planning
from truetile.formats.packed import Packed
from truetile.formats.weight import Weight
from truetile.runtime.checks import dtype_name


class Matmul(NamedTuple):
    rows: int
    columns: int
    depth: int
    formats: tuple[str, ...]  # two for gate and up, or for weights abreast

    @property
    def weights(self) -> str:
        return f"{self.columns}x{self.depth} {'+'.join(self.formats)}"

    def __str__(self) -> str:
        return f"{self.weights} at {self.rows} rows"


@contextmanager
def around_each(enter: Callable[[Matmul], AbstractContextManager[Any]]) -> Iterator[None]:
    """Make each call within `enter(call)`. No launches that `runtime.repeats` keeps cross the block's bounds."""
    from truetile.ops.linear import launcher

    multiply = launcher.multiply

    def within(arch: Any, x: torch.Tensor, weights: tuple[Weight, ...], out: torch.Tensor, **options: Any) -> None:
        formats = (each.format.name if isinstance(each, Packed) else dtype_name(each.dtype) for each in weights)
        with enter(Matmul(len(out), out.shape[1], x.shape[1], tuple(formats))):
            multiply(arch, x, weights, out, **options)

    planning.derived.clear()
    try:
        with patch.object(launcher, "multiply", within):
            yield
    finally:
        planning.derived.clear()
