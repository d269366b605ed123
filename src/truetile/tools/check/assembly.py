"""What a compiled kernel uses, and whether it is fit for its chip."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

from truetile.arch import Arch
from truetile.runtime.compiling import Binary

# A prefetch into L2 is no access: it returns nothing, and L2 sees every later write.
_GLOBAL_ACCESS = re.compile(r"\b(?:ld|ldu|st|atom|red|cp|tensormap)\.(?!async\.bulk\.prefetch)\S*global\b")
_BRANCH = re.compile(r"\bbra(?:\.uni)?\s+([\w$]+)")
_LEAVES = re.compile(r"(?:bra|ret|exit)\b")  # with no predicate in front, the next line is not reached
# Specialised warps sleep on this barrier until the main ones hand them work, so they inherit the main ones' wait.
_HANDOVER = re.compile(r"barrier\.sync\s+1;")


@dataclass(frozen=True)
class Usage:
    """What each thread takes."""

    registers: int
    spilled_bytes: int


def usage(binary: Binary, arch: Arch) -> Usage:
    if arch.is_amd:
        text, fields = binary.assembly, (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(binary.compiled.asm["cubin"])
            file.flush()
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        fields = (r"REG:(\d+)", r"STACK:(\d+)")
    return Usage(*(int(re.findall(field, text)[0]) for field in fields))


def faults(binary: Binary, arch: Arch) -> list[str]:
    """Each reason why the kernel would fail to launch on `arch`, or compute wrongly there."""
    found = []
    if binary.shared_bytes > arch.shared_bytes:
        found.append(f"needs {binary.shared_bytes} bytes of shared memory, and {arch.name} has {arch.shared_bytes}")
    if arch.is_amd and "v_dot2_bf16_bf16" in binary.assembly:
        found.append("multiplies in bf16 with v_dot2_bf16_bf16, which truncates: widen to fp32 first")
    if getattr(binary.compiled.metadata, "launch_pdl", False) and not waits_first(binary.assembly):
        found.append("can touch global memory before griddepcontrol.wait: call await_inputs() first")
    return found


def waits_first(ptx: str) -> bool:
    """Whether the kernel waits for earlier ones, and no path from its entry touches global memory before that."""
    lines = [line.partition("//")[0].strip() for line in ptx[ptx.index(".entry") :].splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    waited, seen, ahead = False, set(), [0]
    while ahead:
        number = ahead.pop()
        if number in seen or number == len(lines):
            continue
        seen.add(number)
        line = lines[number]
        if _GLOBAL_ACCESS.search(line):
            return False
        if line.startswith("griddepcontrol.wait"):
            waited = True
        elif not _HANDOVER.match(line):
            ahead.extend(labels[target] for target in _BRANCH.findall(line))
            if not _LEAVES.match(line):
                ahead.append(number + 1)
    return waited
