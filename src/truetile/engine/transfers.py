"""Copies between the host and the device that do not wait for the device's work."""

from typing import Any

import torch


class Marker:
    """A place in the device's queue of work. The CPU has no queue, and there it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event = torch.cuda.Event() if device.type == "cuda" else None

    def place(self) -> None:
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self) -> None:
        """Block until the device has passed it, if it was ever placed."""
        if self._event is not None:
            self._event.synchronize()

    def precede(self) -> None:
        """Have the current stream's next work follow it, even if it was placed on another stream."""
        if self._event is not None:
            self._event.wait(torch.cuda.current_stream(self._device))


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: torch.Tensor) -> torch.Tensor:
    """The result may be read once a marker that is placed after this call has been passed."""
    if tensor.device.type == "cpu":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
