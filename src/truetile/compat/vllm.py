"""vLLM's `unified_attention`, with its signature and conventions, on `truetile.paged_attention`."""

import torch

from truetile.compat._arguments import count_of, soft_cap_of, window_of
from truetile.errors import InputError, UnsupportedError
from truetile.ops.attention.api import paged_attention
from truetile.runtime.checks import FLOATS, FP8, INDICES, dtype_name, expect

__all__ = ["unified_attention"]

_UNQUANTISED, _FP8_PER_TENSOR = 0, 1  # of vLLM's KVQuantMode, an IntEnum


def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    seq_threshold_3D: int | None = None,
    num_par_softmax_segments: int | None = None,
    softmax_segm_output: torch.Tensor | None = None,
    softmax_segm_max: torch.Tensor | None = None,
    softmax_segm_expsum: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    mm_prefix_range: torch.Tensor | None = None,
    rswa_prefix_lens: torch.Tensor | None = None,
    rswa_window: int | None = None,
    use_alibi_sqrt: bool = False,
    kv_quant_mode: int = _UNQUANTISED,
    k_scale_cache: torch.Tensor | None = None,
    v_scale_cache: torch.Tensor | None = None,
    chunk_lookback: int = -1,
    use_td: bool = False,
    mm_prefix_clamp_sliding_window: bool = False,
    window_aware_segments: bool = True,
) -> None:
    """Fill `out` from q of (tokens, heads, size) and caches of (pages, page_size, kv_heads, size).

    As in vLLM, `window_size[0]` alone sets the window, which reaches as far to the right when the call is not causal.
    A descale is one number, read from its first element, and counts only when `kv_quant_mode` is FP8_PER_TENSOR.

    The arguments that steer vLLM's own launch change no result, so they are accepted and not used: `max_seqlen_k`,
    `seq_threshold_3D`, `num_par_softmax_segments`, `softmax_segm_*`, `use_td` and `window_aware_segments`.
    """
    if isinstance(causal, torch.Tensor):
        raise UnsupportedError("causal is a tensor, and a mask for each sequence is not supported: pass True or False")
    alibi = alibi_slopes is not None
    for asked, feature in (
        (output_scale is not None, "output_scale"),
        (qq_bias is not None, "qq_bias"),
        (mm_prefix_range is not None, "mm_prefix_range"),
        (rswa_prefix_lens is not None and rswa_window is not None, "rswa_prefix_lens with rswa_window"),
        (use_alibi_sqrt, "use_alibi_sqrt"),
        (kv_quant_mode not in (_UNQUANTISED, _FP8_PER_TENSOR), "a kv_quant_mode other than NONE or FP8_PER_TENSOR"),
        (k_scale_cache is not None, "k_scale_cache"),
        (v_scale_cache is not None, "v_scale_cache"),
        (chunk_lookback > -1, "chunk_lookback"),
        # vLLM's bias is signed and counts from the chunk's first query. Elsewhere that is the same as a distance.
        (alibi and not causal, "alibi_slopes with causal=False"),
        (alibi and sinks is not None, "alibi_slopes with sinks"),
    ):
        if asked:
            raise UnsupportedError(f"{feature} is not supported: use vLLM's own unified_attention for this layer")
    (reach, _), soft_cap = window_of(window_size), soft_cap_of(softcap)
    max_queries = count_of("max_seqlen_q", max_seqlen_q)

    expect("q", q, ("tokens", "heads", "size"), (*FLOATS, *FP8))
    expect("out", out, None, FLOATS, q.device)
    fp8_queries = q.dtype in FP8
    expect("k", k, ("pages", "page_size", "kv_heads", q.shape[2]), FP8 if fp8_queries else (q.dtype, *FP8), q.device)
    expect("v", v, (*k.shape[:3], "size"), k.dtype, q.device)
    expect("seqused_k", seqused_k, ("sequences",), INDICES, q.device)
    expect("cu_seqlens_q", cu_seqlens_q, (len(seqused_k) + 1,), INDICES, q.device)
    expect("block_table", block_table, ("sequences", "pages"), INDICES, q.device)
    if len(block_table) < len(seqused_k):
        raise InputError(
            f"block_table has {len(block_table)} rows, and needs one for each of {len(seqused_k)} sequences"
        )
    if len(seqused_k) == 0:
        return

    k_scale = v_scale = None
    if kv_quant_mode == _FP8_PER_TENSOR:
        if k.dtype not in FP8:
            raise InputError(f"kv_quant_mode is FP8_PER_TENSOR and k is {dtype_name(k.dtype)}: view the caches as fp8")
        k_scale, v_scale = _first("k_descale", k_descale, q), _first("v_descale", v_descale, q)
        if fp8_queries:
            k_scale = k_scale * _first("q_descale", q_descale, q)
    elif fp8_queries:
        raise InputError("q is fp8, so kv_quant_mode must be FP8_PER_TENSOR")
    if q_descale is not None and not fp8_queries:
        raise InputError(f"q_descale is for fp8 queries, and q is {dtype_name(q.dtype)}: pass None")
    if fp8_queries:  # either 16-bit type holds them exactly
        q = q.to(torch.float16 if out.dtype is torch.float16 else torch.bfloat16)
    paged_attention(
        q,
        k,
        v,
        block_table[: len(seqused_k)],
        seqused_k,
        cu_seqlens_q,
        causal=bool(causal),
        window=None if reach is None else reach + 1,
        scale=softmax_scale,
        soft_cap=soft_cap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        max_queries=max_queries,
        out=out,
    )


def _first(name: str, descale: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor:
    if descale is None:
        raise InputError(f"{name} is None, and kv_quant_mode FP8_PER_TENSOR needs it: pass a float32 tensor")
    expect(name, descale, None, torch.float32, q.device)
    if descale.numel() == 0:
        raise InputError(f"{name} is empty, and must hold the scale")
    return descale[(0,) * descale.ndim]
