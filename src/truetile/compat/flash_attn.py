"""FlashAttention 2's forward functions, with its signatures and conventions, on truetile's kernels.

A causal mask is aligned bottom-right, a window is inclusive with -1 for no limit, and a row with no keys gives zeros
and a log-sum-exp of +inf. `return_attn_probs` gives (out, log-sum-exp, an empty tensor), as the original does
without dropout. `deterministic` concerns the backward pass alone, and `max_seqlen_*` never change a result.

With a causal mask and ALiBi, the original shifts each row's logits and so its log-sum-exp. Here it is not shifted.
"""

import math
from typing import Any

import torch

from truetile.compat._appending import append
from truetile.compat._arguments import count_of, soft_cap_of, window_of
from truetile.errors import InputError, UnsupportedError
from truetile.ops.attention.api import attention, paged_attention, ragged_attention
from truetile.runtime.checks import FLOATS, INDICES, expect

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, tokens, heads, size) tensors. The log-sum-exp is (batch, heads, tokens)."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attention(q, k, v, return_lse=bool(return_attn_probs), **options)
    return (*_with_lse(*result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on one tensor of (batch, tokens, 3, heads, size)."""
    expect("qkv", qkv, ("batch", "tokens", 3, "heads", "size"), FLOATS)
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with K and V in one tensor of (batch, keys, 2, kv_heads, size)."""
    expect("q", q, ("batch", "tokens", "heads", "size"), FLOATS)
    expect("kv", kv, (len(q), "keys", 2, "kv_heads", q.shape[3]), q.dtype, q.device)
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over sequences laid end to end in (tokens, heads, size) tensors. The log-sum-exp is (heads, tokens).

    With `block_table`, k and v are caches of (pages, page_size, kv_heads, size), and a page may have any size.
    """
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"max_queries": count_of("max_seqlen_q", max_seqlen_q), "return_lse": bool(return_attn_probs)}
    expect("q", q, ("tokens", "heads", "size"), FLOATS)
    expect("cu_seqlens_q", cu_seqlens_q, ("batch + 1",), INDICES, q.device)
    expect("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device)
    if len(cu_seqlens_q) == 0:
        raise InputError("cu_seqlens_q is empty: it needs one element more than there are sequences")
    if block_table is None:
        result = ragged_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        expect("k", k, ("pages", "page_size", "kv_heads", q.shape[2]), q.dtype, q.device)
        expect("v", v, (*k.shape[:3], "size"), q.dtype, q.device)
        expect("block_table", block_table, (len(cu_seqlens_q) - 1, "pages"), INDICES, q.device)
        result = paged_attention(q, k, v, block_table, cu_seqlens_k.diff(), cu_seqlens_q, **options)
    return (*_with_lse(*result), q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on one tensor of (tokens, 3, heads, size)."""
    expect("qkv", qkv, ("tokens", 3, "heads", "size"), FLOATS)
    q, k, v = qkv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with K and V in one tensor of (keys, 2, kv_heads, size)."""
    expect("q", q, ("tokens", "heads", "size"), FLOATS)
    expect("kv", kv, ("keys", 2, "kv_heads", q.shape[2]), q.dtype, q.device)
    k, v = kv.unbind(1)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v`, if given, into the caches at `cache_seqlens`, then attend as `paged_attention` does.

    `cache_seqlens` counts the left padding. Rotary turns new keys from `cache_seqlens` on, and the queries too if the
    mask is causal or a window; otherwise every query is at `cache_seqlens`. `num_splits=1` keeps each sequence whole,
    and any other value leaves splitting to the work list. The bits are the same either way.

    An int `cache_seqlens` that overflows the cache is refused. A tensor is not read on the host: tokens past the end
    are dropped, and the mask aligns the last query with the cache's last key.
    """
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if count_of("num_splits", num_splits) == 1:
        options["workspace_bytes"] = 0
    expect("q", q, ("batch", "tokens", "heads", "size"), FLOATS)
    expect("k_cache", k_cache, ("batch or pages", "keys", "kv_heads", q.shape[3]), q.dtype, q.device)
    expect("v_cache", v_cache, (*k_cache.shape[:3], "size"), q.dtype, q.device)
    table = _page_table(q, k_cache, cache_batch_idx, block_table)
    if cache_leftpad is not None:
        expect("cache_leftpad", cache_leftpad, (len(q),), INDICES, q.device)
    capacity = k_cache.shape[1] * math.prod(table.shape[1:])
    if isinstance(cache_seqlens, torch.Tensor):
        expect("cache_seqlens", cache_seqlens, (len(q),), INDICES, q.device)
        ends, room = cache_seqlens, capacity
    else:
        length = capacity if cache_seqlens is None else count_of("cache_seqlens", cache_seqlens)
        if length > capacity:
            raise InputError(f"cache_seqlens is {length} and a sequence's cache holds {capacity}: pass a longer cache")
        ends, room = q.new_full((len(q),), length, dtype=torch.int32), capacity - length

    if k is not None and v is not None:
        if cache_seqlens is None:
            raise InputError("cache_seqlens is None, and must say where in the caches k and v go")
        queries_advance = options["causal"] or options["window"] != (None, None)
        rotary = rotary_cos, rotary_sin, rotary_interleaved, queries_advance
        q = append(q, k, v, k_cache, v_cache, table, ends, room, *rotary)
        ends = ends + k.shape[1]
    elif k is not None or v is not None:
        raise InputError("only one of k and v is given: pass both or neither")
    elif rotary_cos is not None or rotary_sin is not None:
        raise InputError(
            "rotary_cos and rotary_sin apply only when k and v are appended: pass those, or leave them out"
        )

    lengths = ends if cache_leftpad is None else ends - cache_leftpad
    options |= {"key_starts": cache_leftpad, "return_lse": bool(return_softmax_lse)}
    result = paged_attention(q, k_cache, v_cache, table, lengths, **options)
    return _with_lse(*result) if return_softmax_lse else result


def _page_table(
    q: torch.Tensor, k_cache: torch.Tensor, cache_batch_idx: torch.Tensor | None, block_table: torch.Tensor | None
) -> torch.Tensor:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise InputError("cache_batch_idx is for an unpaged cache: select rows of block_table instead")
        expect("block_table", block_table, (len(q), "pages"), INDICES, q.device)
        return block_table
    if cache_batch_idx is not None:
        expect("cache_batch_idx", cache_batch_idx, (len(q),), INDICES, q.device)
        return cache_batch_idx
    if len(k_cache) < len(q):
        raise InputError(f"k_cache holds {len(k_cache)} sequences and q has {len(q)}: pass one row for each")
    return torch.arange(len(q), dtype=torch.int32, device=q.device)


def _options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
) -> dict[str, Any]:
    if dropout_p != 0:
        raise UnsupportedError(f"dropout_p is {dropout_p} and truetile has no dropout: pass 0.0")
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": window_of(window_size),
        "soft_cap": soft_cap_of(softcap),
        "alibi_slopes": alibi_slopes,
    }


def _with_lse(out: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return out, lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
