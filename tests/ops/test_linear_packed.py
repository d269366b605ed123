"""`linear` and `gate_up` on packed weights: segments, split or folded, mixed formats and scratch."""

import pytest
import torch

import truetile
from truetile.arch import lookup
from truetile.errors import InputError, UnsupportedError
from truetile.formats.packed import Packed
from truetile.formats.synthetic import NAMES, random_weight
from truetile.numerics import packed_segment_depth
from truetile.ops.case import TOLERANCE, Draw, Trial, relative_error, same_bits
from truetile.ops.linear import launcher, plan
from truetile.ops.linear.api import side_by_side
from truetile.ops.linear.segments import by_launch
from truetile.ops.linear.tiles import Scheduled, Segmented, Streamed, StreamedApart, Unpacking
from truetile.ops.registry import under_each_plan
from truetile.planning import choosing
from truetile.runtime.compiling import compiling_ahead
from truetile.runtime.device import arch_of

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def matrix(name, columns, depth, device, dtype=BF16, seed=1):
    if name == "dense":
        return Draw(device, seed).normal(columns, depth, dtype=dtype, scale=depth**-0.5)
    return random_weight(name, columns, depth, dtype, device, seed)


def unrounded(x, weight):
    return truetile.linear(x, weight, out_dtype=FP32)


def summed_in_segments(x, weight):
    """The numerics spelled out, with the dense kernel as each segment's chain."""
    length, decoded = packed_segment_depth(*weight.shape) or weight.shape[1], weight.decode()
    return sum(unrounded(*pair) for pair in zip(x.split(length, 1), decoded.split(length, 1), strict=True))


def forcing(wanted):
    """Run packed weights under the first candidate that is wanted."""
    return choosing(lambda op, problem, default, plans: next(filter(wanted, plans)) if problem.packed else default)


def splits(plan):
    return getattr(plan, "split", False)


def folds(plan):
    return not splits(plan)


@pytest.mark.parametrize(
    ("name", "dtype", "depth"), [("Q4_K", BF16, 1792), ("MLX4_G64", FP16, 1600), ("Q8_0", FP32, 1056)]
)
def test_split_and_folded_add_the_segments_left_to_right(name, dtype, depth, device, poisoned):
    x, weight = Draw(device).normal(3, depth, dtype=dtype), matrix(name, 13, depth, device, dtype)
    expected = summed_in_segments(x, weight)
    assert not same_bits(expected, unrounded(x, weight.decode()))
    for wanted in (splits, folds):
        with forcing(wanted):
            assert same_bits(unrounded(x, weight), expected)


def test_a_row_has_the_same_bits_among_any_number_of_rows(device):
    counts = (1, 2, 17, 128, 4096) if device.type == "cuda" else (1, 17, 130)
    columns, depth = (1040, 4096) if device.type == "cuda" else (16, 1024)
    x, weight = Draw(device).normal(counts[-1], depth, dtype=BF16), matrix("MLX4_G64", columns, depth, device)
    expected = summed_in_segments(x, weight)
    assert relative_error(expected, x.double() @ weight.decode().double().T) <= TOLERANCE[FP32]
    for count in counts:
        assert same_bits(unrounded(x[-count:], weight), expected[-count:])


@pytest.mark.parametrize("wanted", [splits, folds])
@pytest.mark.parametrize("names", [("Q4_K", "Q6_K"), ("dense", "Q8_0"), ("Q8_0", "dense")])
def test_halves_of_different_formats_give_the_bytes_of_separate_launches(names, wanted, device):
    x = Draw(device).normal(2, 1024, dtype=BF16)
    gate, up = (matrix(name, 16, 1024, device, seed=seed) for seed, name in enumerate(names, 1))
    if wanted is splits and "dense" in names:  # a dense half is one chain, which no plan may cut
        with pytest.raises(StopIteration), forcing(splits):
            truetile.gate_up(x, gate, up)
        return
    expected = truetile.linear(x, gate, activation="silu") * truetile.linear(x, up)
    with forcing(wanted):
        assert same_bits(truetile.gate_up(x, gate, up), expected)


