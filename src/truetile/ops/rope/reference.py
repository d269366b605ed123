"""RoPE and the cache write in plain PyTorch."""

from functools import lru_cache

import torch

from truetile.ops.norm.reference import rms_norm
from truetile.ops.rope.spec import Rope
from truetile.runtime.autocast import without_autocast


@without_autocast
def rope(
    q: torch.Tensor, k: torch.Tensor | None, positions: torch.Tensor, spec: Rope, table: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    cos, sin = _cos_sin(positions, spec, table, q.dtype)
    return _rotate(q, cos, sin, spec), None if k is None else _rotate(k, cos, sin, spec)


@without_autocast
def rope_and_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    spec: Rope,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    table: torch.Tensor | None = None,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> torch.Tensor:
    q = q if q_norm is None else rms_norm(q, q_norm, eps)
    k = k if k_norm is None else rms_norm(k, k_norm, eps)
    cos, sin = _cos_sin(positions, spec, table, q.dtype)
    q, k = _rotate(torch.cat((q, k), 1), cos, sin, spec).split_with_sizes((q.shape[1], k.shape[1]), 1)
    write_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    return q.contiguous()


def write_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    if not _all_below(slots, pages * page_size):
        kept = (slots >= 0) & (slots.long() < pages * page_size)
        k, v, slots = k[kept], v[kept], slots[kept]
    where = slots // page_size, slots % page_size
    k_cache.index_put_(where, _as_stored(k, k_cache.dtype, k_scale))
    v_cache.index_put_(where, _as_stored(v, v_cache.dtype, v_scale))


def _all_below(indices: torch.Tensor, stop: int) -> bool:
    listed = indices.tolist()  # for the few tokens of a decode step, much quicker than tensor comparisons
    return not listed or (min(listed) >= 0 and max(listed) < stop)


@lru_cache(maxsize=64)
def _frequencies(spec: Rope, device: torch.device) -> torch.Tensor:
    return torch.tensor(spec.frequencies, dtype=torch.float64, device=device)


def _cos_sin(
    positions: torch.Tensor, spec: Rope, table: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, ...]:
    """Two of `[tokens, 1, pairs]`, in float32 or wider."""
    if table is None:
        angles = positions.unsqueeze(1) * _frequencies(spec, positions.device)
        rows = torch.cat((angles.cos(), angles.sin()), 1)
        if spec.attention_factor != 1:
            rows *= spec.attention_factor
    elif _all_below(positions, len(table)):
        rows = table.index_select(0, positions)
    else:
        inside = (positions >= 0) & (positions < len(table))
        rows = table.new_zeros(len(positions), spec.rotary_size)
        rows[inside] = table[positions[inside]]
    return rows.to(torch.float64 if dtype == torch.float64 else torch.float32).unsqueeze(1).chunk(2, 2)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, spec: Rope) -> torch.Tensor:
    size = spec.rotary_size
    whole = size == x.shape[2]
    rotary = x if whole else x[..., :size]
    first, second = (rotary[..., ::2], rotary[..., 1::2]) if spec.interleaved else rotary.chunk(2, 2)
    pair = (first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin)
    turned = (torch.stack(pair, 3).flatten(2) if spec.interleaved else torch.cat(pair, 2)).to(x.dtype)
    return turned if whole else torch.cat((turned, x[..., size:]), 2)


def _as_stored(x: torch.Tensor, dtype: torch.dtype, scale: float | None) -> torch.Tensor:
    if dtype == x.dtype:
        return x
    largest = torch.finfo(dtype).max
    return (x.float() / float(scale or 1.0)).clamp(-largest, largest).to(dtype)
