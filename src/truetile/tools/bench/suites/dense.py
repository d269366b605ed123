"""Dense attention with its log-sum-exp against cuDNN and FlashAttention-2, in batch-sequence-head layout."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import truetile
from truetile.tools.bench.attending import CUDNN, FLASH, attention_check, cudnn, flash, pairs
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role, Row, Verdict, geometric_mean, lowest, ratio
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workload import CHECKED, Contender, Inputs, Outputs

# As (batch, heads, KV heads).
GRIDS = (
    *((1, 8, 8), (1, 64, 8), (1, 64, 64), (1, 12, 12), (1, 32, 32), (32, 8, 8)),
    *((1, 4, 4), (1, 3, 3), (1, 2, 2), (1, 1, 1), (32, 1, 1)),
)
LENGTHS = (256, 2048, 8192, 16_384, 32_768)
SAMPLE_GRIDS, SAMPLE_LENGTHS = ((1, 64, 8), (1, 32, 32), (1, 4, 4), (32, 1, 1)), (256, 2048, 16_384)


@dataclass(frozen=True)
class Dense(Contest):
    head_size: int
    value_size: int
    batch: int
    heads: int
    kv_heads: int
    length: int
    causal: bool

    @property
    def name(self) -> str:
        mask = "causal" if self.causal else "full"
        return f"{self.group}, {self.batch}/{self.heads}/{self.kv_heads} x {self.length} {mask}"

    @property
    def group(self) -> str:
        return f"head {self.head_size}" + f"/{self.value_size}" * (self.value_size != self.head_size)

    @property
    def kin(self) -> Hashable:
        return self.group, self.causal

    @property
    def flops(self) -> int:
        work = pairs(self.length, self.length, self.causal)
        return 2 * self.batch * self.heads * work * (self.head_size + self.value_size)

    @property
    def bytes(self) -> int:
        return 2 * self.batch * self.length * (self.heads + self.kv_heads) * (self.head_size + self.value_size)

    @property
    def peers(self) -> tuple[str, ...]:
        return (CUDNN, FLASH) if self.head_size == self.value_size else (CUDNN,)

    def contenders(self, inputs: Inputs) -> list[Contender]:
        q = inputs.normal(self.batch, self.length, self.heads, self.head_size)
        k = inputs.normal(self.batch, self.length, self.kv_heads, self.head_size)
        v = inputs.normal(self.batch, self.length, self.kv_heads, self.value_size)

        def keys_of(sequence: int) -> Outputs:
            return k[CHECKED, sequence], v[CHECKED, sequence]

        def ours(i: int) -> Outputs:
            return truetile.attention(q[i], k[i], v[i], causal=self.causal, return_lse=True)

        check = attention_check(self.batch, self.causal, q[CHECKED], lambda rows, i: rows[i], keys_of, with_lse=True)
        peers = [
            Contender(CUDNN, Role.PEER, lambda: lambda i: cudnn(q[i], k[i], v[i], self.causal, lse=True), check),
            Contender(FLASH, Role.PEER, lambda: lambda i: flash(q[i], k[i], v[i], self.causal), check),
        ]
        return [Contender(OURS, Role.OURS, lambda: ours, check), *(peer for peer in peers if peer.name in self.peers)]


def _workloads(
    sizes: tuple[int, int], grids: tuple[tuple[int, int, int], ...], lengths: tuple[int, ...]
) -> list[Dense]:
    return [Dense(*sizes, *grid, length, causal) for grid in grids for length in lengths for causal in (False, True)]


WHOLE = [_workloads(sizes, GRIDS, LENGTHS) for sizes in ((128, 128), (64, 64), (192, 128))]
SAMPLE = _workloads((256, 256), SAMPLE_GRIDS, SAMPLE_LENGTHS)


def verdicts(rows: Mapping[str, Row]) -> list[Verdict]:
    found = []
    for workloads in (*WHOLE, SAMPLE):
        target = f"{workloads[0].group} against the faster peer"
        ratios = [ratio(rows.get(workload.name), workload.peers) for workload in workloads]
        found += [geometric_mean(target, 0.9 if workloads is SAMPLE else 1.05, ratios), lowest(target, 0.9, ratios)]
        if workloads is not SAMPLE:
            found.append(geometric_mean(f"aim, {target}", 1.1, ratios))
    return found


SUITE = Suite([workload for workloads in (*WHOLE, SAMPLE) for workload in workloads], verdicts)
