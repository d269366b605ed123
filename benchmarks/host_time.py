"""The host's time for an eager call, against a bare Triton launch of the same kernel on ready-made arguments.

Usage: python benchmarks/host_time.py

The target is the bare launch plus 5 us. Without a GPU, both sides launch for sm_90 into a driver that runs nothing.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from idle_driver import idle_driver

import truetile
from truetile.formats.synthetic import random_weight
from truetile.runtime.launch import diverted

CALLS, ROUNDS = 50, 301  # few enough calls that the GPU's queue never fills. The quickest round counts


def workloads(device: torch.device) -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
    """Each one's name, its call, and the allocation of its results alone."""
    empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
    q, k, positions = empty(1, 32, 128), empty(1, 8, 128), torch.zeros(1, dtype=torch.int32, device=device)
    rope = partial(truetile.rope, q, k, positions, truetile.Rope(128))
    yield "rope in place", partial(rope, inplace=True), lambda: None
    yield "rope", rope, lambda: (empty(q.shape), empty(k.shape))
    weights = {"bf16": empty(4096, 4096), "Q4_K": random_weight("Q4_K", 4096, 4096, torch.bfloat16, device)}
    for name, rows in (("bf16", 1), ("bf16", 64), ("Q4_K", 1)):
        x = empty(rows, 4096)
        yield (
            f"linear, {rows} x 4096 x 4096, {name}",
            partial(truetile.linear, x, weights[name]),
            partial(empty, x.shape),
        )


def bare(call: Callable[[], Any]) -> Callable[[], Any]:
    launches = []
    token = diverted.set(lambda *launch: launches.append(launch))
    call()
    diverted.reset(token)
    ((kernel, arguments, options),) = launches
    grid = options.pop("grid")
    return lambda: kernel[grid](*arguments, **options)


def microseconds(calls: list[Callable[[], Any]], device: torch.device) -> list[float]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            if device.type == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - start) / CALLS * 1e6)
    return [min(times) for times in samples]


def main() -> None:
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    print(torch.cuda.get_device_name() if device.type == "cuda" else "No GPU: the driver runs nothing")
    print("| Call | Ours, us | Bare launch | Ours less bare | Of which allocating results |\n|---|---|---|---|---|")
    with idle_driver() if device.type == "cpu" else nullcontext():
        for name, call, allocate in workloads(device):
            call()
            ours, theirs, allocating = microseconds([call, bare(call), allocate], device)
            print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours - theirs:.1f} | {allocating:.1f} |")


if __name__ == "__main__":
    main()
