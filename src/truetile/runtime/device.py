"""Where a tensor's ops run: on a GPU, in Triton's interpreter, or as the PyTorch references."""

import importlib.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache

import torch

from truetile.arch import Arch, Family, as_compiled_by, lookup
from truetile.errors import DeviceError, UnsupportedError

OLDEST_TRITON = (3, 6)

# Triton reads this variable as each kernel is defined, so it holds for the whole process.
INTERPRETING = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

# The interpreter runs one program at a time, so it plans for a small chip.
cpu_arch: ContextVar[Arch | None] = ContextVar("cpu_arch", default=lookup("sm_90", 4) if INTERPRETING else None)


def arch_of(device: torch.device) -> Arch | None:
    """The chip to plan for, or None where the PyTorch references run."""
    if device.type == "cuda":  # ROCm's torch calls its GPUs this too
        return _gpu_arch(torch.cuda.current_device() if device.index is None else device.index)
    if device.type == "cpu":
        arch = cpu_arch.get()
        return arch and _as_triton_sees(arch)
    raise UnsupportedError(f"device {device} is not supported: use an AMD or NVIDIA GPU ('cuda') or the CPU")


@contextmanager
def cpu_as(arch: Arch | None) -> Iterator[None]:
    """Plan CPU tensors as if on `arch`, for the interpreter or an offline compile. None selects the references."""
    token = cpu_arch.set(arch)
    try:
        yield
    finally:
        cpu_arch.reset(token)


@cache
def triton_version() -> tuple[int, int] | None:
    """The installed Triton's major and minor version, whichever distribution brought it."""
    if importlib.util.find_spec("triton") is None:
        return None
    major, minor = importlib.import_module("triton").__version__.split(".")[:2]
    return int(major), int(minor)


def c_compiler() -> str | None:
    """The compiler that Triton builds its launchers with."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def chip_of(index: int) -> Arch:
    """The row for one of this machine's GPUs."""
    card = torch.cuda.get_device_properties(index)
    if torch.version.hip is None:
        return lookup(f"sm_{card.major}{card.minor}", card.multi_processor_count)
    # On RDNA, HIP counts workgroup processors, which are pairs of compute units, unless that mode is turned off.
    is_rdna = lookup(card.gcnArchName).family in (Family.RDNA2, Family.RDNA)
    paired = is_rdna and os.environ.get("GPU_ENABLE_WGP_MODE") not in ("0", "false")
    return lookup(card.gcnArchName, card.multi_processor_count * (2 if paired else 1))


def free_gpu_bytes(device: torch.device) -> int:
    """What this process could still allocate. On an APU, HIP may report more free memory than its total."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return min(free, total - torch.cuda.memory_reserved(device))


def shares_host_memory(device: torch.device) -> bool:
    """Whether memory that the device takes may be lost to every other program, as on Strix Halo."""
    return device.type != "cuda" or bool(torch.cuda.get_device_properties(device).is_integrated)


@cache
def _gpu_arch(index: int) -> Arch:
    if not INTERPRETING and c_compiler() is None:
        raise DeviceError("Triton needs a C compiler and none was found: install gcc, or set CC")
    return _as_triton_sees(chip_of(index))


@cache
def _as_triton_sees(arch: Arch) -> Arch:
    """Take away what the installed Triton, or its interpreter, cannot express on this chip."""
    version = triton_version()
    if version is None or version < OLDEST_TRITON:
        found = "none is installed" if version is None else "found {}.{}".format(*version)
        raise DeviceError(
            f"the kernels need Triton 3.6 or later, and {found}: "
            "install a GPU build of torch 2.10 or later, or on a CPU machine truetile's [triton] extra"
        )
    arch = as_compiled_by(arch, version)
    return replace(arch, gluon=False) if INTERPRETING else arch
