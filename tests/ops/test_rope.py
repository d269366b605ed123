"""RoPE against complex multiplication in float64."""

import pytest
import torch

from truetile import Rope, rope
from truetile.errors import InputError, UnsupportedError
from truetile.ops.case import TOLERANCE, Draw, relative_error, same_bits


def exact(x, positions, spec):
    pairs = torch.arange(spec.rotary_size // 2, device=x.device)
    first, second = (2 * pairs, 2 * pairs + 1) if spec.interleaved else (pairs, pairs + len(pairs))
    angles = positions[:, None, None] * spec.base ** (-pairs.double() / len(pairs))
    x = x.double().clone()
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(
    ("head_size", "rotary_size", "interleaved", "from_table", "inplace", "dtype"),
    [
        (2, 2, False, False, True, torch.float32),
        (7, 6, True, True, False, torch.float32),
        (64, 64, True, True, True, torch.bfloat16),
        (80, 20, False, False, True, torch.float16),
        (96, 96, True, False, False, torch.float16),
        (256, 64, False, True, False, torch.bfloat16),
    ],
)
def test_layouts(head_size, rotary_size, interleaved, from_table, inplace, dtype, anywhere, poisoned):
    draw, spec = Draw(anywhere), Rope(rotary_size, 5e5, interleaved=interleaved)
    inputs = draw.normal(5, 3, head_size, dtype=dtype), draw.normal(5, 2, head_size, dtype=dtype)
    positions, given = draw.integers(99, 5).long(), [x.clone() for x in inputs]
    results = rope(*given, positions, spec, table=spec.table(99, anywhere) if from_table else None, inplace=inplace)
    for result, argument, x in zip(results, given, inputs, strict=True):
        assert relative_error(result, exact(x, positions, spec)) <= TOLERANCE[dtype]
        assert same_bits(result[..., rotary_size:], x[..., rotary_size:])
        assert result is argument if inplace else same_bits(argument, x)


def test_position_131071(anywhere):
    q = torch.eye(128, device=anywhere)[None, :1]
    result, no_k = rope(q, None, torch.tensor([131071], device=anywhere), Rope(128))
    assert result[0, 0, [0, 64]].tolist() == pytest.approx([-0.8179835, -0.5752417], abs=2e-7)
    assert no_k is None


def test_every_angle_is_accurate_far_out(anywhere):
    positions = torch.cat((torch.tensor([0, 1, -1], device=anywhere), Draw(anywhere).integers(2**25, 200) - 2**24))
    q = (torch.arange(128, device=anywhere) < 64).float().expand(len(positions), 1, 128)
    assert (rope(q, None, positions, Rope(128))[0] - exact(q, positions, Rope(128))).abs().max() < 2e-7


def test_a_position_beyond_32_bits(anywhere):
    q, positions = torch.ones(1, 1, 8, device=anywhere), torch.tensor([2**32 + 5], device=anywhere)
    assert relative_error(rope(q, None, positions, Rope(8))[0], exact(q, positions, Rope(8))) < 2e-6


@pytest.mark.parametrize("length", [0, 4])
def test_a_position_outside_the_table_gives_zeros(length, anywhere):
    spec, q = Rope(8), torch.ones(5, 1, 12, device=anywhere)
    fenced = torch.full((length + 2, 8), torch.nan, device=anywhere)
    fenced[1:-1] = spec.table(length, anywhere)
    positions = torch.tensor([-1, length, 2**32, -(2**62), 0], device=anywhere)
    expected = q.clone()
    expected[: 4 if length else 5, :, :8] = 0
    assert torch.equal(rope(q, None, positions, spec, table=fenced[1:-1])[0], expected)


@pytest.mark.parametrize("from_table", [False, True])
def test_a_token_depends_on_no_other_token_and_no_stride(from_table, device):
    draw, spec = Draw(device), Rope(24)
    q, positions = draw.normal(9, 3, 24, dtype=torch.float32), draw.integers(50, 9)
    table = spec.table(50, device) if from_table else None
    whole, _ = rope(q, None, positions, spec, table=table)
    assert same_bits(rope(q[4:5, 1:2], None, positions[4:5], spec, table=table)[0], whole[4:5, 1:2])
    buffer = torch.full((25, 4, 10), torch.nan, device=device)
    view = buffer.permute(2, 1, 0)[1:, 1:, 1:].copy_(q)
    table = table.T.contiguous().T if from_table else None
    rope(view, None, positions.repeat_interleave(2)[::2], spec, table=table, inplace=True)
    assert same_bits(view, whole)
    assert (~buffer.isnan()).sum() == q.numel()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_are_64_bit(axis, device):
    shape, strides = (3, 3, 4), [16, 4, 1]
    strides[axis] = 2**30 if axis < 2 else 3 * 2**28
    q = torch.empty(9 * 2**28 + 64, dtype=torch.float16, device=device).as_strided(shape, strides).fill_(1)
    positions = torch.tensor([1, 2, 3], device=device)
    expected, _ = rope(q.contiguous(), None, positions, Rope(4))
    assert same_bits(rope(q, None, positions, Rope(4), inplace=True)[0], expected)


@pytest.mark.parametrize(("tokens", "q_heads", "kv_heads"), [(0, 2, 1), (2, 0, 1), (2, 1, 0), (2, 0, 0)])
def test_empty_inputs(tokens, q_heads, kv_heads, anywhere, poisoned):
    q, k = (torch.ones(tokens, heads, 8, device=anywhere) for heads in (q_heads, kv_heads))
    new_q, new_k = rope(q, k, torch.zeros(tokens, dtype=torch.int32, device=anywhere), Rope(8))
    assert torch.equal(new_q, q)
    assert torch.equal(new_k, k)


@pytest.mark.gpu
def test_first_use_within_a_capture(device):
    q, positions, spec = torch.ones(3, 2, 64, device=device), torch.arange(3, device=device), Rope(64, 1234.5)
    rope(q, None, positions, Rope(64))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed, _ = rope(q, None, positions, spec)
    eager, _ = rope(q, None, positions, spec)
    graph.replay()
    assert same_bits(replayed, eager)
    assert relative_error(eager, exact(q, positions, spec)) <= TOLERANCE[torch.float32]


@pytest.mark.gpu
def test_every_size_gives_the_same_bits(device):
    draw, spec = Draw(device), Rope(128)
    q, k = draw.normal(16385, 10, 128, dtype=torch.bfloat16).repeat(1, 4, 1).split((32, 8), 1)
    positions = draw.integers(2**17, len(q))
    whole = rope(q, k, positions, spec)
    assert relative_error(whole[1], exact(k, positions, spec)) <= TOLERANCE[torch.bfloat16]
    for tokens in (1, 33, 257, 2049, len(q)):
        parts = rope(q[:tokens].clone(), k[:tokens].clone(), positions[:tokens], spec, inplace=True)
        assert all(same_bits(part, full[:tokens]) for part, full in zip(parts, whole, strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, at: rope(q[0], None, at, Rope(8)), "q must have shape"),
        (lambda q, at: rope(q, q.half(), at, Rope(8)), "k must be float32"),
        (lambda q, at: rope(q, q[:1], at, Rope(8)), "k must have shape"),
        (lambda q, at: rope(q, None, at.float(), Rope(8)), "positions must be int32 or int64"),
        (lambda q, at: rope(q, None, at, 8), "spec must be a truetile.Rope"),
        (lambda q, at: rope(q, None, at, Rope(16)), "at most the head size"),
        (lambda q, at: rope(q, None, at, Rope(8), table=Rope(4).table(3)), "table must have shape"),
        (lambda q, at: rope(q, None, at, Rope(8), table=Rope(8).table(3).half()), "table must be float32"),
        (lambda q, at: rope(q, q, at, Rope(8), inplace=True), "share memory"),
        (lambda q, at: rope(q[:1].expand(3, 2, 8), None, at, Rope(8), inplace=True), "expanded"),
        (lambda q, at: rope(q.repeat(1, 1, 1024), None, at, Rope(8)), "the limit is 4096"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((InputError, UnsupportedError), match=message):
        call(torch.ones(3, 2, 8), torch.arange(3))
