"""RoPE and the cache write as custom ops, for `torch.compile`. A `Rope` comes as the numbers that it works out."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from truetile.ops.rope import api
from truetile.ops.rope.spec import Rope


def rope(q: Tensor, k: Tensor | None, positions: Tensor, spec: Rope, table: Tensor | None) -> tuple[Tensor, Any]:
    new_q, new_k = _rope(q, k, positions, *_numbers(spec), table)
    return new_q, None if k is None else new_k


def rope_and_cache(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, spec: Rope, *others: Any) -> Tensor:
    return _rope_and_cache(q, k, v, positions, *_numbers(spec), *others)


def _numbers(spec: Rope) -> tuple[list[float], float, bool]:
    return list(spec.frequencies), spec.attention_factor, spec.interleaved


@lru_cache(maxsize=64)
def _spec(frequencies: tuple[float, ...], attention_factor: float, interleaved: bool) -> Rope:
    spec = Rope(2 * len(frequencies), interleaved=interleaved)
    object.__setattr__(spec, "frequencies", frequencies)
    object.__setattr__(spec, "attention_factor", attention_factor)
    return spec


@torch.library.custom_op("truetile::rope", mutates_args=())
def _rope(
    q: Tensor,
    k: Tensor | None,
    positions: Tensor,
    frequencies: list[float],
    attention_factor: float,
    interleaved: bool,
    table: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Without `k`, the second result is empty."""
    new_q, new_k = api.rope(q, k, positions, _spec(tuple(frequencies), attention_factor, interleaved), table=table)
    return new_q.contiguous(), q.new_empty(0) if new_k is None else new_k.contiguous()


@_rope.register_fake
def _(q: Tensor, k: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(0 if k is None else k.shape)


@torch.library.custom_op("truetile::rope_and_cache", mutates_args=("k_cache", "v_cache"))
def _rope_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    frequencies: list[float],
    attention_factor: float,
    interleaved: bool,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    table: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    k_scale: float | None,
    v_scale: float | None,
) -> Tensor:
    inputs = q, k, v, positions, _spec(tuple(frequencies), attention_factor, interleaved), k_cache, v_cache, slots
    return api.rope_and_cache(
        *inputs, table=table, q_norm=q_norm, k_norm=k_norm, eps=eps, k_scale=k_scale, v_scale=v_scale
    )


@_rope_and_cache.register_fake
def _(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("truetile::write_cache", mutates_args=("k_cache", "v_cache"))
def write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: float | None, v_scale: float | None
) -> None:
    api.write_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
