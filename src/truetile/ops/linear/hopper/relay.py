"""How a warpgroup hands a tile's totals to its twin in the next program. `shares` says when.

A program hands over before it waits for anything, and waits only for the program before it, which a GPU starts first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from truetile.ops.linear.hopper.partials import leave, places_of
from truetile.ops.linear.partials import Partials
from truetile.runtime.gluon import barrier


@gluon.jit
def hand_over(
    partials: Partials, total: gl.tensor, up_total: gl.tensor, PAIRED: gl.constexpr, GROUP: gl.constexpr
) -> None:
    own = 2 * gl.program_id(0) + GROUP
    leave(partials.sums, own, total.shape[1], total, up_total, PAIRED)
    barrier()  # one thread arrives for all
    gl.atomic_xchg(partials.arrivals + own, 1, sem="release", scope="gpu")


@gluon.jit
def take_over(
    partials: Partials, like: gl.tensor, PAIRED: gl.constexpr, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    BLOCK: gl.constexpr = like.shape[0] * like.shape[1]
    twin = 2 * gl.program_id(0) - 2 + GROUP
    while gl.atomic_xchg(partials.arrivals + twin, 0, sem="acquire", scope="gpu") == 0:
        pass
    barrier()
    places = places_of(partials.sums + twin * (2 * BLOCK if PAIRED else BLOCK), like.shape[1], like)[0]
    total, up_total = gl.load(places, cache_modifier=".cg"), like
    if PAIRED:
        up_total = gl.load(places + BLOCK, cache_modifier=".cg")
    return total, up_total
