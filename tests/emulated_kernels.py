"""Runs plain Triton kernels with exactly known answers as emulated code: python tests/emulated_kernels.py [CHIP...]

It prints, as JSON, whether each was right. With no chip it takes all that the installed Triton compiles for.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
import triton.language as tl

from truetile.arch import CHIPS, lookup
from truetile.emulator import EmulationError, emulating
from truetile.emulator.dispatch import dispatch
from truetile.emulator.target import target_of
from truetile.errors import DeviceError
from truetile.ops.case import Draw
from truetile.planning import Plan
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.packets import sending_packets

CPU = torch.device("cpu")


@triton.jit
def arithmetic(inputs, outputs, count, offset):
    x, y = inputs
    quotients, rounded, remainders = outputs
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    a, b = tl.load(x + index, index < count), tl.load(y + index, index < count)
    tl.store(quotients + index, tl.div_rn(a, b), index < count)
    tl.store(rounded + index, (a * b + a).to(tl.bfloat16), index < count)
    tl.store(remainders + index, (a.to(tl.int32, bitcast=True) + offset) % count, index < count)


@triton.jit
def running_sums(x, sums, total):
    index = tl.program_id(0) * 512 + tl.arange(0, 512)
    values = tl.load(x + index)
    tl.store(sums + index, tl.cumsum(values))
    tl.atomic_add(total, tl.max(values) + tl.num_programs(0))


@triton.jit
def product(a, b, out, depth, DESCRIBED: tl.constexpr):
    rows, step = tl.arange(0, 32), tl.arange(0, 32)
    first, total = tl.program_id(0) * 32, tl.zeros((32, 32), tl.float32)
    if DESCRIBED:
        tiles = tl.make_tensor_descriptor(b, [depth, 32], [32, 1], [32, 32])
    for start in range(0, depth, 32):
        inside = start + step < depth
        left = tl.load(a + (first + rows[:, None]) * depth + start + step, inside[None, :], 0.0)
        if DESCRIBED:
            right = tiles.load([start, 0])
        else:
            right = tl.load(b + (start + step[:, None]) * 32 + rows, inside[:, None], 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + (first + rows[:, None]) * 32 + rows, total)


def start(kernel, programs, *arguments):
    launch(kernel, programs, CPU, arch_of(CPU), Plan(warps=4, stages=2), *arguments)


def arithmetic_is_exact(room=1001):
    x, y = Draw(CPU).normal(2, 1001, dtype=torch.float32)
    outputs = tuple(torch.zeros(room, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64))
    start(arithmetic, 4, (x, y), outputs, 1001, 2**40)
    exact = x / y, (x * y + x).bfloat16(), (x.view(torch.int32).long() + 2**40) % 1001
    return all(map(torch.equal, outputs, exact))


def sums_are_exact():
    x = Draw(CPU).integers(2**20, 3, 512) - 2**19
    sums, total = torch.zeros_like(x), torch.zeros(1, dtype=torch.int32)
    start(running_sums, 3, x, sums, total)
    return torch.equal(sums, x.cumsum(1)) and total.item() == (x.amax(1) + 3).sum().item()


def product_is_exact():
    """Small integers, whose sums are exact in any order."""
    draw, out = Draw(CPU), torch.zeros(64, 32)
    a, b = ((draw.integers(31, *shape) - 15).bfloat16() for shape in ((64, 80), (80, 32)))
    start(product, 2, a, b, out, 80, arch_of(CPU).copy_engine)
    return torch.equal(out, a.float() @ b.float())


def overrun_is_stopped():
    try:
        arithmetic_is_exact(room=1000)
    except EmulationError as error:
        return bool(re.search(r"from emulated_kernels.py:\d+ writes \d bytes outside", str(error)))
    return False


def shows_without(arch, pattern):
    """Whether the product goes wrong once the lines that match are cut from its code."""

    def run(packet):
        cut = replace(packet, assembly=re.sub(rf"\t({pattern}).*\n", "", packet.assembly))
        dispatch(cut, arch, target_of(arch), in_step=False)

    with sending_packets(arch, run):
        return not product_is_exact()


def findings(arch):
    with emulating(arch):
        tests = (arithmetic_is_exact, sums_are_exact, product_is_exact, overrun_is_stopped)
        found = {test.__name__: test() for test in tests}
    with emulating(arch, in_step=True):
        found["exact_in_step"] = sums_are_exact() and product_is_exact()
    found["cut_barriers_show"] = shows_without(arch, "s_barrier")
    if arch.copy_engine:
        found["cut_tensor_loads_show"] = shows_without(arch, "tensor_load_to_lds")
    return found


def compiles_for(arch):
    try:
        with emulating(arch):
            return bool(arch_of(CPU))
    except DeviceError:
        return False


if __name__ == "__main__":
    chips = [lookup(name) for name in sys.argv[1:]] or [arch for arch in CHIPS.values() if arch.is_amd]
    print(json.dumps({arch.name: findings(arch) for arch in chips if sys.argv[1:] or compiles_for(arch)}))
