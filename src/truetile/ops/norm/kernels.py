"""The RMSNorm kernel, and the arithmetic that the QK norm shares with it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.ops.norm.plan import Problem, planner
from truetile.planning import ceil_div
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs, prefetch_lines, sum_neighbours


class Matrix(NamedTuple):
    base: tl.tensor
    row_stride: tl.tensor
    step: tl.tensor


@triton.jit
def sum_squares(values: tl.tensor) -> tl.tensor:
    """Each row's sum of squares, as a column."""
    wide = values.to(tl.float32)
    return sum_neighbours(wide * wide)


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares * (1.0 / WIDTH) + eps)


@triton.jit
def normalised(values: tl.tensor, inverse: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return (values.to(tl.float32) * inverse * weights.to(tl.float32)).to(values.dtype)


@triton.jit
def _at(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return matrix.base + rows * matrix.row_stride + columns * matrix.step


@triton.jit
def _load_sum(x: Matrix, residual: Matrix | None, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(_at(x, rows, columns), inside, 0.0)
    if residual is not None:
        added = tl.load(_at(residual, rows, columns), inside, 0.0)
        values = (values.to(tl.float32) + added.to(tl.float32)).to(values.dtype)
    return values


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(
    x: Matrix,
    residual: Matrix | None,
    weight: Matrix,
    normed: Matrix,
    total: Matrix | None,
    row_count: tl.tensor,
    eps: tl.tensor,
    PROBLEM: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One program owns `PLAN.rows` whole rows. It reads them once if they fit a tile, and otherwise twice."""
    WIDTH: tl.constexpr = PROBLEM.width
    COLUMNS: tl.constexpr = PROBLEM.columns
    rows = tl.program_id(0).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :].to(tl.int64)
    if tl.program_id(0) == 0:  # later, the weights would queue behind all that the next matmul prefetches
        prefetch_lines(_at(weight, 0, tl.minimum(tl.arange(0, (COLUMNS + 15) // 16).to(tl.int64) * 16, WIDTH - 1)))
    await_inputs()
    if WIDTH > COLUMNS:
        squares = tl.zeros(rows.shape, tl.float32)
        for start in range(0, WIDTH, COLUMNS):
            inside = (rows < row_count) & (start + columns < WIDTH)
            squares += sum_squares(_load_sum(x, residual, rows, start + columns, inside))
        # No sum is left to order, and a whole chunk's addresses in five tensors would spill.
        columns = tl.arange(0, COLUMNS // 4)[None, :].to(tl.int64)
    for start in range(0, WIDTH, columns.shape[1]):
        inside = (rows < row_count) & (start + columns < WIDTH)
        weights = tl.load(_at(weight, rows, start + columns), inside)
        values = _load_sum(x, residual, rows, start + columns, inside)
        if total is not None:
            tl.store(_at(total, rows, start + columns), values, inside)
        inverse = inverse_rms(squares if WIDTH > COLUMNS else sum_squares(values), eps, WIDTH)
        tl.store(_at(normed, rows, start + columns), normalised(values, inverse, weights), inside)


def run(
    arch: Arch,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    normed: torch.Tensor,
    total: torch.Tensor | None,
) -> None:
    """Launch the kernel. `normed` and `total` must be viewable as matrices of rows."""
    if x.numel() == 0:
        return
    problem = Problem(x.shape[-1])
    plan = planner(problem, arch)
    rows = x.numel() // problem.width
    inputs = _as_matrix(x), _as_matrix(residual), Matrix(weight, 0, weight.stride(0))
    arguments = *inputs, _as_matrix(normed), _as_matrix(total), rows, float(eps), problem, plan
    launch(rms_norm_kernel, ceil_div(rows, plan.rows), x.device, arch, plan, *arguments)


def _as_matrix(tensor: torch.Tensor | None) -> Matrix | None:
    if tensor is None:
        return None
    rows = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return Matrix(rows, *rows.stride())
