"""Attention over dense or padded batches, ragged batches and paged caches. docs/attention.md has every option."""

import math
from numbers import Integral
from typing import Any

import torch

from truetile.errors import InputError
from truetile.ops.attention import reference
from truetile.ops.attention.call import (
    WORKSPACE_BYTES,
    Call,
    Causal,
    Window,
    WorkLists,
    check_heads,
    expect_own_memory,
    is_float32,
    mask_of,
    scoring,
)
from truetile.runtime.checks import FLOATS, FP8, INDICES, expect, expect_apart, expect_writable
from truetile.runtime.device import arch_of
from truetile.runtime.memory import unwritten
from truetile.runtime.tracing import is_tracing

__all__ = ["WorkLists", "attention", "paged_attention", "ragged_attention"]

Result = Any  # the output, or (output, log-sum-exp) with return_lse


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    layout: str = "bshd",
    causal: Causal = False,
    window: Window = None,
    query_lengths: torch.Tensor | None = None,
    key_lengths: torch.Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """Attention over a batch of (batch, tokens, heads, size) tensors, or (batch, heads, tokens, size) for "bhsd".

    With lengths, sequences are padded on the right. Padded queries are skipped: their rows are zero in a new output,
    and left as they were in `out`. The log-sum-exp is (batch, heads, tokens).
    """
    if layout not in ("bshd", "bhsd"):
        raise InputError(f"layout must be 'bshd' or 'bhsd', and is {layout!r}")

    def ordered(batch: Any, tokens: Any, heads: Any, size: Any) -> tuple[Any, ...]:
        return (batch, tokens, heads, size) if layout == "bshd" else (batch, heads, tokens, size)

    def canonical(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if layout == "bshd" else tensor.transpose(1, 2)

    _expect_queries(q, ordered("batch", "tokens", "heads", "size"))
    batch, queries, heads, size = canonical(q).shape
    expect("k", k, ordered(batch, "keys", "kv_heads", size), q.dtype, q.device)
    expect("v", v, (*k.shape[:3], "size"), q.dtype, q.device)
    check_heads(canonical(q), canonical(k), canonical(v))
    out, lse = _outputs(q, k, v, out, (batch, heads, queries) if return_lse else None, query_lengths is not None)
    bias = _broadcast_bias(bias, q, (batch, heads, queries, canonical(k).shape[1]))
    if bias is not None:
        expect_apart("out", out, bias=bias)
    call = Call(
        q=canonical(q),
        k=canonical(k),
        v=canonical(v),
        out=canonical(out),
        lse=None if lse is None else lse.transpose(1, 2),
        query_lengths=_indices("query_lengths", query_lengths, (batch,), q),
        key_lengths=_indices("key_lengths", key_lengths, (batch,), q),
        mask=mask_of(causal, window),
        bias=bias,
        **scoring(canonical(q), batch, scale, soft_cap, alibi_slopes, sinks),
    )
    run(call)
    return (out, lse) if return_lse else out


def ragged_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_starts: torch.Tensor,
    key_starts: torch.Tensor,
    *,
    causal: Causal = False,
    window: Window = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    max_queries: int | None = None,
    work: WorkLists | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """Attention over sequences laid end to end in (tokens, heads, size) tensors.

    Sequence i has the queries from query_starts[i] up to query_starts[i + 1], and its keys likewise. `max_queries`
    is a hint, and never changes a result. The log-sum-exp is (heads, tokens).
    """
    _expect_queries(q, ("tokens", "heads", "size"))
    expect("k", k, ("keys", "kv_heads", q.shape[2]), q.dtype, q.device)
    expect("v", v, (*k.shape[:2], "size"), q.dtype, q.device)
    check_heads(q, k, v)
    expect("query_starts", query_starts, ("sequences + 1",), INDICES, q.device)
    expect("key_starts", key_starts, query_starts.shape, INDICES, q.device)
    if len(query_starts) == 0:
        raise InputError("query_starts is empty: it needs one element more than there are sequences")
    out, lse = _outputs(q, k, v, out, (q.shape[1], q.shape[0]) if return_lse else None, True)
    call = Call(
        q=q[None],
        k=k[None],
        v=v[None],
        out=out[None],
        lse=None if lse is None else lse.T[None],
        query_starts=query_starts,
        key_starts=key_starts,
        max_queries=_count("max_queries", max_queries),
        mask=mask_of(causal, window),
        work=work,
        **scoring(q, len(query_starts) - 1, scale, soft_cap, alibi_slopes, sinks),
    )
    run(call)
    return (out, lse) if return_lse else out


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    key_lengths: torch.Tensor,
    query_starts: torch.Tensor | None = None,
    *,
    causal: Causal = True,
    window: Window = None,
    key_starts: torch.Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    max_queries: int | None = None,
    work: WorkLists | None = None,
    workspace_bytes: int = WORKSPACE_BYTES,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
) -> Result:
    """Prefill, decode or any mix of them over caches of (pages, page_size, kv_heads, size).

    With `query_starts`, q is (tokens, heads, size) as in `ragged_attention`. Without, it is (sequences, heads, size)
    or (sequences, tokens, heads, size). A `page_table` of one axis gives each sequence a single page, which is how
    an unpaged cache is read. The caches already hold the new tokens, and `key_lengths` counts them. A
    token's result is the same bits however it is batched, chunked or paged. The log-sum-exp is (heads, tokens), or
    (sequences, heads, tokens) when q has four axes.
    """
    batched = query_starts is None and getattr(q, "ndim", 3) == 4
    _expect_queries(q, ("sequences", "tokens", "heads", "size") if batched else ("tokens", "heads", "size"))
    expect("k_cache", k_cache, ("pages", "page_size", "kv_heads", q.shape[-1]), (q.dtype, *FP8), q.device)
    expect("v_cache", v_cache, (*k_cache.shape[:3], "size"), k_cache.dtype, q.device)
    check_heads(q, k_cache, v_cache, "k_cache")
    table_shape = (len(q) if query_starts is None else "sequences", "pages")
    expect("page_table", page_table, table_shape[: 1 if getattr(page_table, "ndim", 2) == 1 else 2], INDICES, q.device)
    sequences = len(page_table)
    expect("key_lengths", key_lengths, (sequences,), INDICES, q.device)
    lse_shape = (sequences, q.shape[2], q.shape[1]) if batched else (q.shape[1], q.shape[0])
    out, lse = _outputs(q, k_cache, v_cache, out, lse_shape if return_lse else None, query_starts is not None)

    def canonical(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if batched else tensor.unsqueeze(1 if query_starts is None else 0)

    call = Call(
        q=canonical(q),
        k=k_cache,
        v=v_cache,
        out=canonical(out),
        lse=None if lse is None else canonical(lse.transpose(-1, -2)),
        query_starts=_indices("query_starts", query_starts, (sequences + 1,), q),
        key_starts=_indices("key_starts", key_starts, (sequences,), q),
        key_lengths=key_lengths,
        page_table=page_table,
        max_queries=_count("max_queries", max_queries),
        mask=mask_of(causal, window),
        k_scale=_cache_scale("k_scale", k_scale, k_cache),
        v_scale=_cache_scale("v_scale", v_scale, v_cache),
        work=work,
        workspace_bytes=_count("workspace_bytes", workspace_bytes) or 0,
        **scoring(q, sequences, scale, soft_cap, alibi_slopes, sinks),
    )
    run(call)
    return (out, lse) if return_lse else out


def run(call: Call) -> None:
    if call.work is not None and not isinstance(call.work, WorkLists):
        raise InputError(f"work must be a truetile.WorkLists or None, and is a {type(call.work).__name__}")
    if call.out.numel() == 0 or call.sequences == 0:
        return
    if is_tracing():
        from truetile.ops.attention import custom

        custom.attend(call)
    elif (arch := arch_of(call.q.device)) is None:
        reference.attend(call)
    else:
        from truetile.ops.attention import dispatch

        dispatch.attend(call, arch)


def _expect_queries(q: torch.Tensor, shape: tuple[str, ...]) -> None:
    # Only the reference takes float64.
    exact = getattr(q, "dtype", None) is torch.float64 and not is_tracing() and arch_of(q.device) is None
    expect("q", q, shape, torch.float64 if exact else FLOATS)


def _outputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
    lse_shape: tuple[int, ...] | None,
    has_gaps: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """With `has_gaps`, some rows may belong to no sequence, and no kernel visits those."""
    shape = (*q.shape[:-1], v.shape[-1])
    if out is None:
        out = q.new_zeros(shape) if has_gaps else unwritten(shape, q.dtype, q.device)
    else:
        expect("out", out, shape, (q.dtype, torch.float32), q.device)
        expect_writable("out", out)
        expect_own_memory(out, q, k, v)
    if lse_shape is None:
        return out, None
    lse = q.new_empty(lse_shape, dtype=torch.promote_types(q.dtype, torch.float32))
    return out, lse.fill_(-math.inf) if has_gaps else lse


def _indices(name: str, tensor: torch.Tensor | None, shape: tuple[int, ...], q: torch.Tensor) -> torch.Tensor | None:
    if tensor is not None:
        expect(name, tensor, shape, INDICES, q.device)
    return tensor


def _count(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or value < 0:
        raise InputError(f"{name} must be an int of at least 0, and is {value!r}")
    return int(value)


def _broadcast_bias(bias: torch.Tensor | None, q: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
    if bias is None:
        return None
    expect("bias", bias, None, (*FLOATS, q.dtype), q.device)
    try:
        return bias.expand(shape)
    except RuntimeError:
        raise InputError(
            f"bias has shape {tuple(bias.shape)}, and must broadcast to (batch, heads, queries, keys) = {shape}"
        ) from None


def _cache_scale(name: str, scale: float | torch.Tensor | None, cache: torch.Tensor) -> torch.Tensor | None:
    if scale is None:
        return None
    if cache.dtype not in FP8:
        raise InputError(f"{name} is for an fp8 cache, and this one is not: leave it out")
    if not isinstance(scale, torch.Tensor):
        if not is_float32(scale):
            raise InputError(f"{name} must be a finite number or a tensor of one, and is {scale!r}")
        return torch.full((1,), float(scale), dtype=torch.float32, device=cache.device)
    expect(name, scale, None, torch.float32, cache.device)
    if scale.numel() != 1:
        raise InputError(f"{name} must be one number for the whole cache, and has shape {tuple(scale.shape)}")
    return scale.reshape(1)
