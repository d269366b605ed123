"""FlashInfer's RoPE functions, with its signatures and conventions, on truetile's kernel.

Angles are more accurate than FlashInfer's far from position 0, so results are close to its own and not equal.
"""

from functools import lru_cache
from numbers import Integral

import torch

from truetile.errors import InputError
from truetile.ops.rope.api import Rope, rope
from truetile.runtime.checks import FLOATS, INDICES, expect

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
]


def apply_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate a ragged batch: sequence i is rows `indptr[i]:indptr[i + 1]`, and starts at position `offsets[i]`."""
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta)
    return _apply(q, k, _positions(q, indptr, offsets), spec, inplace=False)


def apply_rope_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope`, in place."""
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta)
    _apply(q, k, _positions(q, indptr, offsets), spec, inplace=True)


def apply_rope_pos_ids(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `[tokens, heads, head_dim]` by `pos_ids / rope_scale`."""
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta)
    return _apply(q, k, pos_ids, spec, inplace=False)


def apply_rope_pos_ids_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    """`apply_rope_pos_ids`, in place."""
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta)
    _apply(q, k, pos_ids, spec, inplace=True)


def apply_llama31_rope(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`apply_rope` with Llama 3.1's scaling."""
    bands = low_freq_factor, high_freq_factor, old_context_len
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta, bands)
    return _apply(q, k, _positions(q, indptr, offsets), spec, inplace=False)


def apply_llama31_rope_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    indptr: torch.Tensor,
    offsets: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope`, in place."""
    bands = low_freq_factor, high_freq_factor, old_context_len
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta, bands)
    _apply(q, k, _positions(q, indptr, offsets), spec, inplace=True)


def apply_llama31_rope_pos_ids(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`apply_rope_pos_ids` with Llama 3.1's scaling."""
    bands = low_freq_factor, high_freq_factor, old_context_len
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta, bands)
    return _apply(q, k, pos_ids, spec, inplace=False)


def apply_llama31_rope_pos_ids_inplace(
    q: torch.Tensor,
    k: torch.Tensor,
    pos_ids: torch.Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    """`apply_llama31_rope_pos_ids`, in place."""
    bands = low_freq_factor, high_freq_factor, old_context_len
    spec = _spec(_rotary_size(q, rotary_dim), interleave, rope_scale, rope_theta, bands)
    _apply(q, k, pos_ids, spec, inplace=True)


def apply_rope_with_cos_sin_cache(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `[tokens, heads * head_size]` by a float32 `[length, rotary_dim]` cache of cosines, then sines."""
    q, k = _as_heads("query", query, head_size), _as_heads("key", key, head_size)
    q, k = _apply(q, k, positions, _spec_of_cache(cos_sin_cache, is_neox), cos_sin_cache, inplace=False)
    return q.reshape(query.shape), k.reshape(key.shape)


def apply_rope_with_cos_sin_cache_inplace(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
) -> None:
    """`apply_rope_with_cos_sin_cache`, in place."""
    q, k = _as_heads("query", query, head_size), _as_heads("key", key, head_size)
    _apply(q, k, positions, _spec_of_cache(cos_sin_cache, is_neox), cos_sin_cache, inplace=True)


def _apply(
    q: torch.Tensor,
    k: torch.Tensor,
    positions: torch.Tensor,
    spec: Rope,
    table: torch.Tensor | None = None,
    *,
    inplace: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    expect("k", k, None, FLOATS)
    new_q, new_k = rope(q, k, positions, spec, table=table, inplace=inplace)
    assert new_k is not None
    return new_q, new_k


def _rotary_size(q: torch.Tensor, rotary_dim: int | None) -> int:
    expect("q", q, ("tokens", "heads", "head_dim"), FLOATS)
    return q.shape[2] if rotary_dim is None else rotary_dim


@lru_cache(maxsize=256)
def _spec(
    rotary_size: int, interleave: bool, scale: float, theta: float, bands: tuple[float, float, int] | None = None
) -> Rope:
    scaling = {"rope_type": "linear" if bands is None else "llama3", "factor": scale}
    if bands is not None:
        scaling.update(low_freq_factor=bands[0], high_freq_factor=bands[1], original_max_position_embeddings=bands[2])
    return Rope(rotary_size, theta, interleaved=bool(interleave), scaling=scaling)


def _spec_of_cache(cache: torch.Tensor, is_neox: bool) -> Rope:
    expect("cos_sin_cache", cache, ("length", "rotary_dim"), torch.float32)
    return _spec(cache.shape[1], not is_neox, 1, 1e4)  # with a table, the frequencies go unused


def _as_heads(name: str, tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    expect(name, tensor, None, FLOATS)
    if not isinstance(head_size, Integral) or head_size < 1:
        raise InputError(f"head_size must be a positive integer, and is {head_size!r}")
    if tensor.ndim == 3 and tensor.shape[2] == head_size:
        return tensor
    if tensor.ndim != 2 or tensor.shape[1] % head_size:
        raise InputError(f"{name} must have shape (tokens, heads * {head_size}), and has {tuple(tensor.shape)}")
    return tensor.unflatten(1, (tensor.shape[1] // head_size, head_size))


def _positions(q: torch.Tensor, indptr: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Each row's position, found on the device. A row outside every sequence gets 0, which does not turn it."""
    expect("offsets", offsets, ("batch",), INDICES, q.device)
    expect("indptr", indptr, (len(offsets) + 1,), INDICES, q.device)
    rows = torch.arange(len(q), device=q.device)
    starts_passed = torch.searchsorted(indptr.long().contiguous(), rows, right=True)
    shifts = torch.nn.functional.pad(offsets.long() - indptr[:-1], (1, 1))
    inside = (starts_passed > 0) & (starts_passed <= len(offsets))
    return (rows + shifts[starts_passed]) * inside
