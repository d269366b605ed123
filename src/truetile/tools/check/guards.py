"""Runs each launch on a copy of its tensors that has poison all round, and notes what it writes that it should not."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from truetile.runtime.launch import watching

# As a float of any width the first is NaN, and as an integer -1. The second is huge as either.
POISONS = (0xFF, 0x7A)

_BAND = 2**16  # bytes of poison on each side. A multiple of every alignment, so a launch keeps its binary
_UNFILLED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class Guard:
    """Watches the runs of one trial, and collects their faults.

    A trial can be repeated, so memory that two runs share holds an input, and must end each as it began the first.
    """

    def __init__(self) -> None:
        self.faults: list[str] = []
        # By address: a storage, held so that the address stays its own, and what it held when first launched on.
        self._seen: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, run: Callable[[], Sequence[torch.Tensor]], poison: int) -> Sequence[torch.Tensor]:
        """Call `run` with `poison` in each fresh buffer, and in each byte near a launch's tensors that none covers."""
        earlier = dict(self._seen)

        def watcher(kernel: Any, arguments: tuple[Any, ...], launch: Callable[..., None]) -> None:
            copies: dict[int, _Copy] = {}

            def moved(tensor: torch.Tensor) -> torch.Tensor:
                storage = _bytes_of(tensor)
                if (address := storage.data_ptr()) not in copies:
                    copies[address] = _Copy.of(storage, poison)
                    if address not in self._seen:
                        self._seen[address] = storage, storage.clone()
                return copies[address].take(tensor)

            launch(*_mapped(moved, arguments))
            for address, each in copies.items():
                if not each.is_clean(poison):
                    self._note(f"{kernel.fn.__name__} writes outside the tensors that it is given")
                each.put_back()
                if address in earlier and not torch.equal(*earlier[address]):
                    self._note(f"{kernel.fn.__name__} changes an input")

        with _Poisoning(poison), watching(watcher):
            return run()

    def _note(self, fault: str) -> None:
        if fault not in self.faults:
            self.faults.append(fault)


@dataclass(frozen=True)
class _Copy:
    """One storage between two bands, with poison wherever no tensor of the launch lies."""

    storage: torch.Tensor
    banded: torch.Tensor
    covered: torch.Tensor

    @staticmethod
    def of(storage: torch.Tensor, poison: int) -> "_Copy":
        banded = storage.new_full((len(storage) + 2 * _BAND,), poison)
        return _Copy(storage, banded, torch.zeros_like(banded, dtype=torch.bool))

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy in one of the storage's tensors, and return its twin."""
        size, first = tensor.element_size(), int(tensor.storage_offset())
        # A broadcast axis is visited once.
        shape = [*(count if step else 1 for count, step in zip(tensor.shape, tensor.stride(), strict=True)), size]
        steps = [*(step * size for step in tensor.stride()), 1]
        self.covered.as_strided(shape, steps, _BAND + first * size).fill_(True)
        self.banded.as_strided(shape, steps, _BAND + first * size).copy_(
            self.storage.as_strided(shape, steps, first * size)
        )
        return self.banded.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), _BAND // size + first)

    def is_clean(self, poison: int) -> bool:
        return bool((self.covered | (self.banded == poison)).all())

    def put_back(self) -> None:
        self.storage.copy_(torch.where(self.covered[_BAND:-_BAND], self.banded[_BAND:-_BAND], self.storage))


class _Poisoning(TorchFunctionMode):
    def __init__(self, poison: int) -> None:
        super().__init__()
        self.poison = poison

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNFILLED:
            _bytes_of(result).fill_(self.poison)
        return result


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage."""
    return torch.tensor((), dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _mapped(move: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A launch's argument with each tensor in it moved, whether it lies in a tuple or under a descriptor."""
    if isinstance(value, torch.Tensor):
        return move(value) if value.numel() else value
    if isinstance(value, tuple):
        items = [_mapped(move, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if hasattr(value, "block_shape"):
        value = copy.copy(value)
        value.base = move(value.base)
    return value
