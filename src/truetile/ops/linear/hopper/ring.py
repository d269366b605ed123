"""The shared memory between a warp that loads and two warpgroups that multiply, each on its own columns of a tile.

The nth step that a program loads takes slot n % stages, in barrier phase n // stages.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from truetile.runtime.gluon import barrier

COLUMNS = gl.constexpr(64)  # of one warpgroup
REGISTERS_AT_LAUNCH = 168
COMPUTING_REGISTERS, LOADING_REGISTERS = gl.constexpr(240), gl.constexpr(24)


class Ring(NamedTuple):
    slots: Any
    full: Any
    free: Any
    turns: Any  # a warpgroup waits for its own before it multiplies


@gluon.jit
def ring_of(slots: gl.shared_memory_descriptor | gl.tuple, TURNS: gl.constexpr, PLAN: gl.constexpr) -> Ring:
    turns = _barriers(2, 1) if TURNS else ()  # an unused barrier would corrupt whatever took over its memory
    ring = Ring(slots, _barriers(PLAN.stages, 1), _barriers(PLAN.stages, 2), turns)
    fence_async_shared()
    return ring


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def place(nth: gl.tensor, PLAN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    count = nth.to(gl.uint32)
    return (count % PLAN.stages).to(gl.int32), (count // PLAN.stages).to(gl.int32) & 1


@gluon.jit
def claim(ring: Ring, nth: gl.tensor, BYTES: gl.constexpr, PLAN: gl.constexpr) -> gl.tensor:
    """The nth step's slot, once it is free. It is full when so many bytes have been copied."""
    slot, phase = place(nth, PLAN)
    mbarrier.wait(ring.free.index(slot), phase ^ 1)  # the first round passes at once
    mbarrier.expect(ring.full.index(slot), BYTES)
    return slot


@gluon.jit
def signal(waited_for: gl.shared_memory_descriptor) -> None:
    barrier()  # one thread arrives for all
    mbarrier.arrive(waited_for)
