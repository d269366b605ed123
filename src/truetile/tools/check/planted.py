"""Kernels with faults planted in them. With a FAULT of "" each is sound."""

import triton
import triton.language as tl

from truetile.runtime.primitives import await_inputs

WIDTH = tl.constexpr(64)
PITCH = tl.constexpr(80)  # so a stray access next to a row stays within memory that the control owns


@triton.jit(do_not_specialize=["rows", "run"])
def doubles(x: tl.tensor, out: tl.tensor, rows: int, run: int, FAULT: tl.constexpr, PLAN: tl.constexpr) -> None:
    """A program doubles one row. `run` counts the launches."""
    if FAULT != "early load":
        await_inputs()
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * PITCH + columns
    result = tl.load(x + offsets) * 2.0
    if FAULT == "early load":
        await_inputs()
    if FAULT == "wrong value":
        result = tl.where(columns == WIDTH - 1, result * 1.001, result)
    if FAULT == "read of padding":
        result += tl.load(x + offsets + 1) * 0.0
    # These three move only the last bits, which gate 1 allows.
    if FAULT == "plan":
        result *= 1.0 + PLAN.warps * 1.1920929e-07
    if FAULT == "batch":
        result *= 1.0 + rows * 1.1920929e-07
    if FAULT == "repeat":
        result *= 1.0 + run * 1.1920929e-07
    tl.store(out + offsets, result, columns < (WIDTH - 1 if FAULT == "unwritten element" else WIDTH))
    if FAULT == "overrun":
        tl.store(out + offsets + 1, result, columns == WIDTH - 1)
    if FAULT == "write to an input":
        tl.store(x + offsets, result)


@triton.jit
def gathers(x: tl.tensor, SIZE: tl.constexpr) -> None:
    """The gather passes all SIZE elements through shared memory."""
    await_inputs()
    some = tl.arange(0, 512)
    tl.store(x + some, tl.gather(tl.load(x + tl.arange(0, SIZE)), tl.load(x + some).to(tl.int32), 0))


@triton.jit
def accumulates(x: tl.tensor, steps: int, SIZE: tl.constexpr) -> None:
    """It keeps SIZE totals from step to step."""
    await_inputs()
    totals = tl.load(x + tl.arange(0, SIZE))
    for step in range(steps):
        totals = tl.fma(totals, tl.load(x + step), totals)
    tl.store(x + tl.arange(0, SIZE), totals)


@triton.jit
def squares(x: tl.tensor, step: int, FAULT: tl.constexpr) -> None:
    """It squares each of 512 elements that lie `step` apart."""
    await_inputs()
    pointers = x + tl.arange(0, 512) * step
    values = tl.load(pointers)
    if FAULT == "bf16 multiply":  # written out, since only some versions of Triton pick this instruction
        values = tl.inline_asm_elementwise("v_dot2_bf16_bf16 $0, $1, $1, 0", "=v,v", [values], tl.bfloat16, True, 2)
    tl.store(pointers, values.to(tl.float32) * values.to(tl.float32))


@triton.jit
def multiplies(x: tl.tensor, out: tl.tensor, FAULT: tl.constexpr) -> None:
    """It squares a matrix."""
    await_inputs()
    offsets = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tile = tl.load(x + offsets).to(tl.float16)
    tl.store(out + offsets, tl.dot(tile, tile, out_dtype=tl.float16 if FAULT == "fp16 total" else tl.float32))
