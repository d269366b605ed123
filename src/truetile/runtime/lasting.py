"""Device tensors that are made on first use and kept for the life of the process."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future

import torch
from torch.utils.weak import WeakIdKeyDictionary

_made = WeakIdKeyDictionary()


def lasting(values: Sequence[int], device: torch.device, repeats: int = 1) -> torch.Tensor:
    """`values` repeated, as int32 that any stream may read at once. Not for use within a graph's capture.

    A thread of its own makes it, because `torch.compile` gives a graph's first run a memory pool that replays
    overwrite, and that pool takes every allocation of the calling thread.
    """
    made: Future[torch.Tensor] = Future()

    def make() -> None:
        try:
            tensor = torch.tensor(values, dtype=torch.int32, device=device).repeat(repeats)
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            made.set_result(tensor)
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=make).start()  # an executor takes no work once the main thread has returned
    _made[made.result()] = None
    return made.result()


def is_lasting(tensor: torch.Tensor) -> bool:
    return tensor in _made
