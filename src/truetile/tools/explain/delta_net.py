"""Gated DeltaNet's call, with the problems that its launcher would build from the tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from truetile.arch import Arch
from truetile.errors import InputError
from truetile.ops.delta_net import plan
from truetile.ops.norm import plan as norm
from truetile.tools.explain.call import Call, Question, count


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Call):
    op, main_launch = "delta_net", "recurrence"

    batch: int = 1
    queries: int = 1  # of each sequence. With more than one, the call has `query_starts`
    key_heads: int
    value_heads: int = 0
    key_size: int = count(most=plan.LARGEST_HEAD)
    value_size: int = count(0, most=plan.LARGEST_HEAD)
    width: int = count(4, most=plan.WIDEST_CONVOLUTION)
    tiled_heads: bool = False

    def __post_init__(self) -> None:
        self._settle(value_heads=self.value_heads or self.key_heads, value_size=self.value_size or self.key_size)
        if self.value_heads % self.key_heads:
            raise InputError(f"value_heads must be a multiple of key_heads, {self.key_heads}")

    @property
    def layer(self) -> plan.Layer:
        sizes = self.key_heads, self.value_heads, self.key_size, self.value_size, self.width
        return plan.Layer(*sizes, self.tiled_heads)

    def questions(self, arch: Arch) -> Iterator[Question]:
        problem = plan.problem_of(self.layer, self.batch, self.queries > 1)
        yield Question("convolution", plan.TILING, problem)
        yield Question("recurrence", plan.RECURRENCE, problem)
        if not plan.RECURRENCE(problem, arch).normed:
            yield Question("norm", norm.planner, norm.Problem(self.value_size))
