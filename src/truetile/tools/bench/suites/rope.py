"""RoPE in place against FlashInfer: 32 query and 8 KV heads of 128, NeoX, two sequences."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

import truetile
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, lowest, microseconds, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Call, Check, Contender, Inputs, Outputs, spread

HEADS, KV_HEADS, SIZE, BASE = 32, 8, 128, 10_000.0
TOKENS = (1, 16, 64, *(2**power for power in range(8, 18)))
SOURCES = ("table", "positions")
_FIRST_POSITION = 100  # at 0 nothing turns, and doing nothing would pass the check


@dataclass(frozen=True)
class Rotation(Contest):
    source: str
    tokens: int

    @property
    def name(self) -> str:
        return f"{self.group} at {self.tokens} tokens"

    @property
    def group(self) -> str:
        return f"from {self.source}"

    @property
    def flops(self) -> int:
        return 3 * self.tokens * (HEADS + KV_HEADS) * SIZE

    @property
    def bytes(self) -> int:
        return 4 * self.tokens * (HEADS + KV_HEADS) * SIZE

    def contenders(self, inputs: Inputs) -> list[Contender]:
        q, k = inputs.normal(self.tokens, HEADS, SIZE), inputs.normal(self.tokens, KV_HEADS, SIZE)
        length = -(-self.tokens // 2)
        positions = torch.arange(self.tokens, dtype=torch.int32, device=inputs.device) % length + _FIRST_POSITION
        spec, table = truetile.Rope(SIZE, BASE), None
        if self.source == "table":
            shape = (_FIRST_POSITION + length, SIZE)
            table = spec.table(shape[0], inputs.device) if inputs.filled else torch.empty(shape)

        def ours(i: int) -> Outputs:
            return truetile.rope(q[i], k[i], positions, spec, table=table, inplace=True)

        def flashinfer() -> Call:
            from flashinfer import rope

            def call(i: int) -> Outputs:
                if table is None:
                    rope.apply_rope_pos_ids_inplace(q[i], k[i], positions, rope_theta=BASE)
                else:
                    rope.apply_rope_with_cos_sin_cache_inplace(positions, q[i].flatten(1), k[i].flatten(1), SIZE, table)
                return q[i], k[i]

            return call

        check = _check(q[CHECKED], k[CHECKED], positions)
        return [Contender(OURS, Role.OURS, lambda: ours, check), Contender("FlashInfer", Role.PEER, flashinfer, check)]


def _check(q: torch.Tensor, k: torch.Tensor, positions: torch.Tensor) -> Check:
    tokens = spread(len(q), 16)

    @cache
    def before() -> Outputs:
        return torch.randn_like(q), torch.randn_like(k)

    def reset(outputs: Outputs) -> None:
        for tensor, start in zip((q, k), before(), strict=True):
            tensor.copy_(start)

    def sample(outputs: Outputs) -> torch.Tensor:
        return torch.cat([output[tokens] for output in outputs], 1)

    def exact() -> torch.Tensor:
        first, second = sample(before()).double().chunk(2, -1)
        frequencies = BASE ** (torch.arange(0, SIZE, 2, dtype=torch.float64, device=q.device) / -SIZE)
        angles = positions[tokens][:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    # FlashInfer works out its angles in float32 with fast sines, which at position 65,536 costs about 1%.
    return Check(exact, sample, tolerance=3e-2, reset=reset)


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def ratios(sources: Iterable[str], sizes: Iterable[int]) -> list[float | None]:
        return [ratio(rows.get(Rotation(source, tokens).name)) for tokens in sizes for source in sources]

    growth = []
    for source in SOURCES:
        times = [microseconds(rows.get(Rotation(source, tokens).name)) for tokens in TOKENS]
        growth += [smaller and larger and larger / smaller for smaller, larger in pairwise(times)]
    return [
        lowest("against FlashInfer from 256 tokens", 1.0, ratios(SOURCES, [n for n in TOKENS if n >= 256])),
        lowest("against FlashInfer below 256 tokens", 0.9, ratios(SOURCES, [n for n in TOKENS if n < 256])),
        lowest("from positions at 2,048 and 8,192 tokens", 1.2, ratios(["positions"], [2048, 8192])),
        lowest("our time over that of the next smaller size", 1.0, growth),
    ]


SUITE = Suite([Rotation(source, tokens) for source in SOURCES for tokens in TOKENS], verdicts)
