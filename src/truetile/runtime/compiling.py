"""Compiling without running: ahead of time for the GPU that is present, or offline for any chip."""

import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime._async_compile import AsyncCompileMode, active_mode

from truetile.arch import Arch
from truetile.errors import DeviceError
from truetile.runtime.device import INTERPRETING, cpu_as
from truetile.runtime.launch import diverted, resolved


@dataclass(frozen=True)
class Binary:
    """A compiled kernel."""

    compiled: Any  # Triton's own record

    @property
    def name(self) -> str:
        return self.compiled.name

    @property
    def shared_bytes(self) -> int:
        return self.compiled.metadata.shared

    @property
    def assembly(self) -> str:
        """PTX or AMDGCN."""
        return self.compiled.asm["amdgcn" if "amdgcn" in self.compiled.asm else "ptx"]


@contextmanager
def compiling_ahead(
    progress: Callable[[int, int], None] | None = None, met: set[Hashable] | None = None
) -> Iterator[list[Binary]]:
    """Compile, in parallel, every kernel that the block would launch, and launch none.

    Outputs within the block hold garbage. `progress` gets (done, total), and the list fills when the block ends.
    `met`, an empty set, grows at each launch that needs another binary than all before it.
    """
    binaries: list[Binary] = []
    pending: dict[int, Any] = {}
    met = set() if met is None else met

    def submit(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Until the block ends, Triton 3.6 would hash the kernel's source and options anew at every launch.
        if not INTERPRETING and (key := _binary_key(kernel, arguments, options)) not in met:
            met.add(key)
            result = kernel.run(*arguments, warmup=True, **options)
            pending[id(result)] = result

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, AsyncCompileMode(pool) as mode:
        token = diverted.set(submit)
        try:
            yield binaries
        finally:
            diverted.reset(token)
            active_mode.set(None)  # Triton 3.6 leaves it set when a compile fails
        for done, _ in enumerate(as_completed(mode.raw_futures), 1):
            if progress is not None:
                progress(done, len(mode.raw_futures))
    binaries += (Binary(resolved(result)) for result in pending.values())


def _binary_key(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    """What Triton looks a launch's binary up by, from Triton's own binder."""
    device = triton.runtime.driver.active.get_current_device()
    named = {name: value for name, value in options.items() if name != "grid"}
    _, specialisation, rest = kernel.device_caches[device][-1](*arguments, **named)
    return id(kernel), device, tuple(specialisation), str(rest)


@contextmanager
def compiling_for(arch: Arch) -> Iterator[list[Binary]]:
    """As `compiling_ahead`, for ops on CPU tensors and a chip that need not be present."""
    with targeting(arch), compiling_ahead() as binaries:
        yield binaries


@contextmanager
def targeting(arch: Arch) -> Iterator[None]:
    """Make ops on CPU tensors plan for `arch`, and Triton compile for it. The caller must divert the launches."""
    if INTERPRETING:
        raise DeviceError("kernels cannot be compiled while TRITON_INTERPRET is set: unset it")
    drivers = triton.runtime.driver
    before, drivers._active = drivers._active, _AbsentCard(arch)
    try:
        with cpu_as(arch):
            yield
    finally:
        drivers._active = before


@contextmanager
def watching_compiles() -> Iterator[list[str]]:
    """List each kernel that is compiled, or read from Triton's disk cache, within the block."""
    names: list[str] = []
    knobs = triton.knobs.runtime
    before, knobs.jit_post_compile_hook = knobs.jit_post_compile_hook, lambda **event: names.append(event["repr"])
    try:
        yield names
    finally:
        knobs.jit_post_compile_hook = before


class _AbsentCard:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: Arch) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        if self.arch.is_amd:
            return GPUTarget("hip", self.arch.name, self.arch.wave)
        return GPUTarget("cuda", self.arch.capability, self.arch.wave)

    def get_current_device(self) -> str:
        return self.arch.name  # Triton keeps one cache of binaries for each value

    def get_current_stream(self, device: str | None = None) -> int:
        return 0
