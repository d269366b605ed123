"""The repaired interpreter computes as a GPU does. With a GPU, the same tests run on it."""

import pytest
import torch
import triton
import triton.language as tl

from truetile.ops.case import Draw, relative_error, same_bits
from truetile.planning import Plan
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs, halve_to


def run(kernel, out, *arguments, programs=1):
    launch(kernel, programs, out.device, arch_of(out.device), Plan(warps=4), out, *arguments)
    return out


@triton.jit
def elementwise(out, left, right, OPERATION: tl.constexpr, SIZE: tl.constexpr):
    await_inputs()
    offsets = tl.arange(0, SIZE)
    a, b = tl.load(left + offsets), tl.load(right + offsets)
    if OPERATION == "multiply":
        result = a.to(tl.float32) * b.to(tl.float32)
    elif OPERATION == "add":
        result = a + b
    elif OPERATION == "least":
        result = tl.where(a < b, a, b)
    elif OPERATION == "fma":
        result = tl.fma(a, a, b)
    elif OPERATION == "unfused":
        result = a * a + b
    elif OPERATION == "sort":
        result = tl.sort(a)
    else:
        result = a
    tl.store(out + offsets, result.to(out.dtype.element_ty))


def apply(operation, a, b, dtype=None):
    return run(elementwise, torch.empty_like(a, dtype=dtype), a, b, operation, len(a))


def test_a_bf16_product_is_rounded_and_not_truncated(device):
    a, b = torch.tensor([[1.75], [1.0078125]], dtype=torch.bfloat16, device=device)
    assert apply("multiply", a, b).item() == 1.765625


@pytest.mark.parametrize(
    ("operation", "exact"), [("multiply", torch.mul), ("add", torch.add), ("least", torch.minimum)]
)
def test_bf16_is_a_float(device, operation, exact):
    a, b = Draw(device).normal(2, 256, dtype=torch.bfloat16)
    assert same_bits(apply(operation, a, b), exact(a, b))


def test_narrowing_rounds_ties_to_even_and_keeps_what_is_not_finite(device):
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.inf, torch.nan], device=device)
    narrowed = apply("copy", values, values, torch.bfloat16).tolist()
    assert narrowed[:3] == [1, 1 + 2**-6, torch.inf] and narrowed[3] != narrowed[3]


def test_fp8_saturates(device):
    if device.type == "cuda" and arch_of(device).name != "sm_90":
        pytest.skip("not every GPU converts to this fp8")
    values = torch.tensor([1e4, -1e4, 0.3, 17], device=device)
    assert apply("copy", values, values, torch.float8_e4m3fn).float().tolist() == [448, -448, 0.3125, 16]


def test_only_a_written_fma_rounds_once(device):
    a, b = torch.tensor([[1 + 2**-12], [-1.0]], device=device)
    assert apply("fma", a, b).item() == 2**-11 + 2**-24
    assert apply("unfused", a, b).item() == 2**-11


def test_sort(device):
    values = Draw(device).integers(2**31 - 1, 64) - 2**30
    assert torch.equal(apply("sort", values, values), values.sort().values)


@triton.jit
def product(out, left, right, depth, ROWS: tl.constexpr, STEP: tl.constexpr):
    await_inputs()
    rows, columns, steps = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 16), tl.arange(0, STEP)
    total = tl.zeros((ROWS, 16), tl.float32)
    for start in range(0, depth, STEP):
        a = tl.load(left + rows[:, None] * depth + (start + steps)[None, :])
        total = tl.dot(a, tl.load(right + (start + steps)[:, None] * 16 + columns[None, :]), total)
    tl.store(out + rows[:, None] * 16 + columns[None, :], total)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dot_to_a_run_time_depth_has_the_same_bits_in_any_tile(device, dtype):
    draw = Draw(device)
    a, b = draw.normal(64, 256, dtype=dtype), draw.normal(256, 16, dtype=dtype)
    small, large = (
        run(product, torch.empty(64, 16, device=device), a, b, 256, rows, step, programs=64 // rows)
        for rows, step in ((16, 16), (64, 128))
    )
    assert relative_error(small, a.double() @ b.double()) < 2e-6
    assert same_bits(small, large)


@triton.jit
def row_sums(out, values):
    await_inputs()
    rows = tl.arange(0, 4)[:, None]
    tl.store(out + rows, halve_to(tl.load(values + rows * 256 + tl.arange(0, 256)[None, :]), 1))


def test_a_row_sum_adds_halves(device):
    values = Draw(device).normal(4, 256, dtype=torch.float32)
    sums = run(row_sums, torch.empty(4, 1, device=device), values)
    while values.shape[1] > 1:
        values = torch.add(*values.chunk(2, 1))
    assert same_bits(sums, values)
