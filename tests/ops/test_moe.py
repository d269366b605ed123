"""The mixture of experts: its answers, odd routing, the promise and its refusals."""

import math

import pytest
import torch
from torch.nn.functional import silu

from truetile import TruetileError, gate_up, linear, moe, moe_experts
from truetile.formats.synthetic import random_weight
from truetile.ops.case import Draw, Trial, relative_error, same_bits
from truetile.ops.registry import under_each_plan

pytestmark = pytest.mark.usefixtures("poisoned")


def layer(device, tokens, experts=8, hidden=24, width=20, dtype=torch.float32):
    """x, the router, and the experts' gate, up and down."""
    draw = Draw(device)
    shapes = [(experts, hidden), (experts, width, hidden), (experts, width, hidden), (experts, hidden, width)]
    x = draw.normal(tokens, hidden, dtype=dtype)
    return x, *(draw.normal(*shape, dtype=dtype, scale=shape[-1] ** -0.5) for shape in shapes)


def by_hand(x, gate, up, down):
    x, gate, up, down = (each.double() for each in (x, gate, up, down))
    return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def weights_of(logits, device, **options):
    """The weight that each expert gets: expert e answers with the eth unit vector, and x is the logits and a one."""
    experts = len(logits[0])
    x = torch.tensor([[*row, 1.0] for row in logits], device=device)
    inner = torch.zeros(experts, 1, experts + 1, device=device)
    inner[..., -1] = 1
    units = torch.eye(experts, experts + 1, device=device)
    return moe(x, units, inner, inner, units[..., None], activation="relu2", **options)[:, :-1].cpu()


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_and_ties_to_the_lowest_index(anywhere, scoring, renormalize):
    logits = [[0.0, 2.0, 1.0, 1.0, 1.0], [-3.0] * 5, [-1.0, -2.0, -0.5, -4.0, -1.0], [-90.0, 0.0, 90.0, 0.0, 95.0]]
    chosen = torch.tensor([[0, 1, 1, 0, 0], [1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0, 0, 1, 0, 1]])
    expected = chosen * (torch.tensor(logits).softmax(1) if scoring == "softmax" else torch.tensor(logits).sigmoid())
    if renormalize:
        expected /= expected.sum(1, keepdim=True)
    torch.testing.assert_close(
        weights_of(logits, anywhere, top_k=2, scoring=scoring, renormalize=renormalize), expected
    )


def test_sigmoids_that_all_underflow_give_zero(anywhere):
    assert weights_of([[-200.0] * 5], anywhere, top_k=2, scoring="sigmoid").tolist() == [[0.0] * 5]


def test_a_shared_expert_of_another_width_is_added(anywhere):
    x, router, *experts = layer(anywhere, 2)
    shared = tuple(matrix[0] for matrix in layer(anywhere, 0, width=33)[2:])
    expected = moe(x, router, *experts, top_k=2) + by_hand(x, *shared)
    assert relative_error(moe(x, router, *experts, top_k=2, shared=shared), expected) < 2e-6


def test_repeated_and_absent_experts(anywhere):
    x, _, *experts = layer(anywhere, 4)
    ids = torch.tensor([[0, 1], [3, 3], [-1, -1], [8, 2**32 + 1]], device=anywhere)
    weights = torch.tensor([[0.5, 0.25], [0.75, 2.0], [math.nan, 1.0], [1.0, math.inf]], device=anywhere)
    answers = [by_hand(x, *(matrix[expert] for matrix in experts)) for expert in range(4)]
    expected = torch.stack([0.5 * answers[0][0] + 0.25 * answers[1][0], 2.75 * answers[3][1]])
    together = moe_experts(x, ids, weights, *experts)
    alone = torch.cat([moe_experts(x[[row]], ids[[row]], weights[[row]], *experts) for row in range(4)])
    for result in (together, alone):
        assert relative_error(result[:2], expected) < 2e-6 and not result[2:].any()


def test_a_row_of_nan_changes_no_other(anywhere):
    x, *matrices = layer(anywhere, 3, experts=3)
    clean = moe(x, *matrices, top_k=2)
    x[1, 5] = math.nan
    result = moe(x, *matrices, top_k=2)
    assert result[1].isnan().all()
    torch.testing.assert_close(result[::2], clean[::2], rtol=0, atol=1e-6 if anywhere.type == "cpu" else 0)


