"""The reference's commonest calls, through PyTorch's fused attention. They set the engine's speed on a CPU."""

import math

import torch
from torch.nn.functional import scaled_dot_product_attention

from truetile.ops.attention.call import Call, Mask


def is_plain(call: Call) -> bool:
    extras = (call.lse, call.soft_cap, call.bias, call.alibi_slopes, call.sinks, call.key_starts)
    in_float32 = call.q.dtype is call.k.dtype is torch.float32
    return in_float32 and call.q.is_cpu and call.mask == Mask(right=0) and all(extra is None for extra in extras)


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> torch.Tensor | None:
    """A whole sequence, or None if a NaN needs the plain reference's care. k and v have their heads first."""
    by_head = q.transpose(0, 1)[None]
    out = scaled_dot_product_attention(by_head, k[None], v[None], is_causal=True, scale=scale, enable_gqa=True)
    return None if math.isnan(out.sum()) else out[0].transpose(0, 1)


def decode(call: Call) -> torch.Tensor | None:
    """One query for each sequence, all at once. None if the call is another kind, or padding would waste too much."""
    table, lengths, (sequences, queries, heads, size) = call.page_table, call.key_lengths, call.q.shape
    if table is None or lengths is None or table.ndim != 2 or queries != 1 or call.query_starts is not None:
        return None
    counts, (pages, page_size, kv_heads, _) = lengths.tolist(), call.k.shape
    longest = max(counts)
    if min(counts) < 1 or longest > call.most_keys or longest * sequences > 2 * sum(counts):
        return None
    ids = table[:, : -(-longest // page_size)].flatten()
    if not all(0 <= page < pages for page in ids.tolist()):
        return None
    k, v = (
        cache.permute(2, 0, 1, 3).index_select(1, ids).view(kv_heads, sequences, -1, cache.shape[3]).transpose(0, 1)
        for cache in (call.k, call.v)
    )
    k, v = k.narrow(2, 0, longest), v.narrow(2, 0, longest)
    seen = None if min(counts) == longest else (torch.arange(longest) < lengths[:, None])[:, None, None]
    out = scaled_dot_product_attention(call.q.reshape(sequences, kv_heads, -1, size), k, v, seen, scale=call.scale)
    return None if math.isnan(out.sum()) else out.reshape(sequences, 1, heads, -1)
