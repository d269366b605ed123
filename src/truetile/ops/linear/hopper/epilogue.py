"""From a warpgroup's totals to the output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.ops.linear.kernels import Sizes
from truetile.ops.linear.rounding import activated, settle


class Results(NamedTuple):
    """The columns of `out` and `residual` are adjacent, and their strides count runs of 16 elements."""

    out: Any
    out_stride: Any
    residual: Any
    residual_stride: Any
    bias: Any
    bias_stride: Any


@gluon.constexpr_function
def _stored_layout(columns: int) -> gl.BlockedLayout:
    """[columns, rows], with eight adjacent columns in each thread."""
    return gl.BlockedLayout([8, 1], [8, 4], [columns // 64, 4], [0, 1])


@gluon.jit
def finish(
    total: gl.tensor,
    up_total: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    results: Results,
    sizes: Sizes,
    FORM: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = total.shape[0]
    STORED: gl.constexpr = _stored_layout(COLUMNS)
    DTYPE: gl.constexpr = results.out.dtype.element_ty
    total = settle(total)
    if results.bias is not None:
        own = column + gl.arange(0, COLUMNS, gl.SliceLayout(1, total.type.layout))
        bias = gl.load(results.bias + own.to(gl.int64) * results.bias_stride, own < sizes.columns)
        total += bias.to(gl.float32)[:, None]  # loaded as a column, Triton 3.6 would read it again for every row
    result = gl.convert_layout(activated(total, up_total, DTYPE, FORM), STORED)
    rows = (row + gl.arange(0, result.shape[1], gl.SliceLayout(0, STORED)))[None, :]
    columns = (column + gl.arange(0, COLUMNS, gl.SliceLayout(1, STORED)))[:, None]
    inside = (rows < sizes.rows) & (columns < sizes.columns // 16 * 16)
    if results.residual is not None:
        residual = gl.load(results.residual + (rows.to(gl.int64) * results.residual_stride * 16 + columns), inside)
        result = (result.to(gl.float32) + residual.to(gl.float32)).to(DTYPE)
    gl.store(results.out + (rows.to(gl.int64) * results.out_stride * 16 + columns), result, inside)
