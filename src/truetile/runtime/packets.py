"""Launches as plain data: what Triton's launcher would hand to an AMD GPU."""

import inspect
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from truetile.arch import Arch
from truetile.errors import InputError, UnsupportedError
from truetile.runtime.compiling import Binary, targeting
from truetile.runtime.launch import diverted

_CODES = {"i1": "b", "u1": "B", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "fp32": "f", "fp64": "d"}


@dataclass(frozen=True)
class Packet:
    """One launch of a compiled kernel."""

    name: str
    assembly: str
    programs: int
    warps: int
    shared_bytes: int
    arguments: bytes  # the kernel argument segment
    tensors: tuple[torch.Tensor, ...]  # those that it points into


@contextmanager
def sending_packets(arch: Arch, receive: Callable[[Packet], None]) -> Iterator[None]:
    """Compile for `arch` each kernel that the block launches on CPU tensors, and have `receive` run it."""

    def send(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        compiled = kernel.run(*arguments, warmup=True, **options)
        named = {name: value for name, value in options.items() if name in kernel.arg_names}
        bound = inspect.signature(kernel.fn).bind(*arguments, **named)
        bound.apply_defaults()
        receive(_packet(compiled, options["grid"][0], tuple(bound.arguments.values())))

    with targeting(arch):
        token = diverted.set(send)
        try:
            yield
        finally:
            diverted.reset(token)


def _packet(compiled: Any, programs: int, values: tuple[Any, ...]) -> Packet:
    binary, passed = Binary(compiled), list(_passed(tuple(compiled.src.signature.values()), values))
    scratch = torch.empty(programs * getattr(compiled.metadata, "global_scratch_size", 0), dtype=torch.uint8)
    passed += [("P", scratch), ("P", 0)]  # the second is for a profiler
    tensors = tuple(value for _, value in passed if isinstance(value, torch.Tensor))
    if stray := next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), None):
        raise InputError(f"{binary.name} got a tensor on {stray}, and only the CPU's can be emulated: move it there")
    numbers = (value.data_ptr() if isinstance(value, torch.Tensor) else value for _, value in passed)
    segment = struct.pack("".join(code for code, _ in passed), *numbers)  # each at its natural alignment
    warps = compiled.metadata.num_warps
    return Packet(binary.name, binary.assembly, programs, warps, binary.shared_bytes, segment, tensors)


def _passed(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """Each run-time argument within a value, with its code for `struct`."""
    if isinstance(kind, tuple):
        for inner_kind, inner in zip(kind, value, strict=True):
            yield from _passed(inner_kind, inner)
    elif kind.startswith("*"):
        yield "P", value
    elif kind in _CODES:
        yield _CODES[kind], value
    elif kind != "constexpr":
        raise UnsupportedError(f"an argument of type {kind} cannot be emulated: pass tensors and plain numbers")
