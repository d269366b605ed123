"""The instruction set. Each module adds its part to the table."""

import re
from functools import lru_cache

from truetile.emulator.instructions import conversions, lanes, lds, matrix, packed, scalar, tensor, transfers, vector
from truetile.emulator.instructions.table import builder_of
from truetile.emulator.syntax import Instruction, parse
from truetile.emulator.target import EmulationError, Target
from truetile.emulator.waves import Step, Waves

__all__ = ["conversions", "decode", "lanes", "lds", "matrix", "packed", "scalar", "tensor", "transfers", "vector"]

# Waits, scheduling hints and cache control. None matters where every instruction ends before the next begins.
_WITHOUT_EFFECT = re.compile(
    r"(s_(nop|waitcnt\w*|wait_\w+|delay_alu|clause|setprio|sleep|set_vgpr_msb|inst_prefetch|set_inst_prefetch_distance)"
    r"|s_barrier_signal -1|s_sendmsg sendmsg\(MSG_DEALLOC_VGPRS\)|v_nop"
    r"|buffer_(gl[01]_inv|inv|invl2|wbl2|wbinvl1_vol)|global_(inv|wb|prefetch_b8))( .*)?"
)


@lru_cache(maxsize=2**15)
def decode(text: str, target: Target) -> Step | None:
    """The step that executes a line, or None if it has no effect."""
    if _WITHOUT_EFFECT.fullmatch(text):
        return None
    try:
        halves = [parse(part, target) for part in text.split("::")]
        steps = [_single(instruction) for instruction in halves]
    except (NotImplementedError, LookupError, ValueError) as error:
        cause = str(error) if isinstance(error, NotImplementedError) else "the form of"
        raise EmulationError(f"{cause} `{text}` is not emulated: add it to truetile.emulator.instructions") from error
    return steps[0] if len(steps) == 1 else _dual(steps[0], steps[1], halves[0].operands[0].span)


def _single(instruction: Instruction) -> Step:
    builder, groups = builder_of(instruction.name)
    step = builder(instruction, *groups)
    if instruction.unread:
        raise NotImplementedError(f"{min(instruction.unread)} in")
    return step


def _dual(first: Step, second: Step, written: slice) -> Step:
    """Both halves read before either writes."""

    def step(waves: Waves) -> None:
        before = waves.registers[written]
        first(waves)
        after, waves.registers[written] = waves.registers[written], before
        second(waves)
        waves.registers[written] = after

    return step
