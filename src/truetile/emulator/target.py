"""What the emulator must know of a chip's instruction set."""

from dataclasses import dataclass

from truetile.arch import CHIPS, Arch
from truetile.errors import TruetileError, UnsupportedError


class EmulationError(TruetileError):
    """Emulated code went astray, or holds something that the emulator does not model."""


@dataclass(frozen=True)
class Target:
    name: str
    generation: int  # 9 for CDNA, then 10, 11 and 12
    lanes: int


def target_of(arch: Arch) -> Target:
    if not (arch.is_amd and arch.known):
        names = ", ".join(name for name, chip in CHIPS.items() if chip.is_amd)
        raise UnsupportedError(f"{arch.name} cannot be emulated: choose one of {names}")
    return Target(arch.name, int(arch.name[3:-2]), arch.wave)
