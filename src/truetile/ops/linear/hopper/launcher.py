"""Turns a call into launches of the Gluon matmuls."""

from dataclasses import dataclass
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from truetile.arch import Arch
from truetile.formats.dense import Strided
from truetile.ops.linear.call import Call, Form, split_scratch
from truetile.ops.linear.hopper.partials import fold_partials
from truetile.ops.linear.hopper.ring import COLUMNS, REGISTERS_AT_LAUNCH
from truetile.ops.linear.hopper.scheduled import matmul_scheduled
from truetile.ops.linear.hopper.segmented import matmul_segmented
from truetile.ops.linear.hopper.streamed import matmul_streamed
from truetile.ops.linear.partials import Partials
from truetile.ops.linear.tiles import Problem, Scheduled, Segmented, Streamed, relay_grain
from truetile.planning import Plan, ceil_div
from truetile.runtime.counters import counter
from truetile.runtime.launch import launch
from truetile.runtime.memory import fresh, unwritten


@dataclass(frozen=True, kw_only=True)
class _Strips(Plan):
    """Of the launch that folds a scheduled split."""

    row_tile: int
    strip: int = 16  # the rows of one program


def run(arch: Arch, call: Call, problem: Problem, plan: Scheduled | Segmented | Streamed) -> None:
    rows, columns = call.out.shape
    tiles = ceil_div(rows, plan.row_tile) * ceil_div(columns, plan.column_tile)
    segments, paired = problem.segments if plan.split else plan.sharers(problem), problem.paired
    form = Form(call.activation, False, True, paired, problem.segment_depth, segments=segments, joint=call.joint)
    if isinstance(plan, Streamed):
        _run_streamed(arch, call, problem, plan, form, tiles)
    elif isinstance(plan, Scheduled):
        _run_scheduled(arch, call, problem, plan, form, tiles)
    else:
        _run_segmented(arch, call, plan, form, tiles)


def _run_streamed(arch: Arch, call: Call, problem: Problem, plan: Streamed, form: Form, tiles: int) -> None:
    device, first, last = call.x.device, call.weights[0], call.weights[-1]
    operands = Strided(call.x, *call.x.stride()), split_scratch(device, tiles, problem, plan), first.stored, last.stored
    arguments = *operands, *_results(call), problem.depth, first.decoder, last.decoder, form, plan
    launch(matmul_streamed, tiles * plan.sharers(problem), device, arch, plan, *arguments, maxnreg=plan.registers)


def _run_scheduled(arch: Arch, call: Call, problem: Problem, plan: Scheduled, form: Form, tiles: int) -> None:
    device, first, last = call.x.device, call.weights[0], call.weights[-1]
    programs, partials = min(tiles * form.segments, arch.compute_units), split_scratch(device, tiles, problem, plan)
    if plan.relays:
        sums = unwritten((programs * problem.weights * plan.row_tile * plan.column_tile,), torch.float32, device)
        partials = Partials(sums, fresh(counter, device, 2 * programs))
    operands = _tiles(call.x, plan.row_tile, plan.depth_tile), partials, first.stored, last.stored
    sizes = problem.depth, relay_grain(tiles, problem, arch)
    arguments = *operands, *_results(call), *sizes, first.decoder, last.decoder, form, plan
    launch(matmul_scheduled, programs, device, arch, plan, *arguments, maxnreg=REGISTERS_AT_LAUNCH)
    if plan.split and partials is not None:
        _fold(arch, call, partials.sums, form, _Strips(warps=plan.warps, row_tile=plan.row_tile))


def _fold(arch: Arch, call: Call, sums: torch.Tensor, form: Form, plan: _Strips) -> None:
    rows, columns = call.out.shape
    last_top = max(rows - plan.row_tile, 0) if call.residual is None else rows
    programs = ceil_div(rows, plan.row_tile) * ceil_div(columns, COLUMNS.value) * plan.row_tile // plan.strip
    launch(fold_partials, programs, sums.device, arch, plan, sums, *_results(call), last_top, form, plan)


def _run_segmented(arch: Arch, call: Call, plan: Segmented, form: Form, tiles: int) -> None:
    x, weight, programs = call.x, call.weights[0].plain, min(tiles, arch.compute_units)
    assert weight is not None
    operands = _tiles(x, plan.row_tile, plan.depth_tile), _tiles(weight, COLUMNS.value, plan.depth_tile)
    arguments = *operands, *_results(call), x.shape[1], form, plan
    launch(matmul_segmented, programs, x.device, arch, plan, *arguments, maxnreg=REGISTERS_AT_LAUNCH)


def _results(call: Call) -> tuple[Any, ...]:
    """The fields of `epilogue.Results`, and then the rows and the columns."""
    out, residual, bias = (0 if each is None else each.stride(0) for each in (call.out, call.residual, call.bias))
    return call.out, out // 16, call.residual, residual // 16, call.bias, bias, *call.out.shape


def _tiles(matrix: torch.Tensor, *tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix, list(tile), gl.NVMMASharedLayout(128, 16, 2))
