"""Batches of unequal lengths, and batches of short queries, against every peer that can run them. Heads are of 128."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import truetile
from truetile.tools.bench import attending
from truetile.tools.bench.attending import CUDNN, FLASH, FLASHINFER, attention_check, pairs, starts_of
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Call, Contender, Inputs, Outputs

SIZE = 128
_MOST_CUDNN_CALLS = 8
LAYOUTS = {"ours, padded": "bshd", "ours, padded head-major": "bhsd"}


@dataclass(frozen=True)
class Batch(Contest):
    heads: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    causal: bool

    @property
    def uniform(self) -> bool:
        return len(set(self.queries)) == len(set(self.keys)) == 1

    @property
    def name(self) -> str:
        lengths = f"{self.queries[0]} x {self.keys[0]}" if self.uniform else f"up to {max(self.keys)}"
        return f"{len(self.keys)}/{self.heads}/{self.heads} {lengths} {'causal' if self.causal else 'full'}"

    @property
    def group(self) -> str:
        return "short queries" if self.uniform else "ragged"

    @property
    def flops(self) -> int:
        lengths = zip(self.queries, self.keys, strict=True)
        return 4 * self.heads * SIZE * sum(pairs(queries, keys, self.causal) for queries, keys in lengths)

    @property
    def bytes(self) -> int:
        return 4 * self.heads * SIZE * (sum(self.queries) + sum(self.keys))

    def contenders(self, inputs: Inputs) -> list[Contender]:
        flat = _EndToEnd(self, inputs)
        plain: list[tuple[str, Role, Callable[[], Call]]]
        if self.uniform:
            plain = [
                (OURS, Role.OURS, lambda: flat.ours_dense),
                ("ours, ragged", Role.ALSO, lambda: partial(flat.ours, None)),
                (CUDNN, Role.PEER, flat.cudnn_dense),
                (FLASH, Role.PEER, lambda: lambda i: attending.flash(*flat.stacked(i)[:3], self.causal)[:1]),
            ]
        else:
            plain = [
                (OURS, Role.OURS, lambda: partial(flat.ours, None)),
                ("ours, list reused", Role.ALSO, lambda: partial(flat.ours, truetile.WorkLists())),
                (FLASH, Role.PEER, lambda: flat.flash),
            ]
        plain += [(name, Role.PEER, partial(flat.flashinfer, backend)) for name, backend in FLASHINFER.items()]
        check = attention_check(len(self.keys), self.causal, flat.q[CHECKED], flat.rows_of, flat.keys_of)
        contenders = [Contender(*item, check) for item in plain]
        if not self.uniform:
            contenders += [self._padded(name, layout, inputs) for name, layout in LAYOUTS.items()]
            if len(self.keys) <= _MOST_CUDNN_CALLS:
                joined = replace(check, sample=lambda outputs: check.sample([torch.cat(list(outputs))]))
                contenders.append(Contender(CUDNN, Role.PEER, lambda: flat.cudnn, joined))
        return contenders

    def _padded(self, name: str, layout: str, inputs: Inputs) -> Contender:
        middle = (max(self.keys), self.heads) if layout == "bshd" else (self.heads, max(self.keys))
        q, k, v = (inputs.normal(len(self.keys), *middle, SIZE) for _ in "qkv")
        out, lengths = torch.empty_like(q), inputs.integers(self.keys)
        options = {"layout": layout, "causal": self.causal, "query_lengths": lengths, "key_lengths": lengths}

        def rows_of(tensor: torch.Tensor, sequence: int) -> torch.Tensor:
            return (tensor if layout == "bshd" else tensor.transpose(1, 2))[sequence, : self.keys[sequence]]

        def keys_of(sequence: int) -> Outputs:
            return rows_of(k[CHECKED], sequence), rows_of(v[CHECKED], sequence)

        def call(i: int) -> Outputs:
            return [truetile.attention(q[i], k[i], v[i], out=out[i], **options)]

        check = attention_check(len(self.keys), self.causal, q[CHECKED], rows_of, keys_of)
        return Contender(name, Role.ALSO, lambda: call, check)


class _EndToEnd:
    """The sequences laid end to end, and each library's call on them."""

    def __init__(self, batch: Batch, inputs: Inputs) -> None:
        self.batch, self.device = batch, inputs.device
        self.query_starts, self.key_starts = starts_of(batch.queries), starts_of(batch.keys)
        self.starts = inputs.integers(self.query_starts), inputs.integers(self.key_starts)
        self.longest = max(batch.queries), max(batch.keys)
        self.q, self.out = (make(sum(batch.queries), batch.heads, SIZE) for make in (inputs.normal, inputs.empty))
        self.k, self.v = (inputs.normal(sum(batch.keys), batch.heads, SIZE) for _ in "kv")

    def rows_of(self, tensor: torch.Tensor, sequence: int) -> torch.Tensor:
        if tensor.ndim == 4:
            return tensor[sequence]
        return tensor[self.query_starts[sequence] : self.query_starts[sequence + 1]]

    def keys_of(self, sequence: int) -> Outputs:
        keys = slice(self.key_starts[sequence], self.key_starts[sequence + 1])
        return self.k[CHECKED, keys], self.v[CHECKED, keys]

    def stacked(self, i: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Q, K, V and the output of a uniform batch, as (batch, tokens, heads, size)."""
        q, k, v, out = (t[i].unflatten(0, (len(self.batch.keys), -1)) for t in (self.q, self.k, self.v, self.out))
        return q, k, v, out

    def ours(self, work: Any, i: int) -> Outputs:
        options = {"causal": self.batch.causal, "max_queries": self.longest[0], "work": work, "out": self.out[i]}
        return [truetile.ragged_attention(self.q[i], self.k[i], self.v[i], *self.starts, **options)]

    def ours_dense(self, i: int) -> Outputs:
        q, k, v, out = self.stacked(i)
        return [truetile.attention(q, k, v, causal=self.batch.causal, out=out)]

    def cudnn(self, i: int) -> Outputs:
        """A call for each sequence, because torch's op for a ragged batch cannot be captured in a graph."""
        spans = (slice(*span) for span in pairwise(self.query_starts))
        calls = ([tensor[i, None, span] for tensor in (self.q, self.k, self.v)] for span in spans)
        return [attending.cudnn(q, k, v, self.batch.causal, False)[0][0] for q, k, v in calls]

    def cudnn_dense(self) -> Call:
        (queries, keys), causal, bias = self.longest, self.batch.causal, None
        if causal and queries != keys:  # only a bias can give it the bottom-right mask, and its rows must be aligned
            hidden = torch.full((queries, keys + -keys % 16), float("-inf"), dtype=self.q.dtype, device=self.device)
            causal, bias = False, hidden.triu(keys - queries + 1)[None, None, :, :keys]
        return lambda i: attending.cudnn(*self.stacked(i)[:3], causal, False, bias)

    def flash(self, i: int) -> Outputs:
        arguments = *self.starts, *self.longest, 0.0, self.batch.causal, False
        return torch.ops.aten._flash_attention_forward(self.q[i], self.k[i], self.v[i], *arguments)[:1]

    def flashinfer(self, backend: str) -> Call:
        wrapper, heads = attending.flashinfer_wrapper("Ragged", backend, self.device), self.batch.heads
        wrapper.plan(*self.starts, heads, heads, SIZE, causal=self.batch.causal, q_data_type=torch.bfloat16)
        return lambda i: [wrapper.run(self.q[i], self.k[i], self.v[i], out=self.out[i])]


# As (heads, lengths), and as (sequences, heads, queries, keys).
_RAGGED = (
    (16, (8192, 4096, 2048, 1024, 512)),
    (8, (4096, 3072, 2048, 1536, 1024, 512, 256, 128)),
    (2, tuple(8 + 389 * i % 525 for i in range(1280))),
)
_UNIFORM = ((1280, 2, 8, 532), (1280, 2, 8, 232), (1792, 1, 32, 200), (427, 3, 232, 232))

RAGGED = [Batch(heads, lengths, lengths, causal) for heads, lengths in _RAGGED for causal in (False, True)]
UNIFORM = [
    Batch(heads, (queries,) * sequences, (keys,) * sequences, causal)
    for sequences, heads, queries, keys in _UNIFORM
    for causal in (False, True)
]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    ragged, uniform = ([rows.get(workload.name) for workload in workloads] for workloads in (RAGGED, UNIFORM))
    padded = [ratio(row, [OURS], name) for row in ragged for name in LAYOUTS]
    return [
        lowest("ragged against the best peer", 1.0, map(ratio, ragged)),
        lowest("short queries against the best peer", 1.0, map(ratio, uniform)),
        lowest("our ragged time over our padded time", round(1 / 1.1, 4), padded),
    ]


SUITE = Suite([*RAGGED, *UNIFORM], verdicts)
