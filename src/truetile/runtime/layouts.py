"""Gluon's layouts for one warpgroup's float32 accumulator, which has 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Where an accumulator's elements lie: the (row, column) step of each bit of a thread's lane, then of its warp.
_LANE_STEPS = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
_WARP_STEPS = [[16, 0], [32, 0]]


@gluon.constexpr_function
def _column_steps(start: int, stop: int) -> list[list[int]]:
    return [[0, 1 << bit] for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def parked_accumulator(columns: int) -> gl.SharedLinearLayout:
    """In shared memory, with four of a thread's values side by side and no bank conflict."""
    return gl.SharedLinearLayout([[0, 1], [8, 0], *_LANE_STEPS, *_WARP_STEPS, *_column_steps(8, columns)])


@gluon.constexpr_function
def stored_accumulator(columns: int) -> gl.DistributedLinearLayout:
    """One exchange between neighbouring lanes gives a thread four adjacent columns, so stores fill whole sectors."""
    registers = [[0, 1], [0, 2], [8, 0], *_column_steps(16, columns)]
    return gl.DistributedLinearLayout(registers, [[0, 8], *_LANE_STEPS[1:]], _WARP_STEPS, [], [64, columns])
