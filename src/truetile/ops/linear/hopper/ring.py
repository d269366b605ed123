"""The shared memory between a warp that loads and two warpgroups that multiply, each on its own columns."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from truetile.runtime.barriers import new_barriers, wait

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
    turns = new_barriers(2, 1) if TURNS else ()  # an unused barrier would corrupt whatever took over its memory
    ring = Ring(slots, new_barriers(PLAN.stages, 1), new_barriers(PLAN.stages, 2), turns)
    fence_async_shared()
    return ring


@gluon.jit
def claim(ring: Ring, nth: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """The nth step's slot, once it is free. It is full when so many bytes have been copied."""
    slot = wait(ring.free, nth, True)
    mbarrier.expect(ring.full.index(slot), BYTES)
    return slot
