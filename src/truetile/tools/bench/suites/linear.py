"""The dense matmul against cuBLAS, on the projections and output heads of current models."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

import truetile
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, geometric_mean, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Check, Contender, Inputs, Outputs, spread

SHAPES = ((4096, 4096), (12_352, 2048), (24_576, 4096), (4096, 12_288), (248_320, 2048))
ROWS = (1, 16, 64, 512, 4096)


@dataclass(frozen=True)
class Linear(Contest):
    columns: int
    depth: int
    rows: int

    @property
    def name(self) -> str:
        return f"{self.columns}x{self.depth} at {self.rows} rows"

    @property
    def group(self) -> str:
        return "linear"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.depth

    @property
    def bytes(self) -> int:
        return 2 * (self.columns * self.depth + self.rows * (self.columns + self.depth))

    def contenders(self, inputs: Inputs) -> list[Contender]:
        x, out = inputs.normal(self.rows, self.depth), inputs.empty(self.rows, self.columns)
        weight = inputs.normal(self.columns, self.depth, scale=self.depth**-0.5)
        rows, columns = spread(self.rows, 16), spread(self.columns, 512)
        check = Check(
            lambda: x[CHECKED][rows].double() @ weight[CHECKED][columns].double().T,
            lambda outputs: outputs[0][rows][:, columns],
            tolerance=1e-2,
        )

        def ours(i: int) -> Outputs:
            return [truetile.linear(x[i], weight[i], out=out[i])]

        def cublas(i: int) -> Outputs:
            return [torch.mm(x[i], weight[i].T, out=out[i])]

        return [Contender(OURS, Role.OURS, lambda: ours, check), Contender("cuBLAS", Role.PEER, lambda: cublas, check)]


WORKLOADS = [Linear(columns, depth, rows) for columns, depth in SHAPES for rows in ROWS]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    return [geometric_mean("against cuBLAS", 0.9, (ratio(rows.get(workload.name)) for workload in WORKLOADS))]


SUITE = Suite(WORKLOADS, verdicts)
