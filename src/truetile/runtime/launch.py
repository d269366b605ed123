"""The one place where a kernel is launched, so that every launch gets the options that keep its bits."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from triton import knobs
from triton.runtime import _allocation, driver
from triton.runtime.jit import DependenciesFinder, JITCallable

from truetile.arch import Arch, Family
from truetile.numerics import AMD_MATRIX_OPTIONS
from truetile.planning import Plan
from truetile.runtime.device import INTERPRETING

if INTERPRETING:
    from truetile.runtime import interpreter

    interpreter.repair()

_interpreting = threading.Lock()  # the interpreter keeps its place in the grid, and its patches, in globals
_parse, _parsing = JITCallable.parse, threading.RLock()
_update_hash = DependenciesFinder._update_hash


def _parse_alone(function: Any) -> Any:
    """Early releases of Python 3.11 and 3.12 raise SystemError when two threads parse source at once."""
    with _parsing:
        return _parse(function)


def _hash_callee_first(finder: Any, callee: Any) -> None:
    """In Triton 3.6 a kernel's key depends on which kernels were hashed before it, so the disk cache would miss."""
    _ = callee.cache_key
    _update_hash(finder, callee)


JITCallable.parse, DependenciesFinder._update_hash = _parse_alone, _hash_callee_first

# Set while launches are not to reach a GPU. It gets the kernel, its arguments and its options, with the grid.
diverted: ContextVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], None] | None] = ContextVar(
    "diverted", default=None
)
# Set while launches are watched. It gets the kernel, its arguments, and a function that launches it on any arguments.
_watcher: ContextVar[Callable[[Any, tuple[Any, ...], Callable[..., None]], None] | None] = ContextVar(
    "watcher", default=None
)


def launch(
    kernel: Any, programs: int, device: torch.device, arch: Arch, plan: Plan, *arguments: Any, **options: Any
) -> None:
    """Run `programs` programs of `kernel` on the current stream of `device`.

    A grid has one axis, because the other two end at 65,535. From Hopper on, a kernel may start before the one ahead
    of it has finished, so each calls `primitives.await_inputs()` before it touches memory.
    """
    if programs == 0:
        return
    if (watcher := _watcher.get()) is not None:
        with watching(None):
            watcher(kernel, arguments, partial(launch, kernel, programs, device, arch, plan, **options))
        return
    arguments = tuple([_constant(value) if _is_record(value.__class__) else value for value in arguments])
    options |= {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False, "grid": (programs,)}
    if arch.family is Family.CDNA:
        options |= AMD_MATRIX_OPTIONS
    elif arch.capability >= 90:
        options["launch_pdl"] = True
    if (divert := diverted.get()) is None:
        start(kernel, device, arguments, options)
    else:
        with torch.cuda.device(device) if _is_elsewhere(device) else contextlib.nullcontext():
            divert(kernel, arguments, options)


def start(kernel: Any, device: torch.device, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Hand Triton a launch as `diverted` would get it. Returns the binary that it chose, or None in the interpreter."""
    if INTERPRETING:
        with _interpreting, np.errstate(all="ignore"):  # as on a GPU, infinities and NaN are ordinary values
            kernel[options["grid"]](*arguments)
        return None
    return _on_device(device, partial(kernel.run, warmup=False, **options), arguments)


def start_keeping(
    kernel: Any, device: torch.device, arguments: Sequence[Any], options: dict[str, Any]
) -> tuple[Callable[[Sequence[Any]], Any], bool]:
    """`start`, and return what starts it again on arguments that differ only in addresses of the same alignment.

    Those need the same binary, and looking it up is most of what a launch costs in Triton. The flag says whether an
    address may stand for a tensor, which spares the launcher a question to the driver.
    """
    binary = start(kernel, device, arguments, options)
    if binary is None or len(arguments) < len(kernel.params):  # a binary knows no defaults
        return partial(start, kernel, device, options=options), False
    return _restarter(resolved(binary), options["grid"][0], device), True


def _restarter(binary: Any, programs: int, device: torch.device) -> Callable[[Sequence[Any]], Any]:
    """It goes straight to the launcher, unless the launch needs scratch, another device or a profiler's hooks."""
    usual = partial(_on_device, device, binary[programs, 1, 1])
    if getattr(binary.metadata, "global_scratch_size", 0):
        return usual
    run, function, packed, hooks = binary.run, binary.function, binary.packed_metadata, knobs.runtime
    current_device, current_stream = driver.active.get_current_device, driver.active.get_current_stream
    index = current_device() if device.index is None else device.index

    def restart(arguments: Sequence[Any]) -> None:
        on_enter, on_exit = hooks.launch_enter_hook, hooks.launch_exit_hook  # each a chain, a function or None
        if getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit) or current_device() != index:
            usual(arguments)
        else:
            run(programs, 1, 1, current_stream(index), function, packed, None, None, None, *arguments)

    return restart


def resolved(binary: Any) -> Any:
    """Triton may give a future for a binary that it compiled in parallel."""
    return binary.result() if hasattr(binary, "result") else binary


def _on_device(device: torch.device, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    if _is_elsewhere(device):
        with torch.cuda.device(device):
            return _on_device(device, run, arguments)
    # Tensor descriptors that a kernel makes need scratch memory. The caller's allocator is put back after.
    token = _allocation._allocator.set(partial(_scratch, device))
    try:
        return run(*arguments)
    finally:
        _allocation._allocator.reset(token)


def is_intercepted() -> bool:
    return diverted.get() is not None or _watcher.get() is not None


@contextlib.contextmanager
def watching(watcher: Callable[[Any, tuple[Any, ...], Callable[..., None]], None] | None) -> Iterator[None]:
    """Hand each launch within the block to `watcher`, which may make it on other memory, or not at all."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class _Constant(str):
    """A frozen dataclass as a compile-time argument.

    It is a string because Triton writes a launch's constants as JSON whenever any library has set a compile hook.
    """

    def __getattribute__(self, name: str) -> Any:
        record = str.__getattribute__(self, "__dict__")["record"]
        if not name.startswith("_") and hasattr(record, name):
            return getattr(record, name)
        return str.__getattribute__(self, name)


@cache
def _is_record(kind: Any) -> bool:
    """Whether it is a frozen dataclass. A tensor descriptor is a dataclass too, and is not frozen."""
    return hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen


@lru_cache(maxsize=4096, typed=True)
def _constant(record: Any) -> _Constant:
    constant = _Constant(repr(record))
    str.__getattribute__(constant, "__dict__")["record"] = record
    return constant


def _is_elsewhere(device: torch.device) -> bool:
    """Whether it is a GPU other than the current one. A tensor on the CPU has no index."""
    return device.index is not None and device.index != torch.cuda.current_device()


def _scratch(device: torch.device, size: int, alignment: int, stream: int | None) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)
