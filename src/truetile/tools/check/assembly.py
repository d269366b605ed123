"""Gate 4: what a compiled kernel uses, and whether it is fit for its chip."""

import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton

from truetile.arch import Arch, Family
from truetile.runtime.compiling import Binary
from truetile.tools.check.barriers import abandons_barrier
from truetile.tools.check.loops import spills_in_main_loop
from truetile.tools.check.waits import leaves_operands_in_flight, waits_first

_MATRIX = re.compile(r"\bv_(?:mfma|wmma)_\w+|\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S+")
_MMA_SYNC = r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.b?f16\.b?f16\.f32"
# The instructions that the numerics count on: fp32 totals, and operands at their full precision.
_EXPECTED = {
    Family.CDNA: r"v_mfma_f32_16x16x\d+_?(b?f16|f32)(_1k)?",
    Family.RDNA: r"v_wmma_f32_16x16x16_b?f16",
    Family.GFX125: r"v_wmma_f32_16x16x\d+_(b?f16|f32)",
    Family.AMPERE: _MMA_SYNC,
    Family.HOPPER: rf"{_MMA_SYNC}|wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.b?f16\.b?f16",
    Family.BLACKWELL: rf"{_MMA_SYNC}|tcgen05\.mma\.cta_group::1\.kind::f16",
}
_PRODUCT = re.compile(r"(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) .*")

_LOAD = re.compile(r"\b(?:(?:global|buffer|tensor)_load_\w+(?!.*Reload)|ld\.global\S*|cp\.async\S*shared\S*global)")
_NARROW_LOAD = re.compile(r"_(?:[us]byte|[us]?short|[iub]8|[iub]16)(?:_|$)|^(?!.*\.v\d).*\.[bus](?:8|16)$")
_VECTOR_ELEMENTS = 8  # fewer single loads than this, such as a bias's, are no tile


@dataclass(frozen=True)
class Usage:
    """What each thread takes."""

    registers: int
    spilled_bytes: int


def usage(binary: Binary, arch: Arch) -> Usage:
    if arch.is_amd:
        text, fields = binary.assembly, (r"\.vgpr_count:\s*(\d+)", r"\.private_segment_fixed_size:\s*(\d+)")
    else:
        text, fields = _read_cubin(binary, "cuobjdump", "-res-usage"), (r"REG:(\d+)", r"STACK:(\d+)")
    return Usage(*(int(re.findall(field, text)[0]) for field in fields))


def faults(binary: Binary, arch: Arch) -> Iterator[str]:
    """Each reason why the kernel would fail to launch on `arch`, or compute wrongly there."""
    if binary.shared_bytes > arch.shared_bytes:
        yield f"needs {binary.shared_bytes} bytes of shared memory, and {arch.name} has {arch.shared_bytes}"
    if "v_dot2_bf16_bf16" in binary.assembly:
        yield "multiplies in bf16 with v_dot2_bf16_bf16, which truncates: widen to fp32 first"
    if getattr(binary.compiled.metadata, "launch_pdl", False) and not waits_first(binary.assembly):
        yield "can touch global memory before griddepcontrol.wait: call await_inputs() first"
    if arch.family is Family.HOPPER and leaves_operands_in_flight(binary.assembly):
        yield "repeats a loop while a wgmma still reads its registers: wait for it within the step"
    if not arch.is_amd and abandons_barrier(binary.compiled.asm["ttgir"]):
        yield "leaves an mbarrier in memory that may be reused: invalidate it, or make it only if it is used"
    if expected := _EXPECTED.get(arch.family):
        used = sorted(set(_MATRIX.findall(binary.assembly)))
        yield from (f"uses the unexpected matrix instruction {one}" for one in used if not re.fullmatch(expected, one))
        if not used and any(re.search(r"xb?f16\b", product) for product in _products(binary)):
            yield "multiplies 16-bit tiles with no matrix instruction"


def delays(binary: Binary, arch: Arch, used: Usage, aligned: bool) -> Iterator[str]:
    """Each reason why the kernel is too slow to be a default."""
    if used.spilled_bytes:
        code = binary.assembly if arch.is_amd else _read_cubin(binary, "nvdisasm", "--print-code")
        if spills := spills_in_main_loop(code):
            yield f"spills in its main loop: {spills} loads and stores a step"
    loads = _LOAD.findall(binary.assembly)
    narrow = sum(bool(_NARROW_LOAD.search(load)) for load in loads)
    if aligned and narrow >= max(_VECTOR_ELEMENTS, len(loads) - narrow):
        yield f"lacks vector loads: {narrow} of its {len(loads)} loads move one or two bytes"


def disagreements(binaries: Sequence[Binary], arch: Arch) -> Iterator[str]:
    """The products of one case must sum in one order, whichever plan or batch they come from."""
    orders = sorted({_order_of_sums(binary, arch) for binary in binaries if _products(binary)})
    if len(orders) > 1:
        yield f"plans differ in their matrix instruction or operand packing: {' against '.join(orders)}"


def _order_of_sums(binary: Binary, arch: Arch) -> str:
    """The matrix instructions, and how many adjacent elements of the depth a lane gives each."""
    names = _MATRIX.findall(binary.assembly)
    widths = {width for product in _products(binary) for width in re.findall(r"kWidth = (\d+)", product)}
    if not arch.is_amd:
        # wgmma has been measured to give mma.sync's bits. An operand in shared memory is in the order of width 2.
        names, widths = ["tcgen05" if "tcgen05" in name else "mma" for name in names], widths or {"2"}
    return f"{'+'.join(sorted(set(names)))} packed by {'+'.join(sorted(widths))}" if names else "FMA"


def _products(binary: Binary) -> list[str]:
    return _PRODUCT.findall(binary.compiled.asm["ttgir"])


def _read_cubin(binary: Binary, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.compiled.asm["cubin"])
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
