"""Rings of mbarriers, by which a Gluon kernel's warps wait for each other.

The nth use of a ring of depth d takes slot n % d, in barrier phase n // d.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from truetile.runtime.gluon import barrier


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def slot_of(barriers: gl.shared_memory_descriptor, nth: gl.tensor) -> gl.tensor:
    return (nth.to(gl.uint32) % barriers.shape[0]).to(gl.int32)


@gluon.jit
def wait(barriers: gl.shared_memory_descriptor, nth: gl.tensor, FIRST_PASSES: gl.constexpr = False) -> gl.tensor:
    """Wait for the nth signal, and return its slot. A ring starts out free, so there the first round passes at once."""
    slot, phase = slot_of(barriers, nth), (nth.to(gl.uint32) // barriers.shape[0]).to(gl.int32) & 1
    mbarrier.wait(barriers.index(slot), phase ^ 1 if FIRST_PASSES else phase)
    return slot


@gluon.jit
def signal(barriers: gl.shared_memory_descriptor, nth: gl.tensor) -> None:
    barrier()  # one thread arrives for all
    mbarrier.arrive(barriers.index(slot_of(barriers, nth)))
