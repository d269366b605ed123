"""What this machine has, and what truetile will do with it."""

import importlib
import importlib.util
import os
import platform
from dataclasses import dataclass
from importlib import metadata

import truetile
from truetile.errors import TruetileError

_DRIVERS = {"/dev/kfd": ("an AMD", "ROCm"), "/dev/nvidiactl": ("an NVIDIA", "CUDA")}
_TRITON_DISTRIBUTIONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    fatal: bool = False  # `generate` would fail on its default device

    def __str__(self) -> str:
        return f"{self.subject:<12}{' '.join(self.text.split())}"


def examine() -> list[Finding]:
    """Look at the installation. A part that is missing or broken is a finding, not an error."""
    findings = [Finding("truetile", f"{truetile.__version__} on Python {platform.python_version()}")]
    try:
        import torch
    except (ImportError, OSError) as error:
        return [*findings, Finding("torch", f"cannot be imported ({error}): reinstall it", fatal=True)]
    from truetile.runtime.device import c_compiler

    hip, cuda = torch.version.hip, torch.version.cuda
    build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU only"
    try:
        gpus = _gpu_count()
    except RuntimeError as error:
        return [*findings, Finding("GPU", f"torch, built for {build}, cannot start it: {error}", fatal=True)]
    return [
        *findings,
        Finding("torch", f"{torch.__version__}, built for {build}"),
        Finding("Triton", _triton()),
        Finding("C compiler", c_compiler() or "none found (Triton needs one on a GPU)"),
        *([Finding(f"GPU {index}", _gpu(index)) for index in range(gpus)] or [Finding("GPU", _why_no_gpu())]),
        _verdict(has_gpu=gpus > 0),
    ]


def _gpu_count() -> int:
    import torch

    if not torch.cuda.is_available():
        return 0
    torch.cuda.init()  # until then, ROCm's torch counts what its management library lists and not what HIP can use
    return torch.cuda.device_count()


def _triton() -> str:
    if importlib.util.find_spec("triton") is None:
        return "not installed (the PyTorch references do not need it)"
    try:
        version = importlib.import_module("triton").__version__
    except (ImportError, OSError) as error:
        version = f"cannot be imported ({error})"
    owners = [name for name in _TRITON_DISTRIBUTIONS if any(metadata.distributions(name=name))]
    if len(owners) < 2:
        return version
    return f"{version}; {' and '.join(owners)} overwrite each other's files: uninstall both, then reinstall torch"


def _gpu(index: int) -> str:
    import torch

    from truetile.runtime.device import chip_of

    try:
        card, chip = torch.cuda.get_device_properties(index), chip_of(index)
    except (TruetileError, RuntimeError) as error:
        return str(error)
    found = f"{card.name}: {chip.name}, {chip.compute_units} compute units, {card.total_memory / 2**30:.0f} GiB"
    if card.is_integrated:
        found += " shared with the host"
    if chip.is_amd and os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
        found += ", as HSA_OVERRIDE_GFX_VERSION makes it appear"
    return found if chip.known else f"{found} (not in the chip table: planned as a modest {chip.family} chip)"


def _why_no_gpu() -> str:
    for node, (maker, build) in _DRIVERS.items():
        if os.path.exists(node):
            return (
                f"none that torch can use, yet {maker} driver is loaded: it takes a {build} torch and access to {node}"
            )
    return "none found"


def _verdict(has_gpu: bool) -> Finding:
    import torch

    from truetile.runtime.device import INTERPRETING, arch_of

    try:
        arch = arch_of(torch.device("cuda:0" if has_gpu and not INTERPRETING else "cpu"))
    except (TruetileError, RuntimeError, ImportError, OSError) as error:
        return Finding("will run", f"no kernel: {error}", fatal=True)
    if arch is None:
        return Finding("will run", "the PyTorch references, on the CPU")
    if INTERPRETING:
        return Finding("will run", "the kernels in Triton's interpreter, slowly, because TRITON_INTERPRET is set")
    return Finding("will run", f"the kernels, compiled for {arch.name}, on GPU 0")
