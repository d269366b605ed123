"""Argument checks that every op shares. None reads a tensor's contents, so none waits for the GPU."""

from collections.abc import Collection, Sequence

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.runtime.tracing import is_tracing

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def expect(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str] | None,
    dtypes: torch.dtype | Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Refuse a tensor of another shape, dtype or device. A word in `shape` names an axis of any size."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} must be a torch tensor, and is a {type(tensor).__name__}")
    if shape is not None and (
        tensor.ndim != len(shape)
        or any(want != got for want, got in zip(shape, tensor.shape, strict=True) if not isinstance(want, str))
    ):
        raise InputError(f"{name} must have shape ({', '.join(map(str, shape))}), and has {tuple(tensor.shape)}")
    allowed = (dtypes,) if isinstance(dtypes, torch.dtype) else dtypes
    if tensor.dtype not in allowed:
        wanted = " or ".join(map(dtype_name, dict.fromkeys(allowed)))
        raise InputError(f"{name} must be {wanted}, and is {dtype_name(tensor.dtype)}")
    if device is not None and tensor.device != device:
        raise InputError(f"{name} is on {tensor.device} and the other inputs are on {device}: move it with .to()")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(f"{name} requires a gradient and truetile is forward only: call under torch.no_grad()")


def expect_writable(name: str, tensor: torch.Tensor) -> None:
    """Refuse to write through an expanded view, whose elements share memory."""
    if tensor.numel() and any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)):
        raise InputError(f"{name} is written to and is an expanded view: pass a tensor with memory of its own")


def expect_apart(name: str, written: torch.Tensor, **read: torch.Tensor | None) -> None:
    """Refuse to write within the memory that an input spans, since other programs may still be reading it."""
    if is_tracing():  # there are no addresses yet
        return
    first, end = _span(written)
    for other, tensor in read.items():
        if tensor is not None:
            other_first, other_end = _span(tensor)
            if max(first, other_first) < min(end, other_end):
                raise InputError(f"{name} lies within the memory of {other}: pass a tensor with memory of its own")


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    """For tensors of one shape. It serves `expect_apart`, and so is false while tracing."""
    return not is_tracing() and (a.data_ptr(), a.stride(), a.dtype) == (b.data_ptr(), b.stride(), b.dtype)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size()
