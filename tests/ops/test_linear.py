"""`linear` and `gate_up`: the same bits every way, awkward memory, and bad input."""

import pytest
import torch

import truetile
from truetile.arch import lookup
from truetile.errors import InputError, UnsupportedError
from truetile.formats.dense import Dense
from truetile.ops.case import TOLERANCE, Draw, Trial, relative_error, same_bits
from truetile.ops.linear import reference
from truetile.ops.linear.launcher import multiply
from truetile.ops.registry import under_each_plan
from truetile.planning import choosing
from truetile.runtime.compiling import compiling_ahead
from truetile.runtime.device import arch_of, cpu_as

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAN = float("nan")


def operands(device, rows, columns, depth, dtype=BF16):
    draw = Draw(device)
    return draw.normal(rows, depth, dtype=dtype), draw.normal(columns, depth, dtype=dtype, scale=depth**-0.5)


def unrounded(x, weight):
    return truetile.linear(x, weight, out_dtype=FP32)


def each_plan(run, device, interpreted=3):
    trial = Trial(lambda: [run()], list, 0)
    if device.type == "cuda":
        with compiling_ahead():
            list(under_each_plan(trial))
    for plan, (result,) in under_each_plan(trial, None if device.type == "cuda" else interpreted):
        yield plan, result


def embedded(matrix, layout):
    """`matrix` as a view into a buffer that is otherwise NaN."""
    rows, columns = matrix.shape
    buffer = matrix.new_full((2 * (rows + columns) + 8, 16 * (rows + columns)), NAN)
    view = {
        "aligned": lambda: buffer[1 : rows + 1, 16 : columns + 16],
        "shifted": lambda: buffer[1 : rows + 1, 3 : columns + 3],
        "transposed": lambda: buffer[1 : columns + 1, 16 : rows + 16].T,
        "stepped": lambda: buffer[1 : 2 * rows + 1 : 2, 1 : 3 * columns + 1 : 3],
    }[layout]()
    return view.copy_(matrix), buffer


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_a_row_has_the_same_bits_among_any_number_of_rows(dtype, device):
    counts = (1, 2, 17, 128, 4096) if device.type == "cuda" else (1, 2, 17, 70)
    x, weight = operands(device, counts[-1], *((1040, 528) if device.type == "cuda" else (48, 144)), dtype)
    whole = unrounded(x, weight)
    assert relative_error(whole, x.double() @ weight.double().T) <= TOLERANCE[FP32]
    for count in counts[:-1]:
        assert same_bits(unrounded(x[-count:], weight), whole[-count:])


@pytest.mark.parametrize("rows", [1, 16, 64, 256, 1000])
def test_every_plan_gives_a_row_the_bits_that_it_has_alone(rows, device):
    x, weight = operands(device, rows, *((4368, 1024) if device.type == "cuda" else (32, 80)))
    alone, results = unrounded(x[-1:], weight), each_plan(lambda: unrounded(x, weight), device)
    _, default = next(results)
    assert same_bits(default[-1:], alone)
    for plan, result in results:
        assert same_bits(result, default), plan


def test_tiles_cover_several_bands_of_rows_and_several_tiles_a_program(device, poisoned):
    x, weight = operands(device, 2100, *((4368, 256) if device.type == "cuda" else (144, 16)))
    assert relative_error(truetile.linear(x, weight), x.double() @ weight.double().T) <= TOLERANCE[BF16]


@pytest.mark.parametrize("rows", [3, 70])
@pytest.mark.parametrize("layout", ["aligned", "shifted", "transposed", "stepped"])
def test_strides_change_no_bit_and_nothing_outside_a_view_is_touched(layout, rows, device):
    x, weight = operands(device, rows, 40, 72)
    bias, residual = Draw(device, 1).normal(1, 40, dtype=BF16), Draw(device, 2).normal(rows, 40, dtype=FP32)
    expected = truetile.linear(x, weight, bias[0], residual=residual, out_dtype=FP32)
    x, weight, bias, residual = (embedded(matrix, layout)[0] for matrix in (x, weight, bias, residual))
    out, buffer = embedded(torch.zeros_like(expected), layout)
    assert truetile.linear(x, weight, bias[0], residual=residual, out=out) is out
    assert same_bits(out.contiguous(), expected)
    assert buffer.isfinite().sum() == out.numel()


@pytest.mark.parametrize("rows", [2, 70])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_bias_and_residual_give_the_bytes_of_separate_launches(dtype, rows, device):
    x, weight = operands(device, rows, 32, 32, dtype)
    bias, residual = Draw(device, 1).normal(32, dtype=dtype), Draw(device, 2).normal(rows, 32, dtype=dtype)
    biased = truetile.linear(x, weight, bias)
    assert same_bits(biased, (unrounded(x, weight) + bias).to(dtype))
    expected = biased + residual
    assert same_bits(truetile.linear(x, weight, bias, residual=residual), expected)
    assert same_bits(truetile.linear(x, weight, bias, residual=residual, out=residual), expected)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("rows", [100, 300])
