"""Decodes a kernel's assembly, once, into blocks of steps."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from truetile.emulator.instructions import decode
from truetile.emulator.memory import Array
from truetile.emulator.syntax import EXEC, SCC, VCC
from truetile.emulator.target import EmulationError, Target
from truetile.emulator.waves import Step, Waves

_BRANCH = re.compile(r"s_(?:branch|cbranch_(scc|vcc|exec)(0|1|z|nz))\s+(\S+)")
# A label beyond a branch's reach is added to the program counter, in registers that hold nothing else.
_FAR_JUMP = re.compile(
    r"s_get_?pc_[bi]64 .*\n(?:\s*(?:\.Lpost|s_wait|s_sext).*\n)+"
    r"\s*s_add\w+ .*\((\.\w+)-\.Lpost\w+\).*\n(?:\s*s_(?:add|wait).*\n)+\s*s_set_?pc_[bi]64 .*"
)
_BARRIER = re.compile(r"s_barrier|s_barrier_wait (-1|0xffff)")
_LOCATION = re.compile(r"\w+\.py:\d+")


@dataclass
class Block:
    """Straight code, and where a wave goes after it. By default that is the next block."""

    steps: list[Step] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)  # each step's text, and its place in the source
    label: str | None = None  # where it may jump
    jumps: Callable[[Waves], Array] | None = None  # which waves do; None is all
    barrier: bool = False
    ends: bool = False


@dataclass(frozen=True)
class Program:
    blocks: list[Block]
    labels: dict[str, int]
    settings: dict[str, int]  # the .amdhsa_ directives


@lru_cache(maxsize=64)
def load(assembly: str, target: Target) -> Program:
    code, _, descriptor = assembly.partition(".amdhsa_kernel")
    code = _FAR_JUMP.sub(r"s_branch \1", code)
    wanted = {found[3] for found in _BRANCH.finditer(code)}
    blocks, labels, place = [Block()], {}, ""
    for line in code.splitlines():
        text, _, comment = (part.strip() for part in line.partition(";"))
        block = blocks[-1]
        if text.endswith(":"):
            if text[:-1] in wanted:
                blocks += [Block()] * bool(block.steps)
                labels[text[:-1]] = len(blocks) - 1
        elif not text or text.startswith("."):
            place = found[0] if (found := _LOCATION.search(comment)) else place
        elif found := _BRANCH.fullmatch(text):
            block.label, block.jumps = found[3], _condition(found[1], found[2], target) if found[1] else None
            blocks.append(Block())
        elif text == "s_endpgm" or _BARRIER.fullmatch(text):
            block.ends, block.barrier = text == "s_endpgm", text != "s_endpgm"
            blocks.append(Block())
        elif (step := decode(text, target)) is not None:
            block.steps.append(step)
            block.lines.append((text, place))
    blocks[-1].steps.append(_overrun)
    blocks[-1].lines.append(("the last instruction", place))
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)\n", descriptor)}
    for name, usual in (("round", 0), ("denorm", 3)):
        if any(settings.get(f"float_{name}_mode_{size}", usual) != usual for size in ("32", "16_64")):
            raise EmulationError(f"sets a float {name} mode that is not emulated: compile with Triton's default")
    return Program(blocks, labels, settings)


def _condition(register: str, test: str, target: Target) -> Callable[[Waves], Array]:
    first = {"scc": SCC, "vcc": VCC, "exec": EXEC}[register]
    last = first + (register != "scc" and target.lanes == 64)
    compare = np.equal if test in ("0", "z") else np.not_equal
    return lambda waves: compare(waves.registers[first] | waves.registers[last], 0)[:, 0]


def _overrun(waves: Waves) -> None:
    raise EmulationError("is followed by no s_endpgm")
