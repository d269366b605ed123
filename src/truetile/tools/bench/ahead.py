"""Fills Triton's disk cache with our kernels for some workloads, in parallel and without touching the GPU."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from truetile.arch import Arch
from truetile.runtime.compiling import Binary, compiling_for
from truetile.runtime.launch import diverted
from truetile.tools.bench import plans
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import Role, one_line
from truetile.tools.bench.workers import FORK
from truetile.tools.bench.workload import CHECKED, Inputs, Workload

_LONGEST_WAIT = 600


def compile_ahead(workloads: Sequence[Workload], arch: Arch, sweep: bool, jobs: int, deadline: float) -> None:
    """Much of compiling is Python, so threads alone would leave cores idle. What is missed compiles on use."""
    contests = [workload for workload in workloads if isinstance(workload, Contest)]

    def work(job: int) -> None:
        torch.set_num_threads(1)
        try:
            compile_share(contests, arch, sweep, job, jobs)
        except Exception as error:
            print(f"a kernel did not compile: {one_line(error)}", file=sys.stderr, flush=True)

    processes = [FORK.Process(target=work, args=(job,), daemon=True) for job in range(jobs if contests else 0)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(min(max(deadline - time.monotonic(), 0), _LONGEST_WAIT))
        process.kill()


def compile_share(contests: Sequence[Contest], arch: Arch, sweep: bool, job: int = 0, jobs: int = 1) -> list[Binary]:
    """Every job numbers the kinds of launch alike and takes its own, so that no binary is built twice."""
    numbers: dict[str, int] = {}
    with compiling_for(arch) as binaries:
        submit = diverted.get()
        assert submit is not None

        def submit_own(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
            constants = [value for value in arguments if value is None or isinstance(value, str)]
            kind = repr([kernel.__name__, options | {"grid": None}, constants])
            if numbers.setdefault(kind, len(numbers)) % jobs == job:
                submit(kernel, arguments, options)

        diverted.set(submit_own)  # compiling_for puts back what was there before it
        for contest in contests:
            _call_ours(contest, sweep)
    return binaries


def _call_ours(contest: Contest, sweep: bool) -> None:
    """An error is left to be reported when the contender runs."""
    ours = [each for each in contest.contenders(Inputs(torch.device("cpu"), filled=False)) if each.role != Role.PEER]
    if sweep:
        with contextlib.suppress(Exception):
            ours += plans.variants(ours[0], plans.choices_of(ours[0]))
    for contender in ours:
        with contextlib.suppress(Exception):
            contender.prepare()(CHECKED)
