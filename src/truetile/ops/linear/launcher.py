"""Turns tensors into one launch of the matmul kernel."""

from dataclasses import dataclass

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from truetile.arch import Arch
from truetile.formats.dense import Strided
from truetile.formats.language import has_far_strides, is_aligned
from truetile.formats.weight import Weight
from truetile.ops.linear.kernels import matmul
from truetile.ops.linear.plan import PLANNER, Problem
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.launch import launch


@dataclass(frozen=True)
class Form:
    """What the kernel is compiled for, besides its plan and its decoders."""

    activation: str | None
    ragged: bool  # the last depth step is partial
    far: bool  # offsets within a tile of the input or the output need 64 bits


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
) -> None:
    """Fill the matrix `out` from the matrix `x` and one weight, or a gate and an up weight with an activation.

    Row i of the output comes from row `row_map[i]` of x, and from zeros if x has no such row. The map is contiguous
    int32, and None is the identity. The caller has checked the arguments.
    """
    (rows, columns), depth = out.shape, x.shape[1]
    if rows == 0 or columns == 0:
        return
    weight, up = weights if len(weights) == 2 else (weights[0], None)
    matrices = (x, *(each.plain for each in weights))
    problem = Problem(
        rows=ceil_power_of_two(rows),
        columns=columns,
        depth=depth,
        element_bytes=x.element_size(),
        out_bytes=out.element_size(),
        paired=up is not None,
        residual=residual is not None,
        vectorised=all(matrix is None or _vectorises(matrix) for matrix in matrices),
        copyable=row_map is None and all(matrix is not None and is_aligned(matrix) for matrix in matrices),
        out_copyable=all(matrix is None or (is_aligned(matrix) and _vectorises(matrix)) for matrix in (out, residual)),
    )
    plan = PLANNER(problem, arch)
    programs = ceil_div(rows, plan.row_tile) * ceil_div(columns, plan.column_tile)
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
        rows,
        x.shape[0],
        columns,
        depth,
        plan.prefetch_depth(problem),
        weight.decoder,
        up and up.decoder,
        Form(activation, depth % plan.depth_tile != 0 or depth == 0, has_far_strides(x, bias, residual, out)),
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
