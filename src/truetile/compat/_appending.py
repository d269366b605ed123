"""The step of `flash_attn_with_kvcache` that rotates new tokens and writes them to the caches."""

import math
from functools import lru_cache

import torch

from truetile.errors import InputError
from truetile.ops.rope.api import Rope, rope, rope_and_cache, write_cache
from truetile.runtime.autocast import without_autocast
from truetile.runtime.checks import FLOATS, expect


@without_autocast
def append(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    ends: torch.Tensor,
    room: int,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    interleaved: bool,
    queries_advance: bool,
) -> torch.Tensor:
    """Write `k` and `v` from each sequence's end on, and return `q`, rotated if there are angles.

    `room` is the most new tokens that can fit, as far as the host knows.
    """
    expect("k", k, (len(q), "new", *k_cache.shape[2:]), q.dtype, q.device)
    expect("v", v, k.shape, q.dtype, q.device)
    capacity = k_cache.shape[1] * math.prod(page_table.shape[1:])
    (queries, size), new = q.shape[1::2], k.shape[1]
    if new > room:
        raise InputError(
            f"k has {new} new tokens and at most {room} fit after cache_seqlens in a cache of {capacity}: "
            "pass a longer cache"
        )
    positions = ends[:, None] + torch.arange(new, device=q.device)
    k, v, caches = k.flatten(0, 1), v.flatten(0, 1), (k_cache, v_cache, _slots(positions, page_table, k_cache))

    if cos is None and sin is None:
        write_cache(k, v, *caches)
        return q
    if cos is None or sin is None:
        raise InputError("only one of rotary_cos and rotary_sin is given: pass both or neither")
    expect("rotary_cos", cos, ("length", "rotary_dim / 2"), FLOATS, q.device)
    expect("rotary_sin", sin, cos.shape, cos.dtype, q.device)
    if len(cos) < max(capacity, 1) or not 0 < 2 * cos.shape[1] <= size:
        raise InputError(
            f"rotary_cos has shape {tuple(cos.shape)}, and needs a row for each of the cache's {capacity} positions "
            f"and 1 to {size // 2} columns"
        )
    spec, tokens = _spec(2 * cos.shape[1], bool(interleaved)), q.flatten(0, 1)
    rows, table = _angles(positions, cos, sin)
    if queries == new and (queries_advance or queries == 1):
        return rope_and_cache(tokens, k, v, rows, spec, *caches, table=table).view(q.shape)
    rope_and_cache(k[:, :0], k, v, rows, spec, *caches, table=table)
    rows, table = _angles(ends[:, None] + torch.arange(queries, device=q.device) * queries_advance, cos, sin)
    return rope(tokens, None, rows, spec, table=table)[0].view(q.shape)


@lru_cache(maxsize=64)
def _spec(rotary_size: int, interleaved: bool) -> Rope:
    return Rope(rotary_size, interleaved=interleaved)


def _slots(positions: torch.Tensor, page_table: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
    """A position that the sequence's pages do not hold gets a slot outside the cache."""
    pages, page_size = cache.shape[:2]
    table = page_table[:, None] if page_table.ndim == 1 else page_table
    inside = positions.clamp(0, table.shape[1] * page_size - 1)
    page = table.gather(1, inside // page_size).long().clamp(-1, pages)
    return (page * page_size + inside % page_size).masked_fill_(inside != positions, -1).flatten()


def _angles(positions: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions and a table for `rope`. Only the rows in use are widened, so the cost does not grow with the cache."""
    positions = positions.flatten()
    inside = positions.clamp(0, len(cos) - 1)
    rows = torch.arange(len(positions), device=cos.device).masked_fill_(inside != positions, -1)
    return rows, torch.cat((cos[inside], sin[inside]), 1).float()
