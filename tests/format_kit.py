"""The smallest matmul over a decoder, with any tile. As a script it reports how that compiles for a chip."""

import json
import re
import sys

import torch
import triton
import triton.language as tl

from truetile.arch import lookup
from truetile.formats.synthetic import random_weight
from truetile.planning import Plan
from truetile.runtime.compiling import compiling_for
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs


@triton.jit(do_not_specialize=["first", "columns"])
def one_tile(x, weight, out, first, columns, depth, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, DECODER: tl.constexpr):
    await_inputs()
    rows, total = tl.arange(0, 16), tl.zeros((COLUMNS, 16), tl.float32)
    for start in range(0, depth, DEPTH):
        across = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + rows[:, None] * depth + across, across < depth, 0.0)
        weights = DECODER.tile(weight, first.to(tl.int64), columns, start, depth, COLUMNS, DEPTH, True, DECODER)
        total = tl.dot(weights, inputs.T, total, input_precision="ieee")
    tl.store(out + tl.arange(0, COLUMNS)[:, None] * 16 + rows[None, :], total)


def product(x, weight, columns, depth, first=0, end=None):
    """x[16, K] times the `columns` rows of `weight` from `first` on, as float32 [columns, 16], in steps of `depth`."""
    out = torch.empty(columns, 16, device=x.device)
    arguments = (x, weight.stored, out, first, end or weight.shape[0], weight.shape[1], columns, depth, weight.decoder)
    launch(one_tile, 1, x.device, arch_of(x.device), Plan(warps=columns // 16, stages=2), *arguments)
    return out


def describe(chip, name, columns, depth):
    weight = random_weight(name, 16, 512, torch.bfloat16, torch.device("cpu"))
    with compiling_for(lookup(chip)) as binaries:
        product(torch.zeros(16, 512, dtype=torch.bfloat16), weight, int(columns), int(depth))
    graph, assembly = binaries[0].compiled.asm["ttgir"], binaries[0].assembly
    return {
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", graph))),
        "wide_loads": bool(re.search(r"async_copy_global_to_local.*contiguity = 4 .*ptr<i32>", graph)),
        "exchanges": bool(re.search(r"shfl\.|st\.shared|stmatrix", assembly[: assembly.rindex("mma")])),
        "narrow": "fma.rn.bf16x2" in assembly,
    }


if __name__ == "__main__":
    print(json.dumps({case: describe(*case.split()) for case in sys.argv[1:]}))