def test_relu_squared_gives_the_bytes_of_separate_launches(anywhere):
    draw, weight = Draw(anywhere), matrix("Q4_0", 24, 64, anywhere)
    x, bias, residual = (draw.normal(*shape, dtype=BF16) for shape in ((3, 64), (24,), (3, 24)))
    x[2] = float("nan")
    fused = truetile.linear(x, weight, bias, activation="relu2", residual=residual)
    assert same_bits(fused[:2], (truetile.linear(x, weight, bias).relu().square() + residual)[:2])
    assert fused[2].isnan().all()


@pytest.mark.parametrize("paired", [False, True])
def test_scratch_is_bounded_and_keeps_the_bits(paired, device, poisoned, monkeypatch):
    columns, depth = 272, 128 if paired else 1024
    draw, weight = Draw(device), matrix("Q5_0", columns, depth, device)
    x, bias, residual = (draw.normal(*shape, dtype=BF16) for shape in ((130, depth), (columns,), (130, columns)))
    up, sizes, unpack = matrix("dense", columns, depth, device), [], launcher.unpack

    def run():
        if paired:
            return truetile.gate_up(x, up, weight)
        return truetile.linear(x, weight, bias, residual=residual, out_dtype=FP32)

    monkeypatch.setattr(plan, "SCRATCH_BYTES", 256 * depth * 2 * (1 + paired))
    monkeypatch.setattr(launcher, "unpack", lambda *arguments: (sizes.append(len(arguments[-1])), unpack(*arguments)))
    with forcing(lambda each: isinstance(each, Unpacking)):
        unpacked = run()
    assert sizes == [256, 16]
    assert same_bits(unpacked, run() if paired else summed_in_segments(x, weight) + bias + residual)


def test_a_tuple_of_weights_fills_slices_of_one_output(anywhere, poisoned):
    draw = Draw(anywhere)
    x, bias, residual = (draw.normal(*shape, dtype=BF16) for shape in ((2, 2, 64), (53,), (2, 2, 53)))
    weights = matrix("Q4_0", 32, 64, anywhere), matrix("dense", 5, 64, anywhere), matrix("Q8_0", 16, 64, anywhere)
    parts = zip(weights, bias.split((32, 5, 16)), strict=True)
    expected = torch.cat([truetile.linear(x, *part) for part in parts], -1) + residual
    assert same_bits(truetile.linear(x, weights, bias, residual=residual), expected)
    assert truetile.linear(x, weights, bias, residual=residual, out=residual) is residual
    assert same_bits(residual, expected)


def test_weights_are_joined_only_where_format_and_segments_allow():
    def blank(name, columns, depth):
        row = matrix(name, 1, depth, torch.device("cpu"))
        return row.expand(columns, depth) if name == "dense" else Packed(row.format, (columns, depth), BF16, row.device)

    def joined(*parts):
        weights = [blank(name, columns, depth) for name, columns, depth in parts]
        return [weight.shape[0] for weight in side_by_side(weights)]

    assert joined(("Q4_K", 32, 1024), ("Q4_K", 16, 1024), ("Q6_K", 16, 1024)) == [48, 16]
    assert joined(("dense", 8176, 32), ("dense", 16, 32), ("Q4_0", 16, 32)) == [8192, 16]
    assert joined(("Q4_0", 8176, 1024), ("Q4_0", 16, 1024), ("Q4_0", 16, 1024)) == [8176, 32]


