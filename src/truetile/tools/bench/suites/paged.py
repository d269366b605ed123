"""Paged attention against FlashInfer and vLLM's Triton kernel: 32 query and 8 KV heads of 128, shuffled pages of 16."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import truetile
from truetile.planning import ceil_div
from truetile.tools.bench.attending import FLASHINFER, attention_check, flashinfer_wrapper, pairs, starts_of
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, geometric_mean, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Call, Contender, Inputs, Outputs

HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 16

# What vLLM's Triton backend passes on Hopper. Without them its kernel never splits the keys.
_VLLM_THRESHOLD, _VLLM_SEGMENTS, _VLLM_LONGEST_SPLIT_QUERY = 128 // KV_HEADS, 16, 8


@dataclass(frozen=True)
class Paged(Contest):
    title: str
    queries: tuple[int, ...]
    keys: tuple[int, ...]  # which count the new tokens

    @property
    def name(self) -> str:
        return self.title

    @property
    def group(self) -> str:
        return "paged"

    @property
    def flops(self) -> int:
        return 4 * HEADS * SIZE * sum(pairs(*lengths, True) for lengths in zip(self.queries, self.keys, strict=True))

    @property
    def bytes(self) -> int:
        return 4 * SIZE * (HEADS * sum(self.queries) + KV_HEADS * sum(self.keys))

    def contenders(self, inputs: Inputs) -> list[Contender]:
        batch = _Batch(self, inputs)
        check = attention_check(len(self.keys), True, batch.q[CHECKED], batch.rows_of, batch.keys_of)
        return [
            Contender(OURS, Role.OURS, lambda: partial(batch.ours, truetile.WorkLists()), check),
            Contender("ours, list built each call", Role.ALSO, lambda: partial(batch.ours, None), check),
            *(Contender(name, Role.PEER, partial(batch.flashinfer, key), check) for name, key in FLASHINFER.items()),
            Contender("vLLM", Role.PEER, partial(batch.vllm, False), check),
            Contender("vLLM batch-invariant", Role.PEER, partial(batch.vllm, True), check),
        ]


class _Batch:
    """A workload's tensors, and each library's call on them."""

    def __init__(self, workload: Paged, inputs: Inputs) -> None:
        self.inputs, self.keys, self.longest = inputs, workload.keys, max(workload.queries)
        self.starts, self.pages = starts_of(workload.queries), [ceil_div(keys, PAGE) for keys in workload.keys]
        self.q, self.out = inputs.normal(self.starts[-1], HEADS, SIZE), inputs.empty(self.starts[-1], HEADS, SIZE)
        self.k, self.v = (inputs.normal(sum(self.pages), PAGE, KV_HEADS, SIZE) for _ in "kv")
        self.page_ids = torch.randperm(sum(self.pages), dtype=torch.int32)
        self.table = torch.nn.utils.rnn.pad_sequence(list(self.page_ids.split(self.pages)), True).to(inputs.device)
        self.query_starts, self.key_lengths = inputs.integers(self.starts), inputs.integers(self.keys)

    def rows_of(self, tensor: torch.Tensor, sequence: int) -> torch.Tensor:
        return tensor[self.starts[sequence] : self.starts[sequence + 1]]

    def keys_of(self, sequence: int) -> Outputs:
        ids = self.table[sequence, : self.pages[sequence]]
        return [cache[CHECKED][ids].flatten(0, 1)[: self.keys[sequence]] for cache in (self.k, self.v)]

    def ours(self, work: Any, i: int) -> Outputs:
        starts = self.query_starts if self.longest > 1 else None
        tensors = self.q[i], self.k[i], self.v[i], self.table, self.key_lengths, starts
        return [truetile.paged_attention(*tensors, max_queries=self.longest, work=work, out=self.out[i])]

    def flashinfer(self, backend: str) -> Call:
        wrapper = flashinfer_wrapper("Paged", backend, self.inputs.device)
        wrapper.plan(
            self.query_starts,
            self.inputs.integers(starts_of(self.pages)),
            self.page_ids.to(self.inputs.device),
            self.inputs.integers([(keys - 1) % PAGE + 1 for keys in self.keys]),
            HEADS,
            KV_HEADS,
            SIZE,
            PAGE,
            causal=self.longest > 1,  # as its own decode wrapper does, since a lone query sees every key
            q_data_type=torch.bfloat16,
        )
        return lambda i: [wrapper.run(self.q[i], (self.k[i], self.v[i]), out=self.out[i])]

    def vllm(self, invariant: bool) -> Call:
        module: Any = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
        shape = (_VLLM_THRESHOLD * _VLLM_LONGEST_SPLIT_QUERY, HEADS, _VLLM_SEGMENTS)
        partials, maxima, sums = (
            torch.empty(size, device=self.inputs.device) for size in ((*shape, SIZE), shape, shape)
        )

        def call(i: int) -> Outputs:
            module.is_batch_invariant = invariant  # it reads VLLM_BATCH_INVARIANT only once, on import
            module.unified_attention(
                q=self.q[i],
                k=self.k[i],
                v=self.v[i],
                out=self.out[i],
                cu_seqlens_q=self.query_starts,
                max_seqlen_q=self.longest,
                seqused_k=self.key_lengths,
                max_seqlen_k=max(self.keys),
                softmax_scale=SIZE**-0.5,
                causal=True,
                window_size=(-1, -1),
                block_table=self.table,
                softcap=0,
                q_descale=None,
                k_descale=None,
                v_descale=None,
                seq_threshold_3D=_VLLM_THRESHOLD,
                num_par_softmax_segments=_VLLM_SEGMENTS,
                softmax_segm_output=partials,
                softmax_segm_max=maxima,
                softmax_segm_expsum=sums,
            )
            return [self.out[i]]

        return call


UNIFORM = [
    Paged("decode 1 x 1k", (1,), (1024,)),
    Paged("decode 1 x 32k", (1,), (32_768,)),
    Paged("decode 8 x 8k", (1,) * 8, (8192,) * 8),
    Paged("decode 64 x 2k", (1,) * 64, (2048,) * 64),
    Paged("decode 256 x 512", (1,) * 256, (512,) * 256),
    Paged("verify 4 tokens, 8 x 4k", (4,) * 8, (4096,) * 8),
]
SKEWED = Paged("skewed: 1 x 32k and 31 x 512", (1,) * 32, (32_768,) + (512,) * 31)
PREFILLS = [Paged("prefill 4k", (4096,), (4096,)), Paged("chunk of 512 at 16k", (512,), (16_384,))]
MIXED = Paged("mixed: 1k tokens and 63 x 1, at 2k", (1024,) + (1,) * 63, (2048,) * 64)
WORKLOADS = [*UNIFORM, SKEWED, *PREFILLS, MIXED]


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    def ratios(workloads: list[Paged], against: Any = FLASHINFER) -> list[float | None]:
        return [ratio(rows.get(workload.name), against) for workload in workloads]

    unskewed = ratios([*UNIFORM, *PREFILLS, MIXED])
    return [
        geometric_mean("uniform decodes and verify against FlashInfer", 1.0, ratios(UNIFORM)),
        lowest("uniform decodes and verify against FlashInfer", 0.9, ratios(UNIFORM)),
        lowest("prefill and chunk against FlashInfer", 0.9, ratios(PREFILLS)),
        lowest("mixed against FlashInfer", 1.3, ratios([MIXED])),
        lowest("skewed against FlashInfer", 3.0, ratios([SKEWED])),
        lowest("every case against vLLM's default", 1.0, ratios(WORKLOADS, ["vLLM"])),
        geometric_mean("aim, all but the skewed case against FlashInfer", 1.1, unskewed),
        lowest("aim, all but the skewed case against FlashInfer", 1.0, unskewed),
    ]


SUITE = Suite(WORKLOADS, verdicts)
