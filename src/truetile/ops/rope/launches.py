"""Turns checked tensors into one launch of the RoPE kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from truetile.arch import Arch
from truetile.ops.rope.angles import Table, frequencies_on
from truetile.ops.rope.kernels import Heads, Norm, rope_kernel
from truetile.ops.rope.plan import Grid, Problem, planner
from truetile.ops.rope.spec import Rope
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.launch import launch
from truetile.runtime.memory import unwritten

Part = tuple[int, int, int]  # of a head: its first element, its length, and the width of the tile that holds it


@dataclass(frozen=True)
class Shape:
    """What the kernel knows of a call when it is compiled."""

    q_heads: int
    kv_heads: int
    head_size: int
    pairs: int  # 0 for a cache write that turns nothing
    interleaved: bool
    inplace: bool
    page_size: int | None  # None without a cache

    @property
    def writes_cache(self) -> bool:
        return self.page_size is not None

    @property
    def parts(self) -> tuple[Part, ...]:
        """The rotary part, whole or as NeoX's halves, then the rest of the head if it has to be moved."""
        pairs, rest = self.pairs, self.head_size - 2 * self.pairs
        width = ceil_power_of_two(pairs)
        rotary = ((0, 2 * pairs, 2 * width),) if self.interleaved else ((0, pairs, width), (pairs, pairs, width))
        return rotary if self.inplace or not rest else (*rotary, (2 * pairs, rest, ceil_power_of_two(rest)))

    @property
    def halves(self) -> tuple[Part, ...]:
        """The halves of a head that is padded to a power of two."""
        width = ceil_power_of_two(self.head_size) // 2
        return (0, width, width), (width, self.head_size - width, width)


def rope(
    arch: Arch,
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    spec: Rope,
    table: torch.Tensor | None,
    inplace: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    new_q = q if inplace else unwritten(q.shape, q.dtype, q.device)
    new_k = k if inplace or k is None else unwritten(k.shape, k.dtype, k.device)
    jobs = _heads(q), _heads(new_q), None, _heads(k), _heads(new_k), None, None, None, None, None
    kv_heads = 0 if k is None else k.shape[1]
    shape = Shape(q.shape[1], kv_heads, q.shape[2], spec.rotary_size // 2, spec.interleaved, bool(inplace), None)
    _launch(arch, jobs, positions, spec, table, None, 0, shape, q.element_size())
    return new_q, new_k


def rope_and_cache(
    arch: Arch,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    spec: Rope | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    table: torch.Tensor | None,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    eps: float,
    k_scale: float | None,
    v_scale: float | None,
) -> torch.Tensor:
    new_q = q.new_empty(q.shape)
    if k_cache.dtype != q.dtype:
        k_scale, v_scale = float(k_scale or 1), float(v_scale or 1)
    jobs = (
        *(_heads(q), _heads(new_q), _norm(q_norm, eps)),
        *(_heads(k), _heads(k_cache), _norm(k_norm, eps), k_scale),
        *(_heads(v), _heads(v_cache), v_scale),
    )
    pages, page_size = k_cache.shape[:2]
    kv_heads = k.shape[1] if k_cache.numel() else 0
    turning = (0, False) if spec is None else (spec.rotary_size // 2, spec.interleaved)
    shape = Shape(q.shape[1], kv_heads, q.shape[2], *turning, False, page_size)
    _launch(arch, jobs, positions, spec, table, slots, pages * page_size, shape, q.element_size())
    return new_q


def _heads(tensor: torch.Tensor | None) -> Heads | None:
    if tensor is None:
        return None
    *page_stride, token_stride, head_stride, step = tensor.stride()
    return Heads(tensor, token_stride, head_stride, step, page_stride[0] if page_stride else None)


def _norm(weight: torch.Tensor | None, eps: float) -> Norm | None:
    return None if weight is None else Norm(weight, weight.stride(0), float(eps))


def _launch(
    arch: Arch,
    jobs: tuple[Any, ...],
    positions: torch.Tensor,
    spec: Rope | None,
    table: torch.Tensor | None,
    slots: torch.Tensor | None,
    slot_count: int,
    shape: Shape,
    element_bytes: int,
) -> None:
    tokens, device = positions.shape[0], positions.device
    if tokens == 0 or shape.q_heads + shape.kv_heads == 0:
        return
    sizes = shape.q_heads, shape.kv_heads, shape.head_size, 2 * shape.pairs or shape.head_size
    plan = planner(Problem(tokens, *sizes, element_bytes, shape.writes_cache), arch)
    programs = ceil_div(tokens, plan.tokens)
    if plan.grid is Grid.HEADS:
        kv_steps = ceil_div(shape.kv_heads, plan.heads)
        programs *= ceil_div(shape.q_heads, plan.heads) + kv_steps * (2 if shape.writes_cache else 1)
    indices = positions, positions.stride(0), slots, 0 if slots is None else slots.stride(0)
    angles = (
        None if table is None else Table(table, *table.stride()),
        frequencies_on(device, arch, spec) if table is None and spec is not None else None,
        1.0 if spec is None else spec.attention_factor,
    )
    counts = tokens, 0 if table is None else table.shape[0], slot_count
    launch(rope_kernel, programs, device, arch, plan, *jobs, *indices, *angles, *counts, shape, plan)
