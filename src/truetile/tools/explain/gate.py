"""The sigmoid gate's call."""

from collections.abc import Iterator
from dataclasses import dataclass

from truetile.arch import Arch
from truetile.ops.gate import plan
from truetile.tools.explain.call import Call, Question


@dataclass(frozen=True, kw_only=True)
class Gate(Call):
    op = main_launch = "gate"

    tokens: int = 1
    groups: int = 1
    width: int
    shared: bool = False  # as for a shared expert: one gate for a group, and something added

    def questions(self, arch: Arch) -> Iterator[Question]:
        yield Question("gate", plan.planner, plan.Problem(self.width))
