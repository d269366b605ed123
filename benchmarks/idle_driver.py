"""A CUDA driver that runs nothing, so that all of Triton's own launch path runs on a machine with no GPU.

Triton binds the arguments, compiles for sm_90 and packs each launch as it would for a card. CPU tensors stand for the
card's, and outputs are never written. It needs a C compiler, and is for a process of its own.
"""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia import driver as nvidia

from truetile.arch import lookup
from truetile.runtime.device import c_compiler, cpu_as

_ANSWERS = """
#include <string.h>
#include "cuda.h"
void (*on_launch)(const CUlaunchConfig *, CUfunction, void **);
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = (CUmodule)image; return 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) { *value = 232448; return 0; }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) { *value = 1024; return 0; }
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    *(CUdeviceptr *)value = address;
    return 0;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
    const cuuint64_t *strides, const cuuint32_t *box, const cuuint32_t *steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill
) {
    memset(map, 0, sizeof *map);
    memcpy(map->opaque, &address, 8);
    memcpy(map->opaque + 1, sizes, 8 * rank);
    memcpy(map->opaque + 6, strides, 8 * (rank - 1));
    memcpy(map->opaque + 11, box, 4 * rank);
    return 0;
}
"""
_ON_LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p))


class Launch(NamedTuple):
    """What the driver is handed."""

    function: int
    sizes: tuple[int, ...]  # the grid, the block, and the bytes of shared memory
    stream: int
    parameters: list[bytes]


class IdleDriver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.stream = 0
        self._hook = ctypes.c_void_p.in_dll(library, "on_launch")
        self._widths: dict[int, list[int]] = {}
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_widths)

    def _note_widths(self, module: int, function: int, name: str, files: dict[str, str], digest: str) -> None:
        """The bytes of each of a kernel's parameters, from its PTX."""
        entry = Path(files[f"{name}.ptx"]).read_text().partition(".entry")[2].partition(")")[0]
        found = re.findall(r"\.param.*? \.[bsuf](\d+) .*?(?:\[(\d+)\])?,?$", entry, re.MULTILINE)
        self._widths[function] = [int(bits) // 8 * int(count or 1) for bits, count in found]

    @contextmanager
    def listening(self) -> Iterator[list[Launch]]:
        launches = []

        def note(config: int, function: int, parameters: Any) -> None:
            sizes = tuple((ctypes.c_uint * 7).from_address(config))
            values = [ctypes.string_at(parameters[index], width) for index, width in enumerate(self._widths[function])]
            launches.append(Launch(function, sizes, ctypes.c_uint64.from_address(config + 32).value, values))

        callback = _ON_LAUNCH(note)
        self._hook.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            self._hook.value = None


def _build(folder: Path) -> ctypes.CDLL:
    """Every function of the header that has no answer above succeeds and does nothing."""
    headers = Path(nvidia.include_dirs[0])
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (headers / "cuda.h").read_text())))
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    (folder / "answers.c").write_text(_ANSWERS)
    options = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([c_compiler() or "cc", *options, "answers.c", "rest.c"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libcuda.so.1"))  # once loaded, it is what that name finds


@contextmanager
def idle_driver() -> Iterator[IdleDriver]:
    with tempfile.TemporaryDirectory() as folder, cpu_as(lookup("sm_90")):
        idle = IdleDriver(_build(Path(folder)))
        triton.knobs.nvidia.libcuda_path = folder
        card = nvidia.CudaDriver()
        card.get_current_device, card.get_device_capability = lambda: 0, lambda device: (9, 0)
        card.get_current_stream = lambda device: idle.stream
        triton.runtime.driver.set_active(card)
        yield idle
