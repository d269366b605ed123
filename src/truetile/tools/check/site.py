"""Where a run of `check` takes place."""

from dataclasses import dataclass

import torch

from truetile.arch import CHIPS, Arch
from truetile.errors import DeviceError, InputError
from truetile.runtime.device import INTERPRETING, arch_of, cpu_as


@dataclass(frozen=True)
class Site:
    arch: Arch
    device: torch.device
    executed_on: str  # "gpu", "emulator" or "none"


def site_for(chip: str | None) -> Site:
    """The GPU that is present, or else the named chip. Either must suit the installed Triton."""
    if INTERPRETING:
        raise DeviceError("check needs compiled kernels, and TRITON_INTERPRET is set: unset it")
    if chip is None:
        if not torch.cuda.is_available():
            raise DeviceError("no GPU was found: name a chip to compile for, such as --arch gfx1151")
        device, named, executed_on = torch.device("cuda", torch.cuda.current_device()), None, "gpu"
    elif (named := CHIPS.get(chip)) is None:
        raise InputError(f"--arch {chip!r} is not known: use one of {', '.join(CHIPS)}")
    else:
        device, executed_on = torch.device("cpu"), "emulator" if named.is_amd else "none"
    with cpu_as(named):
        arch = arch_of(device)
    assert arch is not None
    return Site(arch, device, executed_on)
