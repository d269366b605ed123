"""The controls: calls of planted kernels, each of which must turn one gate red for one reason."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch

from truetile.arch import Arch, Family
from truetile.ops.case import TOLERANCE, Draw, Part, Trial
from truetile.planning import PLANNERS, Plan, Planner, ceil_power_of_two
from truetile.runtime.launch import launch
from truetile.tools.check import planted
from truetile.tools.check.gates import Gate

_WIDTH, _PITCH = planted.WIDTH.value, planted.PITCH.value
_PLANNER: Planner[int, Plan] = Planner("control", lambda *_: [Plan(warps=2)], lambda *_: Plan(warps=1))
del PLANNERS[_PLANNER.op]  # it is no op's, so it is neither explained nor tuned


@dataclass(frozen=True)
class Control:
    name: str
    gate: Gate
    words: str  # that the gate's fault must hold
    build: Callable[[torch.device, Arch], Trial]


def doubling(fault: str, device: torch.device, arch: Arch) -> Trial:
    x, runs = Draw(device).normal(3, _PITCH, dtype=torch.float32)[:, :_WIDTH], count()

    def run(rows: torch.Tensor) -> list[torch.Tensor]:
        out = rows.new_empty(len(rows), _PITCH)[:, :_WIDTH]
        plan = _PLANNER(0, arch) if fault in ("", "plan") else Plan(warps=1)
        launch(planted.doubles, len(rows), device, arch, plan, rows, out, len(rows), next(runs), fault, plan)
        return [out]

    exact = [x.double() * 2]
    return Trial(partial(run, x), lambda: exact, TOLERANCE[x.dtype], Part(partial(run, x[1:]), slice(1, None)))


def _compiled(kernel: Any, warps: int, *launches: tuple[Any, ...], **options: Any) -> Callable[..., Trial]:
    """Launches that are never run, so a dtype can stand for a tensor."""

    def build(device: torch.device, arch: Arch) -> Trial:
        def run() -> list[torch.Tensor]:
            for given in launches:
                made = (
                    torch.empty(1, dtype=each, device=device) if type(each) is torch.dtype else each for each in given
                )
                launch(kernel, 1, device, arch, Plan(warps=warps), *made, **options)
            return []

        return Trial(run, list, 0)

    return build


def controls_for(arch: Arch) -> list[Control]:
    """Every control whose fault can occur on the chip."""
    few_registers = {"waves_per_eu": 16 if arch.wave == 32 else 8} if arch.is_amd else {"maxnreg": 64}
    too_many = ceil_power_of_two(arch.shared_bytes + 1) // 8
    controls = [
        *(
            Control(fault, gate, words, partial(doubling, fault))
            for fault, gate, words in (
                ("wrong value", Gate.RIGHT, "is off by"),
                ("plan", Gate.BITS, "other bits under"),
                ("batch", Gate.BITS, "other bits alone"),
                ("repeat", Gate.BITS, "a repeat"),
                ("unwritten element", Gate.MEMORY, "depends on poison"),
                ("read of padding", Gate.MEMORY, "depends on poison"),
                ("overrun", Gate.MEMORY, "writes outside"),
                ("write to an input", Gate.MEMORY, "changes an input"),
            )
        ),
        Control("oversize tile", Gate.FITS, "shared memory", _compiled(planted.gathers, 16, (torch.int64, too_many))),
        Control(
            "spilling loop",
            Gate.FITS,
            "spills in its main loop",
            _compiled(planted.accumulates, 1, (torch.float32, 7, 128 * arch.wave), **few_registers),
        ),
        Control("single loads", Gate.FITS, "vector loads", _compiled(planted.squares, 1, (torch.bfloat16, 3, ""))),
    ]
    if arch.family is Family.RDNA:
        multiply = _compiled(planted.squares, 1, (torch.bfloat16, 1, "bf16 multiply"))
        controls.append(Control("bf16 multiply", Gate.FITS, "truncates", multiply))
    if not arch.is_amd:
        # Triton widens the operands' packing when it sees that they were loaded as bytes.
        sound, from_bytes = (torch.float16, torch.float32, ""), (torch.int8, torch.float32, "")
        narrow = _compiled(planted.multiplies, 1, (torch.float16, torch.float32, "fp16 total"))
        controls += [
            Control("fp16 total", Gate.FITS, "unexpected matrix instruction", narrow),
            Control("two packings", Gate.FITS, "operand packing", _compiled(planted.multiplies, 1, sound, from_bytes)),
        ]
        if arch.capability >= 90:
            controls.append(Control("early load", Gate.FITS, "griddepcontrol.wait", partial(doubling, "early load")))
    return controls