@pytest.mark.parametrize(
    ("chip", "rows", "parts", "launches"),
    [
        ("sm_90", 32, [("Q4_K", 5120), ("Q6_K", 1024), ("Q4_K", 128)], [2, 1]),
        ("sm_90", 1, [("Q4_K", 8192), ("Q4_K", 512), ("Q6_K", 512)], [1, 2]),
        ("sm_90", 1, [("Q4_K", 7168), ("Q6_K", 1024)], [1, 1]),
        ("sm_90", 1, [("Q4_K", 192), ("Q6_K", 128)], [1, 1]),
        ("sm_90", 1, [("MLX4_G64", 128), ("Q6_K", 128)], [1, 1]),
        ("sm_90", 33, [("Q4_K", 128), ("Q6_K", 128)], [1, 1]),
        ("gfx942", 1, [("Q4_K", 128), ("Q6_K", 128)], [1, 1]),
    ],
)
def test_neighbours_share_a_launch_only_where_the_streamed_kernel_keeps_their_bits(chip, rows, parts, launches):
    cpu = torch.device("cpu")
    weights = [Packed(matrix(name, 1, 256, cpu).format, (columns, 1024), BF16, cpu) for name, columns in parts]
    assert [len(run) for run in by_launch(weights, rows, lookup(chip))] == launches


def test_weights_abreast_run_in_turn_under_another_plan(device, poisoned):
    x, out = Draw(device).normal(2, 256, dtype=BF16), torch.empty(2, 48, dtype=BF16, device=device)
    weights, bias = (matrix("Q4_K", 32, 256, device), matrix("Q6_K", 16, 256, device)), x[0, :48]
    with forcing(lambda each: not isinstance(each, Streamed)):
        launcher.multiply(arch_of(device), x, weights, out, bias=bias, abreast=True)
    parts = zip(weights, bias.split((32, 16)), strict=True)
    assert same_bits(out, torch.cat([truetile.linear(x, *part) for part in parts], 1))


def test_bad_tuples_and_activations_are_refused():
    x, weight = torch.ones(2, 8), torch.ones(2, 8)
    with pytest.raises(InputError, match="weight is an empty tuple"):
        truetile.linear(x, ())
    with pytest.raises(InputError, match=r"x must have shape \(..., 7\)"):
        truetile.linear(x, (weight, weight[:, :7]))
    with pytest.raises(InputError, match="out lies within the memory of weight"):
        truetile.linear(x, (x, weight), out=weight[:, :4])
    with pytest.raises(UnsupportedError, match="activation 'relu' is not supported"):
        truetile.linear(x, weight, activation="relu")


def each_plan(run):
    trial = Trial(lambda: [run()], list, 0)
    with compiling_ahead():
        list(under_each_plan(trial))
    return ((each, result) for each, (result,) in under_each_plan(trial))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 100, 1100])
@pytest.mark.parametrize(("name", "columns"), [("MLX4_G64", 4368), ("Q4_K", 8272)])
def test_every_plan_gives_the_bits_of_the_numerics(name, columns, rows, device, poisoned):
    x, weight = Draw(device).normal(rows, 1792, dtype=BF16), matrix(name, columns, 1792, device)
    expected = summed_in_segments(x, weight)
    assert [each for each, result in each_plan(lambda: unrounded(x, weight)) if not same_bits(result, expected)] == []


@pytest.fixture
def hopper(device):
    if not arch_of(device).gluon:
        pytest.skip("needs Hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("MLX") or name.endswith("64")])
def test_every_format_streams_with_the_bits_of_the_numerics(name, device, hopper, poisoned):
    x, weight = Draw(device).normal(11, 1280, dtype=BF16), matrix(name, 80, 1280, device)
    with forcing(lambda each: isinstance(each, Streamed)):
        assert same_bits(unrounded(x, weight), summed_in_segments(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [4368, 8272])
@pytest.mark.parametrize(("kind", "rows"), [(Scheduled, 600), (Streamed, 3), (Streamed, 70)])
def test_a_gluon_pair_gives_the_bytes_of_separate_launches(kind, rows, columns, device, hopper, poisoned):
    x = Draw(device).normal(rows, 1792, dtype=FP16)
    gate, up = (matrix(name, columns, 1792, device, FP16) for name in ("Q4_K", "Q6_K"))
    expected = summed_in_segments(x, gate).half().relu().square() * summed_in_segments(x, up).half()
    with forcing(lambda each: isinstance(each, kind)):
        assert same_bits(truetile.gate_up(x, gate, up, activation="relu2"), expected)
    assert same_bits(truetile.gate_up(x, gate, up, activation="relu2"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 29])
@pytest.mark.parametrize("names", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("MLX4_G64", "MLX4_G64")])
def test_a_pair_has_the_same_bits_apart_and_together(names, rows, device, hopper, poisoned):
    x = Draw(device).normal(rows, 1792, dtype=BF16)
    gate, up = (matrix(name, 12_304, 1792, device, seed=seed) for seed, name in enumerate(names))
    with forcing(lambda each: type(each) is Streamed):
        expected = truetile.gate_up(x, gate, up)
    assert expected.isfinite().all()
    with forcing(lambda each: type(each) is StreamedApart):
        assert all(same_bits(truetile.gate_up(x, gate, up), expected) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 29])
