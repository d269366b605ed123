"""Decides which waves run next: through branches that part them, and from barrier to barrier."""

from collections.abc import Sequence

import numpy as np

from truetile.emulator.memory import Array
from truetile.emulator.program import Block, Program
from truetile.emulator.target import EmulationError
from truetile.emulator.waves import Waves

MOST_STEPS = 20_000_000  # some minutes' worth: a loop with a wild bound must end in an error
_NOWHERE = np.iinfo(np.int64).max


def run(program: Program, gangs: Sequence[Waves], programs: int) -> None:
    """Run gangs of waves to their end. Each runs as far as it can before the next starts."""
    steps = 0
    while gangs:
        for waves in gangs:
            while not waves.waiting.all():
                steps += _advance(program, waves)
                if steps > MOST_STEPS:
                    raise EmulationError(f"has not ended after {MOST_STEPS:,} instructions: check its loops' bounds")
        gangs = [waves for waves in gangs if waves.shape[0]]
        _release(gangs, programs)


def _advance(program: Program, waves: Waves) -> int:
    """Run one block for the waves that are furthest behind, so that parted waves meet again."""
    ready = np.where(waves.waiting, _NOWHERE, waves.block)
    number = int(ready.min())
    block, here = program.blocks[number], ready == number
    waves.run_only(None if here.all() else here)
    _execute(block, waves)
    following: int | Array = number + 1
    ended = here if block.ends else None
    if block.label is not None:
        jumped = program.labels[block.label]
        jumps = here if block.jumps is None else here & block.jumps(waves)
        following = np.where(jumps, jumped, following)
        if program.blocks[jumped].ends and not program.blocks[jumped].steps:
            ended = jumps  # at once, or they would be carried along until the others got there
    waves.block = np.where(here, following, waves.block)
    if block.barrier:
        waves.waiting = waves.waiting | here
    if ended is not None and ended.any():
        waves.keep_only(~ended)
    return len(block.steps) + 1


def _execute(block: Block, waves: Waves) -> None:
    for number, step in enumerate(block.steps):
        try:
            step(waves)
        except EmulationError as error:
            text, place = block.lines[number]
            raise EmulationError(f"`{text}`{place and ' from '}{place} {error}") from None


def _release(gangs: Sequence[Waves], programs: int) -> None:
    """Every wave is at a barrier. Let the programs that are furthest behind go on."""
    reached = np.full(programs, _NOWHERE)
    for waves in gangs:
        np.minimum.at(reached, waves.programs[:, 0], waves.block)
    held = reached != reached.min()
    for waves in gangs:
        waves.waiting = held[waves.programs[:, 0]]
