"""The matmul on packed weights, against cuBLAS on bf16 weights and against torch's 4-bit kernel."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

import truetile
from truetile.formats.packed import Packed
from truetile.formats.synthetic import random_weight
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.limits import share_of_bandwidth
from truetile.tools.bench.results import OURS, Role, Row, Verdict, geometric_mean, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.suites.linear import ROWS, SHAPES
from truetile.tools.bench.workload import CHECKED, Call, Check, Contender, Inputs, Outputs, spread

FORMAT, OTHER_FORMATS = "MLX4_G64", ("Q4_K", "Q6_K", "Q8_0")
BYTES_A_WEIGHT = 4.5 / 8
_CUBLAS, _INT4 = "cuBLAS", "torch int4"
_GROUP = 64
_MOST_INT4_ROWS = 64  # its time grows with the rows, and by here it is several times cuBLAS's


def packed_copies(inputs: Inputs, name: str, rows: int, depth: int, seed: int = 0) -> list[Packed]:
    """One random weight, at a different address in each copy."""
    drawn = random_weight(name, rows if inputs.filled else 1, depth, inputs.dtype, inputs.device, seed)
    copies = [copy.copy(drawn) for _ in range(inputs.copies)]
    for each in copies:
        each.shape = rows, depth
        each.words = (
            drawn.words.clone() if inputs.filled else drawn.words.new_empty(drawn.format.layout.shape(rows, depth))
        )
    return copies


@dataclass(frozen=True)
class Quantised(Contest):
    columns: int
    depth: int
    rows: int

    @property
    def name(self) -> str:
        return f"{self.columns}x{self.depth} packed, at {self.rows} rows"

    @property
    def group(self) -> str:
        return f"packed, {self.rows} rows"

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * self.depth

    @property
    def bytes(self) -> int:
        return int(self.columns * self.depth * BYTES_A_WEIGHT) + 2 * self.rows * (self.columns + self.depth)

    def contenders(self, inputs: Inputs) -> list[Contender]:
        x, out = inputs.normal(self.rows, self.depth), inputs.empty(self.rows, self.columns)
        rows, columns = spread(self.rows, 16), inputs.integers(spread(self.columns, 512))

        def check(sampled_weight: Callable[[], torch.Tensor]) -> Check:
            return Check(
                lambda: x[CHECKED][rows].double() @ sampled_weight().double().T,
                lambda outputs: outputs[0][rows][:, columns],
                tolerance=1e-2,
            )

        def ours(name: str, role: Role, format: str) -> Contender:
            weights = packed_copies(inputs, format, self.columns, self.depth)

            def call(i: int) -> Outputs:
                return [truetile.linear(x[i], weights[i], out=out[i])]

            return Contender(name, role, lambda: call, check(lambda: weights[CHECKED].decode(columns.long())))

        plain = inputs.normal(self.columns, self.depth, scale=self.depth**-0.5)

        def cublas(i: int) -> Outputs:
            return [torch.mm(x[i], plain[i].T, out=out[i])]

        contenders = [
            ours(OURS, Role.OURS, FORMAT),
            *(ours(format, Role.ALSO, format) for format in OTHER_FORMATS),
            Contender(_CUBLAS, Role.PEER, lambda: cublas, check(lambda: plain[CHECKED][columns])),
        ]
        if self.rows <= _MOST_INT4_ROWS and inputs.filled:
            int4 = _TorchInt4(self.columns, self.depth, inputs.device)
            contenders.append(Contender(_INT4, Role.PEER, lambda: int4.prepare(x), check(lambda: int4.decode(columns))))
        return contenders


class _TorchInt4:
    """A random matrix in torch's own format, where a weight is (code - 8) * scale + zero."""

    def __init__(self, columns: int, depth: int, device: torch.device) -> None:
        self.codes = torch.randint(16, (columns, depth), dtype=torch.uint8, device=device)
        scales = (torch.rand(depth // _GROUP, columns, device=device) + 1.5) * 0.1 * depth**-0.5
        self.scales_and_zeros = torch.stack((scales, scales / 2), -1).to(torch.bfloat16)

    def decode(self, columns: torch.Tensor) -> torch.Tensor:
        scales, zeros = self.scales_and_zeros[:, columns].double().repeat_interleave(_GROUP, 0).permute(2, 1, 0)
        return (self.codes[columns].double() - 8) * scales + zeros

    def prepare(self, x: torch.Tensor) -> Call:
        if x.is_cuda:
            packed = torch._convert_weight_to_int4pack(self.codes[:, ::2] << 4 | self.codes[:, 1::2], 8)
        else:
            packed = torch._convert_weight_to_int4pack_for_cpu(self.codes.int(), 1)
        multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        copies = [(packed.clone(), self.scales_and_zeros.clone()) for _ in x]
        return lambda i: [multiply(x[i], copies[i][0], _GROUP, copies[i][1])]


WORKLOADS = [Quantised(columns, depth, rows) for columns, depth in SHAPES for rows in ROWS]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def at(count: int) -> Iterator[Row | None]:
        return (rows.get(workload.name) for workload in WORKLOADS if workload.rows == count)

    both = (_CUBLAS, _INT4)
    targets = ((1, both, 1.25), (16, both, 1.8), (64, both[:1], 1.2), (512, both[:1], 0.8), (4096, both[:1], 0.8))
    heads = [share_of_bandwidth(rows.get(Quantised(*max(SHAPES), count).name)) for count in (1, 16)]
    return [
        *(
            geometric_mean(f"{count} rows, against {' and '.join(peers)}", bound, (ratio(r, peers) for r in at(count)))
            for count, peers, bound in targets
        ),
        lowest("the head at 1 and 16 rows, as a share of memory bandwidth", 0.7, heads),
        *(  # at most 15% longer
            geometric_mean(f"{count} rows, Q4_K against MLX", 0.87, (ratio(r, [OURS], "Q4_K") for r in at(count)))
            for count in ROWS
        ),
        geometric_mean(f"aim, 1 row against {_INT4}", 1.5, (ratio(row, [_INT4]) for row in at(1))),
        lowest("aim, the head at 1 row as a share of memory bandwidth", 0.85, heads[:1]),
    ]


SUITE = Suite(WORKLOADS, verdicts)
