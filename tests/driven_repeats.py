"""Puts repeats through Triton's real launcher, and compares the bytes that reach the driver with the long way's."""

import sys
from pathlib import Path
from unittest import mock

import torch
import triton

import truetile
from truetile import planning
from truetile.formats.synthetic import random_weight
from truetile.integrations.transformers.attention import attend

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from idle_driver import idle_driver


def calls():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    packed = random_weight("Q4_K", 2048, 2048, torch.bfloat16, torch.device("cpu"))
    return [
        (truetile.rope, empty(5, 4, 64), empty(5, 2, 64), empty(5, dtype=torch.int32), truetile.Rope(64)),
        (truetile.linear, empty(64, 4096), empty(4096, 4096)),  # tensor descriptors
        (truetile.linear, empty(1, 2048), packed),  # Gluon, with scratch and counters
        (attend, None, empty(1, 200, 4, 64).transpose(1, 2), empty(1, 2, 200, 64), empty(1, 2, 200, 64), None),
    ]


def launches_of(driver, call, made):
    """The call's launches. Its fresh tensors go into `made`, or come from it, so that two calls' addresses agree."""
    earlier = iter(list(made))

    def reusing(make):
        def make_or_reuse(*arguments, **options):
            made.append(next(earlier, make(*arguments, **options)))
            return made[-1]

        return make_or_reuse

    makers = {name: reusing(getattr(torch, name)) for name in ("empty", "empty_like", "zeros")}
    with mock.patch.multiple(torch, **makers), driver.listening() as launches:
        call[0](*call[1:])
    return launches


with idle_driver() as driver:
    for first, second in zip(calls(), calls(), strict=True):
        driver.stream, made = 1, []
        recorded = launches_of(driver, first, [])
        driver.stream = 2
        with planning.choosing(lambda op, problem, plan, candidates: plan):
            long_way = launches_of(driver, second, made)
        with mock.patch.object(triton.JITFunction, "run", side_effect=AssertionError("a repeat looked its binary up")):
            repeat = launches_of(driver, second, made)
        assert repeat == long_way, (repeat, long_way)
        assert {launch.stream for launch in repeat} == {2} and repeat[0].parameters != recorded[0].parameters
        triton.knobs.runtime.launch_enter_hook.add(hook := mock.Mock())  # as a profiler does
        assert launches_of(driver, second, made) == long_way and hook.call_count == 1
        triton.knobs.runtime.launch_enter_hook.remove(hook)
        print(len(repeat))
