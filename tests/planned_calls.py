"""What real calls ask their planners and launch, on any chip. No kernel runs, and no tensor is filled."""

from unittest.mock import patch

import torch

from truetile.planning import choosing
from truetile.runtime import device as devices
from truetile.runtime.launch import diverted
from truetile.tools.bench.workload import CHECKED, Inputs
from truetile.tools.tune.made import Made


def launches_of(run, arch):
    """Each launch's kernel name and constants. `run` is a function, or a call that `explain` describes."""
    launched = []

    def note(kernel, arguments, options):
        constants = (str(value) for value in arguments if value is None or isinstance(value, str))
        launched.append((kernel.fn.__name__, *constants))

    if not callable(run):
        (ours,) = Made(run).contenders(Inputs(torch.device("cpu"), filled=False))
        run = lambda: ours.prepare()(CHECKED)  # noqa: E731
    token = diverted.set(note)
    try:
        with devices.cpu_as(arch), patch.object(devices, "_as_triton_sees", lambda arch: arch):
            run()
    finally:
        diverted.reset(token)
    return launched


def questions_of(run, arch):
    """Each (op, problem, plan) that a planner answered, in order."""
    asked = []

    def note(op, problem, plan, candidates):
        asked.append((op, problem, plan))
        return plan

    with choosing(note):
        launches_of(run, arch)
    return asked
