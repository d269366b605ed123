"""Recording GPU work as CUDA graphs, which ROCm's torch makes HIP graphs."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

ResultT = TypeVar("ResultT")

# Takes work, and returns a function that repeats it.
Capture = Callable[[Callable[[], Any]], Callable[[], Any]]


class Recorder:
    """Its graphs share their scratch memory, so only one may run at a time, and a replay spoils earlier results."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)

    def __call__(self, work: Callable[[], ResultT]) -> Callable[[], ResultT]:
        """Return a function that repeats `work`'s launches on the current stream, into the same result tensors."""
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another engine's graphs during a capture would abort it
        try:
            with (
                torch.cuda.device(self.device),
                torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local"),
            ):
                result = work()
        finally:
            if collecting:
                gc.enable()

        def replay() -> ResultT:
            graph.replay()
            return result

        return replay