@pytest.mark.parametrize("depth", [768, 1792])
def test_weights_abreast_keep_their_bits(depth, rows, device, hopper, poisoned):
    x = Draw(device).normal(rows, depth, dtype=BF16)
    weights = matrix("Q4_K", 5120, depth, device), matrix("Q6_K", 1040, depth, device)
    expected = torch.cat([summed_in_segments(x, weight) for weight in weights], 1)
    assert same_bits(unrounded(x, weights), expected)
    with forcing(lambda each: isinstance(each, Streamed) and each.column_tile == 128):
        assert same_bits(unrounded(x, weights), expected)


def relays(plan):
    return getattr(plan, "relays", False)


def splits_scheduled(plan):
    return isinstance(plan, Scheduled) and plan.split


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wanted", "rows", "columns"), [(relays, 500, 4368), (relays, 250, 8720), (splits_scheduled, 200, 1040)]
)
def test_a_pair_keeps_its_bytes_where_programs_share_its_tiles(wanted, rows, columns, device, hopper, poisoned):
    x = Draw(device).normal(rows, 3840, dtype=BF16)
    gate, up = (matrix(name, columns, 3840, device) for name in ("Q4_K", "Q6_K"))
    expected = summed_in_segments(x, gate).bfloat16().relu().square() * summed_in_segments(x, up).bfloat16()
    for row_tile in (64, 128) if columns > 8192 else (64,):  # a pair's segments leave no registers for a taller tile
        with forcing(lambda each, row_tile=row_tile: wanted(each) and each.row_tile == row_tile):
            assert all(same_bits(truetile.gate_up(x, gate, up, activation="relu2"), expected) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(200, 1040), (500, 4368), (1400, 4112), (2000, 4112)])
def test_shared_and_parked_tiles_add_to_a_residual_in_place_once(rows, columns, device, hopper, poisoned):
    draw, weight, kinds = Draw(device), matrix("Q4_K", columns, 3840, device), []
    x, bias, residual = (draw.normal(*shape, dtype=BF16) for shape in ((rows, 3840), (columns,), (rows, columns)))
    expected = (summed_in_segments(x, weight) + bias).bfloat16() + residual
    with choosing(lambda op, problem, default, plans: kinds.append(default) or default):
        truetile.linear(x, weight, bias, residual=residual, out=residual)
    assert relays(kinds[-1]) or splits_scheduled(kinds[-1]) or isinstance(kinds[-1], Segmented)
    assert same_bits(residual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("wanted", "rows"), [(splits, 4), (relays, 700)])
def test_launches_leave_their_counters_at_zero_and_replay_in_a_graph(wanted, rows, device):
    if wanted is relays and not arch_of(device).gluon:
        pytest.skip("needs Hopper")
    x, weight = Draw(device).normal(rows, 4096, dtype=BF16), matrix("Q4_K", 4096, 4096, device)

    def twice():
        with forcing(wanted):
            return truetile.linear(truetile.linear(x, weight), weight)

    twice()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = twice()
    for seed in range(1, 20):
        x.copy_(Draw(device, seed).normal(rows, 4096, dtype=BF16))
        graph.replay()
        with forcing(folds):
            expected = truetile.linear(truetile.linear(x, weight), weight)
        assert same_bits(replayed, expected) and same_bits(twice(), expected)
