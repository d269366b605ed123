"""Replays graphs in turn, each from a cold L2, and measures the card's limits the same way."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

from truetile.tools.bench.workload import CHECKED, Call, Outputs

FEWEST_ROUNDS, MOST_ROUNDS = 3, 31
_SWEEPER_BYTES = 256 * 2**20  # over four times Hopper's L2

Replay = Callable[[], Any]


class BrokenProcess(Exception):
    """This process can no longer be trusted with the GPU."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise BrokenProcess(error) from error


class Recorder:
    """Captures calls on the current stream. Its graphs share one pool of memory, since they never overlap."""

    def __init__(self, device: torch.device) -> None:
        self.pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.graphs: list[torch.cuda.CUDAGraph] = []  # a pool ends with its last graph

    def record(self, call: Call, copies: int) -> tuple[Replay, Outputs]:
        """A replay of `call` on every copy, and the outputs that it writes for the checked one."""
        if self.pool is None:
            outputs = call(CHECKED)
            return partial(_replay_on_cpu, call, copies, outputs), outputs
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        try:
            # torch.cuda.graph would collect garbage and empty the allocator's cache for each capture.
            graph.capture_begin(pool=self.pool)
            held = [call(copy) for copy in range(copies)]  # freed early, they would share one buffer that stays in L2
            graph.capture_end()
        except Exception as error:
            raise BrokenProcess(error) from error  # torch cannot leave a capture that has failed
        return graph.replay, held[CHECKED]


def _replay_on_cpu(call: Call, copies: int, outputs: Outputs) -> None:
    results = [call(copy) for copy in range(copies)]
    for output, result in zip(outputs, results[CHECKED], strict=True):
        output.copy_(result)


def durations(replays: Sequence[Replay], device: torch.device) -> list[float]:
    """The seconds that each replay takes, run in this order."""
    if device.type != "cuda":
        stamps = [time.perf_counter()]
        for replay in replays:
            replay()
            stamps.append(time.perf_counter())
        return [end - start for start, end in pairwise(stamps)]
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in replays]
    for replay, (start, end) in zip(replays, marks, strict=True):
        _sweeper(device).sum()  # reading leaves L2 clean, and the graph is queued by the time that it ends
        start.record()
        replay()
        end.record()
    synchronize(device)
    return [start.elapsed_time(end) / 1e3 for start, end in marks]


def interleaved(replays: Sequence[Replay], rounds: int, device: torch.device) -> list[float]:
    """Each replay's median seconds. A card slows as it heats, so each round starts one contender later."""
    turns = [(first + step) % len(replays) for first in range(rounds) for step in range(len(replays))]
    samples: list[list[float]] = [[] for _ in replays]
    for turn, seconds in zip(turns, durations([replays[turn] for turn in turns], device), strict=True):
        samples[turn].append(seconds)
    return [statistics.median(times) for times in samples]


def rounds_for(first_durations: Sequence[float], seconds_each: float) -> int:
    return min(max(round(seconds_each / statistics.fmean(first_durations)), FEWEST_ROUNDS), MOST_ROUNDS)


def memory_bandwidth(device: torch.device, rows: int = 248_320) -> float:
    """Bytes a second of the fastest of several plain reads of 1 and 2 GB."""
    data = torch.empty(rows * 4096, dtype=torch.bfloat16, device=device).normal_()
    reads: list[tuple[int, Call]] = [(data.nbytes, lambda copy: [data.view(torch.float32).sum()])]
    for depth in (2048, 4096):
        weight = data[: rows * depth].view(rows, depth)
        reads.append((weight.nbytes, partial(_times_own_rows, weight, 1)))
    return _best_rate(reads, device)


def matrix_rate(device: torch.device, side: int = 8192) -> float:
    """Flops a second of the faster of two large square products in bf16."""
    squares = [torch.empty(n, n, dtype=torch.bfloat16, device=device).normal_() for n in (side // 2, side)]
    return _best_rate([(2 * len(each) ** 3, partial(_times_own_rows, each, len(each))) for each in squares], device)


def _best_rate(works: Sequence[tuple[int, Call]], device: torch.device) -> float:
    """Each call comes with the amount that it gets through."""
    recorder = Recorder(device)
    for _, call in works:
        call(0)
    times = interleaved([recorder.record(call, 2)[0] for _, call in works], 9, device)
    return max(2 * amount / seconds for (amount, _), seconds in zip(works, times, strict=True))


def _times_own_rows(weight: torch.Tensor, rows: int, copy: int) -> Outputs:
    return [torch.nn.functional.linear(weight[:rows], weight)]


@cache
def _sweeper(device: torch.device) -> torch.Tensor:
    return torch.ones(_SWEEPER_BYTES // 4, device=device)