def test_skewed_routing_gives_the_bytes_of_the_separate_launches_under_every_plan(device):
    x, _, gate, up, down = layer(device, 70, experts=6, hidden=64, width=32, dtype=torch.bfloat16)
    ids = torch.full((70, 1), 4, device=device)
    ids[33] = 0
    expected = linear(gate_up(x, gate[4], up[4]), down[4])
    expected[33] = linear(gate_up(x[33], gate[0], up[0]), down[0])
    trial = Trial(lambda: [moe_experts(x, ids, torch.ones(70, 1, device=device), gate, up, down)], list, 0)
    for plan, (result,) in under_each_plan(trial, None if device.type == "cuda" else 4):
        assert same_bits(result, expected), plan


def test_a_tile_of_any_height_gives_the_bytes_of_the_separate_launches(device):
    counts = [1, 32, 33, 64, 65, 129]
    x, _, gate, up, down = layer(device, sum(counts), experts=6, hidden=64, width=64, dtype=torch.bfloat16)
    ids = torch.arange(6).repeat_interleave(torch.tensor(counts)).to(device)[:, None]
    parts = zip(x.split(counts), gate, up, down, strict=True)
    expected = torch.cat([linear(gate_up(rows, *matrices), last) for rows, *matrices, last in parts])
    assert same_bits(moe_experts(x, ids, torch.ones(len(x), 1, device=device), gate, up, down), expected)


@pytest.mark.parametrize("order", [1, -1], ids=["gate first", "up first"])
def test_a_lone_token_gives_the_bytes_of_the_decoded_experts_wherever_they_lie(order, device):
    x, router, *_ = layer(device, 1, experts=3, hidden=256, dtype=torch.bfloat16)
    gate, up = [random_weight("Q4_K", 3 * 32, 256, x.dtype, device, seed) for seed in range(2)][::order]
    down = random_weight("Q8_0", 3 * 256, 32, x.dtype, device)
    expected = moe(x, router, gate.decode(), up.decode(), down.decode(), top_k=2)
    assert same_bits(moe(x, router, gate, up, down, top_k=2), expected)


def test_a_token_does_not_depend_on_the_others(device):
    """In float32, where no later rounding can hide a change of order."""
    x, *matrices = layer(device, 41, experts=5)
    whole = moe(x, *matrices, top_k=3)
    for rows in ([7], [40, 7], list(range(24, 7, -1))):
        assert same_bits(moe(x[rows], *matrices, top_k=3), whole[rows])


def test_packed_experts_in_mixed_formats_give_the_bytes_of_their_decoded_selves(anywhere):
    x, router, _, up, _ = layer(anywhere, 5, experts=3, hidden=64, width=32, dtype=torch.float16)
    gate = random_weight("Q5_0", 3 * 32, 64, x.dtype, anywhere)
    down = random_weight("MLX4_G32", 3 * 64, 32, x.dtype, anywhere)
    expected = moe(x, router, gate.decode(), up, down.decode(), top_k=2)
    assert expected.isfinite().all() and same_bits(moe(x, router, gate, up, down, top_k=2), expected)


def test_views_give_the_same_answer(anywhere):
    x, router, gate, up, down = layer(anywhere, 3, experts=3)
    expected = moe(x, router, gate, up, down, top_k=2)

    def among_nan(tensor, *more):
        buffer = tensor.new_full([size + extra for size, extra in zip(tensor.shape, more, strict=True)], math.nan)
        return buffer[tuple(map(slice, tensor.shape))].copy_(tensor)

    layouts = [
        (among_nan(gate, 0, 3, 5), among_nan(up, 0, 3, 5), down.mT.contiguous().mT),
        (among_nan(gate, 0, 3, 0), up.flatten(0, 1), down.transpose(0, 1).contiguous().transpose(0, 1)),
    ]
    for experts in layouts:
        assert relative_error(moe(among_nan(x, 0, 7), router, *experts, top_k=2), expected) < 1e-6


