"""RMSNorm: accuracy at any width, bits that depend on the row alone, and refusals."""

import random

import pytest
import torch

from truetile import add_rms_norm, rms_norm
from truetile.arch import CHIPS
from truetile.errors import InputError
from truetile.ops.case import TOLERANCE, Draw, relative_error, same_bits
from truetile.ops.norm import plan


def exact(x, weight, eps=1e-6):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


@pytest.mark.parametrize("width", [1, 3, 576, 16384, 16385, 32768])
def test_any_width(width, anywhere, poisoned):
    draw = Draw(anywhere)
    x, weight = draw.normal(2, width, dtype=torch.float32), draw.normal(width, dtype=torch.float32)
    assert relative_error(rms_norm(x, weight, 0.25), exact(x, weight, 0.25)) <= TOLERANCE[torch.float32]


def test_squares_beyond_fp16_do_not_overflow(anywhere):
    x, weight = torch.full((1, 256), 4096.0, device=anywhere).half(), torch.ones(256, device=anywhere)
    assert (rms_norm(x, weight) == 1).all()


def test_a_product_is_rounded_to_nearest(anywhere):
    x = torch.ones(1, 64, dtype=torch.bfloat16, device=anywhere)
    assert (rms_norm(x, torch.full((64,), 1.75 * 1.0078125, device=anywhere), 0) == 1.765625).all()


def test_the_sum_is_rounded_before_it_is_normalised(anywhere, poisoned):
    draw = Draw(anywhere)
    x, residual = draw.normal(2, 3, 5, 200, dtype=torch.bfloat16)
    weight = draw.normal(200, dtype=torch.bfloat16)
    normed, total = add_rms_norm(x, residual, weight)
    assert same_bits(total, x + residual)
    assert same_bits(normed, rms_norm(x + residual, weight))


def test_a_row_depends_on_no_other_row_and_no_stride(device):
    draw = Draw(device)
    x, weight = draw.normal(19, 96, dtype=torch.float32), draw.normal(96, dtype=torch.float32)
    whole = rms_norm(x, weight)
    assert same_bits(rms_norm(x[7], weight), whole[7])
    assert same_bits(rms_norm(x.T.contiguous().T, weight.repeat_interleave(2)[::2]), whole)
    padded = torch.full((20, 131), torch.nan, device=device)
    padded[1:, 1:97] = x
    assert same_bits(rms_norm(padded[:, 1:97], weight)[1:], whole)


def test_out_may_be_any_view_or_x_itself(anywhere):
    draw = Draw(anywhere)
    x, weight = draw.normal(3, 2, 40, dtype=torch.float32), draw.normal(40, dtype=torch.float32)
    expected = rms_norm(x, weight)
    for index in (slice(None), 1):
        buffer = torch.zeros(3, 3, 50, device=anywhere)
        out = buffer[:, :2, :40][index]
        assert rms_norm(x[index], weight, out=out) is out
        assert same_bits(out, expected[index])
        assert buffer.count_nonzero() == out.numel()
    assert same_bits(rms_norm(x, weight, out=x), expected)


def test_offsets_are_64_bit(device):
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=device).as_strided((3, 64), (2**30, 1)).fill_(2)
    rms_norm(x, torch.ones(64, device=device), out=x)
    assert (x == 1).all()


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 8)])
def test_empty_inputs(shape, anywhere):
    x, weight = torch.ones(shape, device=anywhere), torch.ones(shape[-1], device=anywhere)
    assert [result.shape for result in (rms_norm(x, weight), *add_rms_norm(x, x, weight))] == [shape] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rms_norm(x, x[0, :4]), r"weight must have shape \(8\)"),
        (lambda x: rms_norm(x.int(), x[0]), "x must be float16"),
        (lambda x: rms_norm(x[0, 0], x[0]), "is a scalar"),
        (lambda x: rms_norm(x, x[0], -1.0), "eps"),
        (lambda x: rms_norm(x, x[0], out=x.half()), "out must be float32"),
        (lambda x: rms_norm(x, x[0], out=torch.ones(8).expand(3, 8)), "expanded"),
        (lambda x: rms_norm(x[:2], torch.ones(8), out=x[1:]), "out lies within the memory of x"),
        (lambda x: add_rms_norm(x, x[:1], x[0]), "residual must have shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(3, 8))


@pytest.mark.parametrize("arch", CHIPS.values(), ids=CHIPS)
def test_plans_are_legal(arch):
    draw = random.Random(0)
    for _ in range(200):
        problem = plan.Problem(draw.randint(1, 2 ** draw.randint(1, 17)))
        candidates = plan.candidates(problem, arch)
        assert plan.rule(problem, arch) in candidates
        for candidate in candidates:
            assert candidate.rows.bit_count() == candidate.warps.bit_count() == 1
            assert candidate.warps * arch.wave <= min(1024, candidate.rows * problem.columns)
