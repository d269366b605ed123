"""Device functions that several ops share. Triton and Gluon kernels can both call them."""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from truetile.runtime.device import INTERPRETING


@triton.constexpr_function
def overlaps_launches() -> bool:
    """Whether a kernel can start while the one before it still runs (programmatic dependent launch)."""
    return not INTERPRETING and bool(target_info.cuda_capability_geq(9))


@triton.jit
def await_inputs(BRIEF: tl.constexpr = False) -> None:
    """Wait for earlier kernels on the stream, and let the next one start. Call it before any load or store.

    A BRIEF kernel would end before the next had launched, so it lets that one start even while it waits.
    """
    if overlaps_launches():
        if BRIEF:
            gdc_launch_dependents()
        gdc_wait()
        if not BRIEF:
            gdc_launch_dependents()


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Ask L2 for the memory at each pointer. This may precede `await_inputs`, and does nothing before Hopper."""
    if overlaps_launches():
        operands = [pointers.to(tl.int64)]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", operands, tl.int32, False, 1)


@triton.jit
def halve_to(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Add the two halves of each row until WIDTH columns are left. Unlike in `tl.sum`, no layout alters the order."""
    for _ in tl.static_range(16):
        if values.shape[1] > WIDTH:
            values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    return values


@triton.jit
def sum_neighbours(sums: tl.tensor) -> tl.tensor:
    """Each row's sum, as a column, by adding neighbours until one is left.

    The order is the same in any layout, and zeros on the right change nothing. Neighbours share a lane and then a
    warp, so few values cross warps, where `halve_to` would send half of a long row through shared memory.
    """
    for _ in tl.static_range(16):
        if sums.shape[1] > 1:
            sums = tl.sum(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)), 2)
    return sums
