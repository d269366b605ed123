"""Kernels that each break one rule, and one that breaks none. Run as a script, it prints the faults found in them."""

import json

import torch
import triton
import triton.language as tl

from truetile.arch import lookup
from truetile.ops.case import Case, Trial
from truetile.planning import Plan
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs
from truetile.tools.offline import compile_cases


@triton.jit
def sound(x):
    await_inputs()
    pointers = x + tl.arange(0, 256)
    tl.store(pointers, tl.load(pointers).to(tl.float32) * tl.load(pointers + 256).to(tl.float32))


@triton.jit
def oversize(x):
    await_inputs()
    offsets = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for step in tl.range(0, 64, num_stages=5):
        total = tl.dot(tl.load(x + step * 32768 + offsets), tl.load(x + step * 32768 + 16384 + offsets), total)
    tl.store(x + offsets, total)


@triton.jit
def multiplies_in_bf16(x):
    await_inputs()
    pointers = x + tl.arange(0, 256)
    tl.store(pointers, tl.load(pointers) * tl.load(pointers + 256))


@triton.jit
def loads_early(x):
    value = tl.load(x)
    await_inputs()
    tl.store(x + 1, value)


@triton.jit
def waits_on_one_path(x):
    if tl.program_id(0) == 0:
        await_inputs()
    tl.store(x, 1.0)


def case_of(kernel):
    def build(device):
        x = torch.empty(1, dtype=torch.bfloat16)
        return Trial(lambda: launch(kernel, 1, device, arch_of(device), Plan(warps=8), x), list, 0)

    return Case(kernel.fn.__name__, build)


if __name__ == "__main__":
    planted = {
        "sm_90": [sound, oversize, loads_early, waits_on_one_path],
        "gfx942": [sound, oversize],
        "gfx1151": [sound, multiplies_in_bf16],
    }
    reports = [
        report
        for chip, kernels in planted.items()
        for report in compile_cases({case.name: case for case in map(case_of, kernels)}, lookup(chip))
    ]
    print(json.dumps({f"{report.arch}/{report.kernel}": " ".join(report.faults) for report in reports}))
