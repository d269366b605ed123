"""What the attention suites share: counting the work, checking the answer, and calling the peers."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch

from truetile.tools.bench.workload import Check, Outputs, spread

CUDNN, FLASH = "cuDNN", "FlashAttention-2"
FLASHINFER = {"FlashInfer fa2": "fa2", "FlashInfer fa3": "fa3"}


def starts_of(lengths: Sequence[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def pairs(queries: int, keys: int, causal: bool) -> int:
    """How many (query, key) pairs count as work."""
    return queries * keys - (queries * (queries - 1) // 2 if causal else 0)


def attention_check(
    sequences: int,
    causal: bool,
    q: torch.Tensor,
    rows_of: Callable[[torch.Tensor, int], torch.Tensor],
    keys_of: Callable[[int], Sequence[torch.Tensor]],
    with_lse: bool = False,
) -> Check:
    """Checks some queries of some heads of some sequences. A causal mask is aligned at the bottom right.

    `rows_of` cuts a sequence's (tokens, heads, size) out of q or an output, and `keys_of` gives its K and V likewise. A
    log-sum-exp is (sequences, heads, tokens). It joins its row as one more element, in proportion to the row's norm.
    """
    chosen = spread(sequences, 3)

    def places(sequence: int) -> tuple[list[int], list[int]]:
        tokens, heads, _ = rows_of(q, sequence).shape
        return spread(tokens, 8), spread(heads, 3)

    def joined(rows: torch.Tensor, lse: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows, rows.norm(dim=-1, keepdim=True) * lse[..., None]], -1)

    @cache
    def answer(sequence: int) -> tuple[torch.Tensor, torch.Tensor]:
        (tokens, heads), queries = places(sequence), rows_of(q, sequence)
        k, v = keys_of(sequence)
        kv_heads = [head * k.shape[1] // queries.shape[1] for head in heads]
        logits = torch.einsum("qhd,khd->qhk", queries[tokens][:, heads].double(), k[:, kv_heads].double())
        logits *= queries.shape[-1] ** -0.5
        if causal:
            last_seen = torch.tensor(tokens, device=q.device)[:, None, None] + len(k) - len(queries)
            logits.masked_fill_(torch.arange(len(k), device=q.device) > last_seen, float("-inf"))
        return torch.einsum("qhk,khd->qhd", logits.softmax(-1), v[:, kv_heads].double()), logits.logsumexp(-1)

    def exact() -> torch.Tensor:
        answers = map(answer, chosen)
        return torch.cat([joined(rows, torch.zeros_like(lse)) if with_lse else rows for rows, lse in answers])

    def sample(outputs: Outputs) -> torch.Tensor:
        parts = []
        for sequence in chosen:
            tokens, heads = places(sequence)
            rows = rows_of(outputs[0], sequence)[tokens][:, heads].double()
            if with_lse:
                rows = joined(rows, outputs[1][sequence].T[tokens][:, heads] - answer(sequence)[1])
            parts.append(rows)
        return torch.cat(parts)

    return Check(exact, sample, tolerance=1.5e-2)


def cudnn(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, lse: bool, bias: torch.Tensor | None = None
) -> Outputs:
    """The op behind torch's cuDNN backend, on (batch, tokens, heads, size). It aligns a causal mask at the top left."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, sums, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, bias, lse, 0.0, causal)
    return [out.transpose(1, 2), sums.flatten(2)] if lse else [out.transpose(1, 2)]


def flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Outputs:
    """The op behind torch's FlashAttention-2 backend, likewise. It aligns a causal mask at the bottom right."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out, sums, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal)
    return out.transpose(1, 2), sums


def flashinfer_wrapper(kind: str, backend: str, device: torch.device) -> Any:
    import flashinfer

    workspace = torch.empty(512 * 2**20, dtype=torch.uint8, device=device)
    return getattr(flashinfer, f"BatchPrefillWith{kind}KVCacheWrapper")(workspace, "NHD", backend=backend)
