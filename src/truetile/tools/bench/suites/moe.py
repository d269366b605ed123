"""A whole layer of experts, routing included, against torch's two grouped products alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

import truetile
from truetile.formats.dense import Dense
from truetile.formats.weight import Weight
from truetile.ops.moe.plan import GROUPING
from truetile.planning import choosing
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, geometric_mean, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.suites.quantised import BYTES_A_WEIGHT, FORMAT, packed_copies
from truetile.tools.bench.workload import CHECKED, Call, Check, Contender, Inputs, Outputs, spread

TOKENS = (1, 16, 128, 512, 4096)
_WORST_CASE = "worst-case tiles"
_WEIGHT_COPIES = 4  # the experts that four calls read are already more than L2 holds


@dataclass(frozen=True)
class Layer(Contest):
    tokens: int
    packed: bool
    experts: int = 128
    top_k: int = 8
    hidden: int = 2048
    width: int = 768

    @property
    def name(self) -> str:
        return f"{self.group} at {self.tokens} tokens"

    @property
    def group(self) -> str:
        return "4-bit experts" if self.packed else "bf16 experts"

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.top_k * self.hidden * self.width

    @property
    def bytes(self) -> int:
        used = self.experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)  # on average
        weights = 3 * used * self.hidden * self.width * (BYTES_A_WEIGHT if self.packed else 2)
        return int(weights) + 4 * self.tokens * self.hidden

    def contenders(self, inputs: Inputs) -> list[Contender]:
        few = replace(inputs, copies=min(inputs.copies, _WEIGHT_COPIES))
        x = inputs.normal(self.tokens, self.hidden)
        router = inputs.normal(self.experts, self.hidden, scale=self.hidden**-0.5)
        shapes = ((self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width))
        stacks = [self._stacks(few, self.experts * rows, depth, seed) for seed, (rows, depth) in enumerate(shapes)]
        tokens = spread(self.tokens, 4)

        def experts(i: int) -> list[Weight]:
            return [copies[_turn(i, inputs, few)] for copies in stacks]

        def under(plans: Callable[[], AbstractContextManager[None]]) -> Call:
            def call(i: int) -> Outputs:
                with plans():
                    return [truetile.moe(x[i], router[i], *experts(i), top_k=self.top_k)]

            return call

        check = Check(
            lambda: torch.stack([self._exact(x[CHECKED][t], router[CHECKED], experts(CHECKED)) for t in tokens]),
            lambda outputs: outputs[0][tokens],
            tolerance=2e-2,
        )
        contenders = [
            Contender(OURS, Role.OURS, lambda: under(nullcontext), check),
            Contender(_WORST_CASE, Role.ALSO, lambda: under(lambda: choosing(_for_the_worst_case)), check),
        ]
        return [*contenders, self._grouped(inputs, few, x, router)] if inputs.filled else contenders

    def _stacks(self, inputs: Inputs, rows: int, depth: int, seed: int) -> Sequence[Weight]:
        if self.packed:
            return packed_copies(inputs, FORMAT, rows, depth, seed)
        return [Dense(matrix) for matrix in inputs.normal(rows, depth, scale=depth**-0.5)]

    def _exact(self, x: torch.Tensor, router: torch.Tensor, stacks: Sequence[Weight]) -> torch.Tensor:
        def times(stack: Weight, expert: int, vector: torch.Tensor) -> torch.Tensor:
            rows = stack.shape[0] // self.experts
            return stack.decode(torch.arange(rows, device=x.device) + expert * rows).double() @ vector.double()

        (gate, up, down), (logits, ids) = stacks, (router.double() @ x.double()).topk(self.top_k)
        results = [times(down, e, torch.nn.functional.silu(times(gate, e, x)) * times(up, e, x)) for e in ids.tolist()]
        return logits.softmax(0) @ torch.stack(results)

    def _grouped(self, inputs: Inputs, few: Inputs, x: torch.Tensor, router: torch.Tensor) -> Contender:
        """Its rows come sorted by expert, under the same routing as ours, and nothing lies between its two products."""
        pairs = self.tokens * self.top_k
        ids = (x.float() @ router.float().mT).topk(self.top_k).indices.flatten(1).sort().values
        ends = [each.bincount(minlength=self.experts).cumsum(0).int() for each in ids]
        products = [
            (inputs.normal(pairs, depth), few.normal(self.experts, columns, depth, scale=depth**-0.5))
            for columns, depth in ((2 * self.width, self.hidden), (self.hidden, self.width))
        ]
        sampled = spread(pairs, 8)

        def call(i: int) -> Outputs:
            return [torch._grouped_mm(a[i], b[_turn(i, inputs, few)].mT, offs=ends[i]) for a, b in products]

        def exact() -> torch.Tensor:
            owners = ids[CHECKED][sampled]
            return torch.cat([b[0][owners].double() @ a[CHECKED][sampled, :, None].double() for a, b in products], 1)[
                ..., 0
            ]

        check = Check(exact, lambda outputs: torch.cat([each[sampled] for each in outputs], 1), tolerance=1e-2)
        return Contender("torch._grouped_mm", Role.PEER, lambda: call, check)


def _turn(call: int, inputs: Inputs, few: Inputs) -> int:
    """Which copy of the experts a call reads. The checked call, which is the last, reads the first."""
    return (call % inputs.copies + 1 - inputs.copies) % few.copies


def _for_the_worst_case(op: str, problem: Any, default: Any, candidates: Sequence[Any]) -> Any:
    """Row tiles as long as if one expert could get every token."""
    if op != GROUPING.op or not default.listed:
        return default
    return next((plan for plan in candidates if plan.row_tile >= problem.tokens), candidates[-1])


WORKLOADS = [Layer(tokens, packed) for packed in (False, True) for tokens in TOKENS]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def ratios(packed: bool, counts: Sequence[int]) -> Iterator[float | None]:
        return (ratio(rows.get(Layer(tokens, packed).name)) for tokens in counts)

    tile_rule = (ratio(rows.get(workload.name), [_WORST_CASE]) for workload in WORKLOADS)
    return [
        lowest("bf16, 1 to 512 tokens", 1.2, ratios(False, TOKENS[:-1])),
        lowest("bf16, 4,096 tokens", 0.9, ratios(False, TOKENS[-1:])),
        lowest("4 bits, 1 to 512 tokens", 2.3, ratios(True, TOKENS[:-1])),
        geometric_mean("our tile rule against worst-case tiles", 1.0, tile_rule),
    ]


SUITE = Suite(WORKLOADS, verdicts)
