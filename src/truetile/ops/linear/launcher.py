"""Turns tensors into launches of the matmul kernel."""

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from truetile.arch import Arch
from truetile.formats.dense import Dense, Strided
from truetile.formats.language import has_far_strides, is_aligned
from truetile.formats.packed import Packed
from truetile.formats.weight import Weight
from truetile.ops.linear.call import Call, Form, split_scratch
from truetile.ops.linear.kernels import matmul
from truetile.ops.linear.plan import PLANNER
from truetile.ops.linear.segments import segment_depth
from truetile.ops.linear.tiles import (
    MatmulPlan,
    Problem,
    Scheduled,
    Segmented,
    Streamed,
    Unpacking,
    decodes_cheaply,
    is_short,
    is_slack,
    is_wide,
)
from truetile.ops.linear.unpacking import unpack
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.launch import launch


def multiply(
    arch: Arch,
    x: torch.Tensor,
    weights: tuple[Weight, ...],
    out: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
    row_map: torch.Tensor | None = None,
    abreast: bool = False,
) -> None:
    """Fill the matrix `out` from the matrix `x` and one weight, or a gate and an up weight with an activation.

    Two weights that are `abreast`, as `tiles.goes_abreast` allows, each fill their own columns.
    Row i of the output comes from row `row_map[i]` of x, and from zeros if x has no such row. The map is contiguous
    int32, and None is the identity. The caller has checked the arguments.
    """
    if out.numel():
        depths, joint = tuple(map(segment_depth, weights)), weights[0].shape[0] if abreast else 0
        _run(arch, Call(x, weights, out, bias, residual, activation, row_map, depths, joint))


def _run(arch: Arch, call: Call) -> None:
    problem = _problem(arch, call)
    plan = PLANNER(problem, arch)
    if call.joint and not isinstance(plan, Streamed):
        for weight, run in zip(call.weights, (slice(call.joint), slice(call.joint, None)), strict=True):
            _run(arch, call.columns(run, weight))
    elif isinstance(plan, Unpacking):
        _run_unpacked(arch, call, plan)
    elif isinstance(plan, Scheduled | Segmented | Streamed):
        from truetile.ops.linear.hopper import launcher as hopper

        hopper.run(arch, call, problem, plan)
    else:
        assert isinstance(plan, MatmulPlan)
        _run_tiles(arch, call, problem, plan)


def _problem(arch: Arch, call: Call) -> Problem:
    x, weights, out, _, residual, _, row_map, segment_depths, joint = call
    (rows, columns), depth, paired = out.shape, x.shape[1], len(weights) == 2 and not joint
    matrices = [x, *(each.plain for each in weights if each.plain is not None)]
    packed = len(matrices) <= len(weights)
    return Problem(
        rows=ceil_power_of_two(rows),
        columns=columns,
        depth=depth,
        element_bytes=x.element_size(),
        out_bytes=out.element_size(),
        paired=paired,
        residual=residual is not None,
        vectorised=all(map(_vectorises, matrices)),
        copyable=row_map is None and all(map(is_aligned, matrices)),
        out_copyable=all(matrix is None or (is_aligned(matrix) and _vectorises(matrix)) for matrix in (out, residual)),
        packed=packed,
        slabs=all(isinstance(each, Packed) for each in weights),
        cheap=all(isinstance(each, Packed) and decodes_cheaply(each.format.name) for each in weights),
        wide=any(isinstance(each, Packed) and is_wide(each.format.name) for each in weights[: 1 + paired]),
        short=len(weights) == 1 and weights[0].plain is not None and is_short(rows, arch),
        slack=(packed or segment_depths[0] > 0) and is_slack(rows, arch),
        segment_depth=segment_depths[0],
        up_segment_depth=segment_depths[1] if paired else 0,
    )


def _run_unpacked(arch: Arch, call: Call, plan: Unpacking) -> None:
    """The decoded columns keep the segments of the weight that they came from, and so its bits."""
    columns, depth = call.weights[0].shape
    scratch = [call.x.new_empty(min(plan.columns, columns), depth) for each in call.weights if each.plain is None]
    for first in range(0, columns, plan.columns):
        run, places, weights = slice(first, first + plan.columns), iter(scratch), []
        for weight in call.weights:
            if weight.plain is None:
                plain = next(places)[: columns - first]
                unpack(arch, weight, first, plain)
            else:
                plain = weight.plain[run]
            weights.append(Dense(plain))
        _run(arch, call.columns(run, *weights))


def _run_tiles(arch: Arch, call: Call, problem: Problem, plan: MatmulPlan) -> None:
    x, weights, out, bias, residual, activation, row_map, _, _ = call
    (rows, columns), depth = out.shape, x.shape[1]
    weight, up = weights if problem.paired else (weights[0], None)
    tiles = ceil_div(rows, plan.row_tile) * ceil_div(columns, plan.column_tile)
    form = Form(
        activation,
        ragged=depth % plan.depth_tile != 0 or depth == 0,
        far=has_far_strides(x, residual, out),
        paired=problem.paired,
        segment_depth=problem.segment_depth,
        up_segment_depth=problem.up_segment_depth,
        segments=plan.sharers(problem),
        packed=problem.packed,
    )
    programs = tiles * form.segments
    launch(
        matmul,
        min(programs, arch.compute_units) if plan.persistent else programs,
        x.device,
        arch,
        plan,
        _strided(x),
        row_map,
        weight.stored,
        up and up.stored,
        None if bias is None else Strided(bias, bias.stride(0), 0),
        None if residual is None else _strided(residual),
        _strided(out),
        _tiles(plan.copy_engine, x, plan.row_tile, plan.depth_tile),
        _tiles(plan.copy_engine, weight.plain, plan.column_tile, plan.depth_tile),
        _tiles(plan.copy_engine, None if up is None else up.plain, plan.column_tile, plan.depth_tile),
        _tiles(plan.copy_out, out, plan.row_tile // plan.store_parts, plan.column_tile),
        split_scratch(x.device, tiles, problem, plan),
        rows,
        x.shape[0],
        columns,
        depth,
        plan.prefetch_depth(problem),
        weight.decoder,
        up and up.decoder,
        form,
        plan,
    )


def _vectorises(matrix: torch.Tensor) -> bool:
    """Whether Triton, which knows only which integers are multiples of 16, can prove an axis contiguous and aligned."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    along_rows = column_stride == 1 and (row_stride | columns) % 16 == 0
    return matrix.data_ptr() % 16 == 0 and (along_rows or (row_stride == 1 and (column_stride | rows) % 16 == 0))


def _strided(matrix: torch.Tensor) -> Strided:
    return Strided(matrix, *matrix.stride())


def _tiles(wanted: bool, matrix: torch.Tensor | None, *tile: int) -> TensorDescriptor | None:
    return TensorDescriptor.from_tensor(matrix, list(tile)) if wanted and matrix is not None else None