def test_offsets_past_32_bits(device, monkeypatch):
    monkeypatch.undo()  # filling the buffer would touch 4 GiB
    buffer = torch.empty(2**31 + 4096, dtype=torch.float16, device=device)
    matrix, x = buffer.as_strided((3, 16, 16), (2**30, 16, 1)), buffer.as_strided((3, 16), (2**30, 1), 1024)
    matrix[:2], matrix[2], x[:2], x[2] = 0, 1 / 16, 0, 1
    ids, weights = torch.full((3, 1), 2, device=device), torch.ones(3, 1, device=device)
    result = moe_experts(x, ids, weights, matrix, matrix, matrix, activation="relu2")
    assert result.tolist() == [[0.0] * 16, [0.0] * 16, [1.0] * 16]


def test_empty_inputs(anywhere):
    x, router, *experts = layer(anywhere, 2)
    assert moe(x[:0], router, *experts, top_k=2).shape == (0, 24)
    assert moe_experts(x, x[:, :0].int(), x[:, :0], *experts).tolist() == [[0.0] * 24] * 2


def test_bad_arguments_are_named(anywhere):
    x, router, gate, up, down = layer(anywhere, 2)
    good = {"x": x, "router": router, "gate": gate, "up": up, "down": down, "top_k": 2}
    bad = {
        "x": [x[0], x.int(), x[:, :0]],
        "router": [router[1:], router.half(), None],
        "gate": [gate[1:], gate.mT, gate.flatten(0, 1)[1:], gate.half()],
        "up": [up[:, 1:], "up"],
        "down": [down.mT[:, :, :20], down[:0], down.flatten(0, 1)[1:]],
        "top_k": [0, 9, 2.0, True],
        "scoring": ["tanh", None],
        "renormalize": ["no"],
        "activation": ["swiglu"],
        "shared": [gate[0], (gate[0], up[0]), (gate[0], up[0, 1:], down[0])],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises(TruetileError, match=f"^{name}"):
                moe(**good | {name: value})
    ids = torch.zeros(2, 33, dtype=torch.int32, device=anywhere)
    for message, routing in {
        "expert_ids": (x, x),
        "expert_weights": (ids, x),
        "at most 32": (ids, ids.float()),
    }.items():
        with pytest.raises(TruetileError, match=message):
            moe_experts(x, *routing, gate, up, down)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [None, ("Q4_K", "Q4_K", "Q6_K")], ids=["bf16", "packed"])
def test_a_wide_layer_is_right_at_8192_tokens_and_the_same_bits_at_fewer(device, formats):
    x, router, *experts = layer(device, 8192, experts=128, hidden=512, width=256, dtype=torch.bfloat16)
    plain = experts
    if formats:
        shapes = [each.flatten(0, 1).shape for each in experts]
        experts = [random_weight(formats[index], *shapes[index], x.dtype, device, index) for index in range(3)]
        plain = [weight.decode().view(each.shape) for weight, each in zip(experts, plain, strict=True)]
    whole = moe(x, router, *experts, top_k=8)
    logits, ids = linear(x, router, out_dtype=torch.float32).sort(dim=1, descending=True, stable=True)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(128):
        rows, slots = (ids[:, :8] == expert).nonzero(as_tuple=True)
        answers = by_hand(x[rows], *(matrix[expert] for matrix in plain))
        expected[rows] += logits[:, :8].softmax(1)[rows, slots, None] * answers
    assert relative_error(whole, expected) < 7.5e-3
    for tokens in (1, 2, 17, 128, 256, 512, 4096):
        assert same_bits(moe(x[-tokens:], router, *experts, top_k=8), whole[-tokens:]), tokens


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 50])
def test_a_graph_replays_with_other_routing(device, tokens):
    x, *matrices = layer(device, 2 * tokens, experts=5, hidden=128, width=80, dtype=torch.bfloat16)
    given, graph = x[:tokens].clone(), torch.cuda.CUDAGraph()
    moe(given, *matrices, top_k=2)
    with torch.cuda.graph(graph):
        result = moe(given, *matrices, top_k=2)
    for other in (x[tokens:], x[-1:].expand(tokens, -1)):
        given.copy_(other)
        graph.replay()
        assert same_bits(result, moe(given, *matrices, top_k=2))
