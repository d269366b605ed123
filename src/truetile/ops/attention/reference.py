"""What attention computes, in plain PyTorch, one sequence at a time."""

import math
from collections.abc import Iterator

import torch

from truetile.ops.attention import shortcuts
from truetile.ops.attention.call import Call
from truetile.runtime.autocast import without_autocast

_QUERIES_AT_ONCE = 256  # keeps memory linear in the keys


@without_autocast
def attend(call: Call) -> None:
    """Fill `call.out` and `call.lse`."""
    plain = shortcuts.is_plain(call)
    if plain and (out := shortcuts.decode(call)) is not None:
        call.out.copy_(out)
        return
    wide = torch.promote_types(call.q.dtype, torch.float32)
    for sequence, (first_query, queries, first_key, keys) in enumerate(_spans(call)):
        batch = sequence if call.query_starts is None else 0
        k, v = (_gather(call, cache, sequence, first_key, keys).to(wide) for cache in (call.k, call.v))
        whole = slice(first_query, first_query + queries)
        if plain and queries == keys and (out := shortcuts.prefill(call.q[batch, whole], k, v, call.scale)) is not None:
            call.out[batch, whole] = out
            continue
        for start in range(0, queries, _QUERIES_AT_ONCE):
            rows = slice(first_query + start, first_query + min(start + _QUERIES_AT_ONCE, queries))
            position = start + (0 if call.mask.top_left else keys - queries)
            logits = _logits(call, sequence, rows, position, call.q[batch, rows].to(wide), k)
            call.out[batch, rows], lse = _weigh(call, logits, v)
            if call.lse is not None and lse is not None:
                call.lse[batch, rows] = lse.T


def _spans(call: Call) -> Iterator[tuple[int, int, int, int]]:
    """Each sequence's (first query, queries, first key, keys), cut to what the tensors hold."""

    def spans(starts: torch.Tensor | None, lengths: torch.Tensor | None, limit: int) -> Iterator[tuple[int, int]]:
        firsts = [0] * call.sequences if starts is None else starts.tolist()
        counts = None if lengths is None else lengths.tolist()
        for i in range(call.sequences):
            first = min(max(firsts[i], 0), limit)
            count = counts[i] if counts is not None else limit if starts is None else firsts[i + 1] - first
            yield first, min(max(count, 0), limit - first)

    queries = spans(call.query_starts, call.query_lengths, call.q.shape[1])
    keys = spans(call.key_starts, call.key_lengths, call.most_keys)
    return (query + key for query, key in zip(queries, keys, strict=True))


def _gather(call: Call, cache: torch.Tensor, sequence: int, first: int, keys: int) -> torch.Tensor:
    """One sequence's keys or values as (kv_heads, keys, size). A page that the cache lacks reads as zeros."""
    if call.page_table is None:
        return cache[sequence if call.key_starts is None else 0, first : first + keys].transpose(0, 1)
    ids = call.page_table[sequence].reshape(-1)[: -(-(first + keys) // max(cache.shape[1], 1))]
    if all(0 <= page < len(cache) for page in ids.tolist()):
        pages = cache.index_select(0, ids)
    else:
        present = (ids >= 0) & (ids < len(cache))
        pages = cache.new_zeros((len(ids), *cache.shape[1:]))
        pages[present] = cache[ids[present]]
    return pages.flatten(0, 1)[first : first + keys].transpose(0, 1)


def _logits(call: Call, sequence: int, rows: slice, position: int, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """(heads, queries, keys), with -inf where a key is hidden."""
    (queries, heads, size), (kv_heads, keys, _) = q.shape, k.shape
    scale = call.scale if call.k_scale is None else call.scale * call.k_scale.item()
    logits = torch.bmm(q.transpose(0, 1).reshape(kv_heads, -1, size), k.mT).view(heads, queries, keys).mul_(scale)
    if call.soft_cap is not None:
        logits = call.soft_cap * torch.tanh(logits / call.soft_cap)
    left, right = call.mask.left, call.mask.right
    hides_left = left is not None and position + queries - 1 > left
    hides_right = right is not None and position + right < keys - 1
    if call.bias is not None:
        bias = call.bias[sequence, :, rows, :keys]
        logits = (logits + bias).masked_fill_(bias == -math.inf, -math.inf)
    if hides_left or hides_right or call.alibi_slopes is not None:
        ahead = (
            torch.arange(keys, device=q.device) - torch.arange(position, position + queries, device=q.device)[:, None]
        )
        if call.alibi_slopes is not None:
            logits -= call.alibi_slopes[sequence, :, None, None].to(q.dtype) * ahead.abs()
        if left is not None:
            logits.masked_fill_(ahead < -left, -math.inf)
        if right is not None:
            logits.masked_fill_(ahead > right, -math.inf)
    return logits


def _weigh(call: Call, logits: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The softmax-weighted values as (queries, heads, size), and the log-sum-exp as (heads, queries) if wanted."""
    heads, queries, keys = logits.shape

    def times(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return torch.bmm(weights.reshape(len(v), heads // len(v) * queries, keys), values).view(heads, queries, -1)

    with_sinks = logits
    if call.sinks is not None:
        with_sinks = torch.cat([logits, call.sinks.to(logits.dtype)[:, None, None].expand(heads, queries, 1)], -1)
    weights = with_sinks.softmax(-1)[..., :keys]
    out = times(weights, v)
    if math.isnan(out.sum()):  # a row with no key, or a hidden value that is not finite, since 0 x NaN is NaN
        seen, finite = logits != -math.inf, v.isfinite()
        spoilt = (seen & ~finite.all(-1).repeat_interleave(heads // len(v), 0)[:, None]).any(-1, keepdim=True)
        out = times(weights.where(seen, 0.0), v.where(finite, 0.0)).masked_fill_(spoilt, math.nan)
    if call.v_scale is not None:
        out *= call.v_scale
    return out.transpose(0, 1), None if call.lse is None else with_sinks.logsumexp(-1)