def test_a_last_row_tile_that_overlaps_keeps_the_bits_and_adds_a_residual_once(rows, persistent, device, poisoned):
    def under(wanted):
        return choosing(lambda op, problem, default, plans: next(filter(wanted, plans), default))

    x, weight = operands(device, rows, 64, 64)
    residual = Draw(device, 2).normal(rows, 64, dtype=BF16)
    with cpu_as(lookup("sm_90")):
        with under(lambda plan: not plan.copy_engine):
            expected = truetile.linear(x, weight)
        with under(lambda plan: plan.copy_out and plan.persistent == persistent):
            assert same_bits(truetile.linear(x, weight), expected)
            added = expected + residual
            assert same_bits(truetile.linear(x, weight, residual=residual, out=residual), added)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_gate_up_gives_the_bytes_of_separate_launches(activation, dtype, device):
    x, weights = operands(device, 5, 2 * 48, 96, dtype)
    gate, up = weights.chunk(2)
    fused = truetile.gate_up(x, gate, up, activation=activation)
    exact = reference.gate_up(x.double(), gate.double(), up.double(), activation)
    assert relative_error(fused, exact) <= TOLERANCE[dtype]
    # Weights that only select turn gate_up into the activation alone, on products that were rounded and stored.
    stored = torch.cat([truetile.linear(x, gate), torch.ones_like(fused)], 1)
    activated = truetile.gate_up(stored, *torch.eye(96, dtype=dtype, device=device).chunk(2), activation=activation)
    assert same_bits(fused, activated * truetile.linear(x, up))


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_hold_far_from_zero(activation, anywhere):
    x = torch.tensor([[-1e4, 1.0], [-200.0, 1.0], [0.0, 1.0], [200.0, 1.0], [1e15, 1.0]], device=anywhere)
    result = truetile.gate_up(x, *torch.eye(2, device=anywhere).chunk(2), activation=activation)
    assert torch.allclose(result, x[:, :1].relu() ** (2 if activation == "relu2" else 1), rtol=1e-6, atol=0)


def test_a_sum_that_underflows_is_the_same_zero_with_and_without_padding(device):
    x, weight = torch.full((1, 96), 1e-30, device=device), torch.full((16, 96), -1e-30, device=device)
    for depth in (96, 65):
        assert same_bits(truetile.linear(x[:, :depth], weight[:, :depth]), torch.zeros(1, 16, device=device))


