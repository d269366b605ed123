"""Turns tensors into the launches of a mixture of experts. Sizes come from shapes, so nothing waits for the GPU."""

from typing import NamedTuple

import torch

from truetile.arch import Arch
from truetile.formats.dense import Strided
from truetile.formats.language import has_far_strides, is_aligned
from truetile.formats.packed import Packed
from truetile.formats.slabs import BAND_ROWS
from truetile.formats.weight import Weight
from truetile.ops.linear import tiles as matmul
from truetile.ops.linear.call import Form
from truetile.ops.linear.launcher import _tiles, _vectorises
from truetile.ops.moe.kernels import expert_matmul
from truetile.ops.moe.plan import (
    GROUPING,
    PRODUCT,
    ROWS,
    Grouping,
    Problem,
    Shrinking,
    product_problem,
    takes_few_registers,
)
from truetile.ops.moe.routing import choose_experts, combine_slots, list_tiles
from truetile.ops.moe.stack import Stack
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.launch import launch
from truetile.runtime.memory import unwritten


class Work(NamedTuple):
    """The tiles of one call, which both products share. Without an `order`, the list is the pairs' expert ids."""

    problem: Problem
    grouping: Grouping
    pairs: int
    order: torch.Tensor | None
    tile_list: torch.Tensor


def route(
    arch: Arch, logits: torch.Tensor, top_k: int, scoring: str, renormalize: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The int32 ids and float32 weights of each token's experts, from contiguous float32 logits."""
    tokens, experts = logits.shape
    ids, weights = logits.new_empty((tokens, top_k), dtype=torch.int32), logits.new_empty((tokens, top_k))
    plan = ROWS(experts, arch)
    arguments = (logits, ids, weights, tokens, experts, top_k, scoring == "softmax", renormalize, plan)
    launch(choose_experts, ceil_div(tokens, plan.rows), logits.device, arch, plan, *arguments)
    return ids, weights


def experts(
    arch: Arch,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    stacks: tuple[Stack, Stack, Stack],
    activation: str,
    shared: torch.Tensor | None,
) -> torch.Tensor:
    """The caller has checked the arguments. `ids`, `weights` and the shared expert's result are contiguous."""
    (tokens, hidden), slots, (gate, up, down) = x.shape, ids.shape[1], stacks
    if ids.numel() == 0:
        return x.new_zeros(x.shape) if shared is None else shared
    work = list_work(arch, ids, gate.experts)
    inner = _multiply(arch, work, x, slots, (gate, up), activation)
    results = _multiply(arch, work, inner, 1, (down,), None)
    out, plan = unwritten(x.shape, x.dtype, x.device), ROWS(hidden, arch)
    arguments = (results, ids, weights, shared, out, tokens, gate.experts, hidden, slots, plan)
    launch(
        combine_slots, ceil_div(tokens, plan.rows) * ceil_div(hidden, plan.columns), x.device, arch, plan, *arguments
    )
    return out


def list_work(arch: Arch, ids: torch.Tensor, experts: int) -> Work:
    problem, pairs = Problem(ceil_power_of_two(len(ids)), ids.shape[1], experts), ids.numel()
    grouping = GROUPING(problem, arch)
    if not grouping.listed:
        return Work(problem, grouping, pairs, None, ids.view(-1))
    tiles = grouping.tiles(pairs, experts)
    order, tile_list = (unwritten(shape, torch.int32, ids.device) for shape in ((pairs,), (tiles, 4)))
    arguments = (ids, order, tile_list, pairs, tiles, grouping.row_tile, grouping.chunk)
    launch(list_tiles, experts, ids.device, arch, grouping, *arguments)
    return Work(problem, grouping, pairs, order, tile_list)


def _multiply(
    arch: Arch, work: Work, x: torch.Tensor, pairs_a_row: int, stacks: tuple[Stack, ...], activation: str | None
) -> torch.Tensor:
    """A row for each pair, from row `pair // pairs_a_row` of x. That of a pair with no expert is not written."""
    (weight, experts, columns, pitch), up = stacks[0], stacks[1].weight if len(stacks) == 2 else None
    weights, depth = [stack.weight for stack in stacks], x.shape[1]
    matrices = [each.plain for each in weights]
    one = matmul.Problem(
        rows=1,
        columns=columns,
        depth=depth,
        element_bytes=x.element_size(),
        out_bytes=x.element_size(),
        paired=up is not None,
        packed=any(matrix is None for matrix in matrices),
        slabs=up is not None and not work.grouping.listed and _can_stack(weight, up, columns, pitch),
        cheap=all(map(_is_cheap, weights)),
        vectorised=all(matrix is None or _vectorises(matrix) for matrix in (x, *matrices)),
        # Rows are gathered and scattered, so a copy engine fetches only plain weights.
        copyable=weight.shape[0] < 2**30 and all(matrix is not None and is_aligned(matrix) for matrix in matrices),
        out_copyable=columns % 16 == 0,
    )
    problem = product_problem(work.problem, work.grouping, one)
    plan = PRODUCT(problem, arch)
    parts = ceil_div(work.grouping.row_tile, plan.row_tile)  # a chip may not hold a whole listed tile
    out = unwritten((work.pairs, columns), x.dtype, x.device)
    launch(
        expert_matmul,
        len(work.tile_list) * parts * ceil_div(columns, plan.column_tile),
        x.device,
        arch,
        plan,
        Strided(x, *x.stride()),
        work.order,
        work.tile_list,
        weight.stored,
        up and up.stored,
        out,
        _tiles(plan.copy_engine, weight.plain, plan.column_tile, plan.depth_tile),
        _tiles(plan.copy_engine, None if up is None else up.plain, plan.column_tile, plan.depth_tile),
        len(x),
        parts,
        experts,
        pitch,
        columns,
        depth,
        pairs_a_row,
        weight.decoder,
        up and up.decoder,
        Form(activation, depth % plan.depth_tile != 0, has_far_strides(x), paired=one.paired, packed=one.packed),
        plan,
        **({"maxnreg": plan.registers} if isinstance(plan, Shrinking) and plan.registers else {}),
    )
    return out


def _is_cheap(weight: Weight) -> bool:
    return isinstance(weight, Packed) and takes_few_registers(weight.format.name) and weight.decoder.narrow


def _can_stack(gate: Weight, up: Weight, columns: int, pitch: int) -> bool:
    """Whether one decoder reads both weights, each expert is whole bands, and their words are aligned."""
    if not (isinstance(gate, Packed) and isinstance(up, Packed) and gate.decoder is up.decoder):
        return False
    return columns % BAND_ROWS == pitch % BAND_ROWS == (gate.words.data_ptr() | up.words.data_ptr()) % 16 == 0
