"""The tensors that an op makes for itself: anew for each call, or once for the life of the process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from truetile.runtime.tracing import is_tracing

# Set while a call is recorded. It gets each fresh tensor, and what makes another.
noted: ContextVar[list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] | None] = ContextVar("noted", default=None)
_lasting = WeakIdKeyDictionary()


def fresh(make: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
    """`make(*arguments)`, which a repeat of the call makes again. Nothing but launches may write to it."""
    tensor = make(*arguments)
    if (notes := noted.get()) is not None:
        notes.append((tensor, partial(make, *arguments)))
    return tensor


def unwritten(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A `fresh` tensor for a launch to fill."""
    return _empty(shape, dtype, device) if is_tracing() else fresh(_empty, shape, dtype, device)


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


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
    _lasting[made.result()] = None
    return made.result()


def is_lasting(tensor: torch.Tensor) -> bool:
    return tensor in _lasting