def test_a_row_of_nan_changes_no_other(device):
    x, weight = operands(device, 5, 48, 64)
    clean = unrounded(x, weight)
    x[2] = NAN
    result = unrounded(x, weight)
    assert result[2].isnan().all()
    assert same_bits(result[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("repeats", [1, 10])
def test_row_map_gathers_and_reads_zeros_outside_the_input(repeats, device, poisoned):
    x, weight = operands(device, 6, 48, 80)
    row_map = torch.tensor([5, 0, -1, 6, 5, 2**31 - 1, -(2**31)] * repeats, dtype=torch.int32, device=device)
    expected = unrounded(torch.cat([x, torch.zeros_like(x[:1])])[[5, 0, 6, 6, 5, 6, 6] * repeats], weight)
    among_nan = embedded(x, "aligned")[0]

    def gathered():
        out = torch.empty_like(expected)
        multiply(arch_of(device), among_nan, (Dense(weight),), out, row_map=row_map)
        return out

    for plan, result in each_plan(gathered, device, 1):
        assert same_bits(result, expected), plan


def test_fp16_sums_do_not_overflow(anywhere):
    x = torch.full((1, 256), 4096.0, dtype=FP16, device=anywhere)
    weight = torch.full((16, 256), 2.0**-10, dtype=FP16, device=anywhere)
    assert (truetile.linear(x, weight) == 1024).all()
    weight[:, :128], weight[:, 128:] = 1, -1
    assert (truetile.linear(x, weight) == 0).all()


def test_ragged_tails_read_nothing_beyond_a_view(anywhere):
    buffer = torch.full((2, 160), NAN, dtype=BF16, device=anywhere)
    result = truetile.linear(buffer[:, :96].fill_(1), torch.ones(33, 96, dtype=BF16, device=anywhere))
    assert result.shape == (2, 33)
    assert (result == 96).all()


def test_gate_times_up_is_rounded_and_not_truncated(anywhere):
    x = torch.ones(1, 1, dtype=BF16, device=anywhere)
    assert truetile.gate_up(x, x * 28, x * 1.0078125).item() == 16 * 1.765625


def test_a_bias_with_offsets_past_32_bits(device):
    bias = torch.empty(2**31 + 1, dtype=BF16, device=device)[:: 2**30].copy_(torch.tensor([1, 2, 3]))
    ones = torch.ones(3, 3, dtype=BF16, device=device)
    assert truetile.linear(ones, ones, bias).tolist() == [[4, 5, 6]] * 3


@pytest.mark.parametrize("far", ["x", "x_depth", "weight", "weight_depth", "residual", "out"])
def test_offsets_past_32_bits(far, device):
    tensors = {name: torch.ones(3, 3, dtype=BF16, device=device) for name in ("x", "weight", "residual", "out")}
    spread = torch.empty(2**31 + 3, dtype=BF16, device=device)  # on a CPU, only the pages that are touched exist
    name, _, transposed = far.partition("_")
    tensors[name] = spread.as_strided((3, 3), (1, 2**30) if transposed else (2**30, 1)).fill_(1)
    assert (truetile.linear(**tensors) == 4).all()


def test_leading_axes_fold_even_when_their_strides_do_not(anywhere):
    x, weight = operands(anywhere, 6, 48, 64)
    expected = truetile.linear(x, weight)
    out = x.new_zeros(3, 2, 48).transpose(0, 1)
    truetile.linear(x.view(2, 3, 64), weight, out=out)
    assert same_bits(out.reshape(6, 48), expected)
    vector = truetile.linear(x[0], weight)
    assert relative_error(vector, expected[0]) <= TOLERANCE[BF16]


@pytest.mark.parametrize("out_dtype", [BF16, FP32])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty_inputs(rows, columns, depth, out_dtype, anywhere, poisoned):
    x, weight, bias = (torch.ones(s, dtype=BF16, device=anywhere) for s in ((rows, depth), (columns, depth), columns))
    assert torch.equal(truetile.linear(x, weight, bias, out_dtype=out_dtype), bias.expand(rows, columns))
    assert torch.equal(truetile.gate_up(x, weight, weight), x.new_zeros(rows, columns))


X, WEIGHT, OUT = torch.ones(4, 8, dtype=BF16), torch.ones(8, 8, dtype=BF16), torch.ones(5, 8, dtype=BF16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1.0]}, "x must be a torch tensor"),
        ({"x": X.double()}, "x must be float16 or"),
        ({"x": X[:, :7]}, r"x must have shape \(..., 8\)"),
        ({"x": X[0, 0]}, r"x must have shape \(..., 8\)"),
        ({"weight": WEIGHT[0]}, "weight must have shape"),
        ({"weight": WEIGHT.half()}, "weight must be bfloat16"),
        ({"weight": Dense(WEIGHT.half())}, "weight decodes to float16"),
        ({"weight": WEIGHT.to("meta")}, "weight is on meta"),
        ({"weight": Dense(WEIGHT.to("meta"))}, "weight is on meta"),
        ({"bias": X[0, :7]}, r"bias must have shape \(8\)"),
        ({"residual": X[:1]}, r"residual must have shape \(4, 8\)"),
        ({"residual": X.float()}, "residual must be bfloat16"),
        ({"out_dtype": FP16}, "out_dtype must be bfloat16 or float32"),
        ({"out_dtype": [FP32]}, "out_dtype must be bfloat16 or float32"),
        ({"out": OUT[:4], "out_dtype": FP32}, "out must be float32"),
        ({"out": OUT}, r"out must have shape \(4, 8\)"),
        ({"out": OUT[:1].expand(4, 8)}, "out is written to and is an expanded view"),
        ({"out": X}, "out lies within the memory of x"),
        ({"out": WEIGHT[4:]}, "out lies within the memory of weight"),
        ({"out": OUT[:4], "residual": OUT[1:]}, "out lies within the memory of residual"),
    ],
)
def test_linear_refuses(change, message):
    with pytest.raises(InputError, match=message):
        truetile.linear(**{"x": X, "weight": WEIGHT} | change)


def test_gate_up_refuses():
    with pytest.raises(InputError, match="up_weight must have the shape of gate_weight"):
        truetile.gate_up(X, WEIGHT, WEIGHT[:4])
    with pytest.raises(UnsupportedError, match="activation 'relu' is not supported: use silu"):
        truetile.gate_up(X, WEIGHT, WEIGHT, activation="relu")
    with pytest.raises(InputError, match="out lies within the memory of x"):
        truetile.gate_up(X, WEIGHT, WEIGHT, out=X)


def test_a_side_too_long_for_a_32_bit_index_is_refused(device):
    x = torch.ones(1, 1, dtype=BF16, device=device)
    with pytest.raises(UnsupportedError, match="too long"):
        truetile.linear(x.expand(2**31, 1), x)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_a_replayed_graph_of_dependent_launches_gives_the_eager_bits(rows, device):
    x, weights = operands(device, rows, 3 * 1024, 1024)
    gate, up, down = weights.chunk(3)

    def block():
        return truetile.linear(truetile.gate_up(x, gate, up), down, residual=x)

    block()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = block()
    x.copy_(Draw(device, 1).normal(rows, 1024, dtype=BF16))
    graph.replay()
    assert same_bits(replayed, block())
