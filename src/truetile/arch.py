"""Chips as data. A new chip is one row of `CHIPS`."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

from truetile.errors import DeviceError, UnsupportedError

KIB = 1024


class Family(StrEnum):
    """Chips that share a matrix instruction, and so share numerics."""

    CDNA = "cdna"
    RDNA2 = "rdna2"  # no matrix instruction
    RDNA = "rdna"  # RDNA 3, 3.5 and 4
    GFX125 = "gfx125"
    AMPERE = "ampere"  # every NVIDIA chip whose only matrix instruction is mma.sync
    HOPPER = "hopper"
    BLACKWELL = "blackwell"  # the data-centre parts, with tcgen05


@dataclass(frozen=True)
class Arch:
    """What a planner may know of a chip. A wrong count costs time, never correctness."""

    name: str
    family: Family
    compute_units: int
    wave: int
    shared_bytes: int  # LDS or shared memory that one program may use
    chiplets: int = 1
    copy_engine: bool = False  # tensor descriptors become TMA or TDM loads
    gluon: bool = False  # the hand-scheduled Hopper kernels can run
    stream_hint: str = ""  # how this Triton spells a non-temporal load here, if it can
    few_row_waves: int = 16  # that a matmul of few rows, which waits on memory, should give each compute unit
    known: bool = True  # false for a family's fallback row

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in sm_90, or 0 for an AMD chip."""
        return 0 if self.is_amd else int(self.name.removeprefix("sm_"))

    @property
    def is_rdna35(self) -> bool:
        return self.name.startswith("gfx115")


CHIPS = {
    chip.name: chip
    for chip in (
        Arch("gfx90a", Family.CDNA, 110, 64, 64 * KIB),
        Arch("gfx942", Family.CDNA, 304, 64, 64 * KIB, chiplets=8, stream_hint=".cg"),
        Arch("gfx950", Family.CDNA, 256, 64, 160 * KIB, chiplets=8, stream_hint=".cg"),
        Arch("gfx1030", Family.RDNA2, 80, 32, 64 * KIB),
        Arch("gfx1100", Family.RDNA, 96, 32, 64 * KIB, stream_hint=".cs"),
        Arch("gfx1151", Family.RDNA, 40, 32, 64 * KIB, stream_hint=".cs", few_row_waves=75),
        Arch("gfx1201", Family.RDNA, 64, 32, 64 * KIB, stream_hint=".cs"),
        Arch("gfx1250", Family.GFX125, 256, 32, 320 * KIB, chiplets=8, copy_engine=True, stream_hint=".cs"),
        Arch("sm_80", Family.AMPERE, 108, 32, 163 * KIB, stream_hint="evict_first"),
        Arch("sm_86", Family.AMPERE, 82, 32, 99 * KIB, stream_hint="evict_first"),
        Arch("sm_89", Family.AMPERE, 128, 32, 99 * KIB, stream_hint="evict_first"),
        Arch("sm_90", Family.HOPPER, 132, 32, 227 * KIB, copy_engine=True, gluon=True, stream_hint="evict_first"),
        Arch("sm_100", Family.BLACKWELL, 148, 32, 227 * KIB, copy_engine=True, stream_hint="evict_first"),
        Arch("sm_120", Family.AMPERE, 170, 32, 99 * KIB, copy_engine=True, stream_hint="evict_first"),
    )
}

# The target's name does not give the chiplet count. An MI300A, or a partition of a card, has fewer whole chiplets than
# its row. The MI308X has four smaller ones.
_CHIPLETS = {("gfx942", 80): 4}

# An unknown chip borrows the row of the most modest known member of its family. The first match wins.
_FALLBACKS = (
    (r"gfx9[0-9a-f]{2}", "gfx90a"),
    (r"gfx10[0-9a-f]{2}", "gfx1030"),
    (r"gfx115[0-9a-f]", "gfx1151"),
    (r"gfx11[0-9a-f]{2}", "gfx1100"),
    (r"gfx125[0-9a-f]", "gfx1250"),
    (r"gfx1[2-9][0-9a-f]{2}", "gfx1201"),
    (r"sm_1[01]\d", "sm_100"),
    (r"sm_([89]\d|1[2-9]\d)", "sm_86"),
)


def lookup(name: str, compute_units: int | None = None) -> Arch:
    """The row for a target such as `gfx1151` or `sm_90`, with the card's own count of compute units if given."""
    name = name.partition(":")[0]  # ROCm appends features, as in gfx942:sramecc+:xnack-
    chip = CHIPS.get(name) or _fallback(name)
    if compute_units is None:
        return chip
    whole, rest = divmod(compute_units * chip.chiplets, chip.compute_units)
    chiplets = _CHIPLETS.get((name, compute_units), chip.chiplets if rest else min(whole, chip.chiplets))
    return replace(chip, compute_units=compute_units, chiplets=chiplets)


def as_compiled_by(arch: Arch, version: tuple[int, int]) -> Arch:
    """Take away what that version of Triton cannot express on this chip, or refuse the pair."""
    if arch.family is Family.RDNA2 and version > (3, 8):
        raise DeviceError(f"Triton dropped {arch.name} after 3.8: install a torch that brings Triton 3.6 to 3.8")
    if arch.family is Family.GFX125 and version < (3, 8):
        raise DeviceError(f"{arch.name} needs Triton 3.8 or later: install a newer torch")
    if arch.stream_hint == ".cs" and version < (3, 9):
        arch = replace(arch, stream_hint="")
    return arch


def _fallback(name: str) -> Arch:
    for pattern, relative in _FALLBACKS:
        if re.fullmatch(pattern, name):
            return replace(CHIPS[relative], name=name, copy_engine=False, stream_hint="", known=False)
    raise UnsupportedError(f"chip {name!r} is not supported: use AMD gfx9 or later, NVIDIA sm_80 or later, or the CPU")
