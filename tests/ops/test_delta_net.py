"""Gated DeltaNet: transformers' arithmetic, the same bits however tokens are grouped, and its slots' bounds."""

import pytest
import torch
from processes import output_of

import truetile
from truetile.arch import CHIPS
from truetile.errors import TruetileError
from truetile.ops.case import Draw, Trial, relative_error, same_bits
from truetile.ops.delta_net import plan
from truetile.ops.delta_net.cases import drawn, exact_outputs_of, outputs_of, rows_of
from truetile.ops.registry import under_each_plan
from truetile.runtime.compiling import watching_compiles

SMALL, CPU = plan.Layer(1, 2, 5, 3, 4), torch.device("cpu")

# The interpreter cannot run Gluon, so the staged kernel is compiled for an AMD chip and emulated.
STAGED = """
import torch
from truetile.arch import lookup
from truetile.emulator import emulating
from truetile.ops.case import Draw, relative_error, same_bits
from truetile.ops.delta_net import cases, plan
from truetile.planning import choosing
writes = [-1] * 45
writes[1], writes[21], writes[42] = 0, 2, 1
layer = plan.Layer(1, 2, 20, 36, 1)
call = cases.drawn(Draw(torch.device("cpu")), layer, torch.float32, 3, [0, 2, 1], writes, [2, 0, 42])
staged = plan.Recurrence(warps=4, warp_columns=8, staged=8)
with emulating(lookup("gfx1151", 1)):
    portable = cases.outputs_of(call)
    with choosing(lambda op, problem, default, _: staged if op == "delta_net" else default):
        outputs = cases.outputs_of(call)
print(all(map(same_bits, outputs, portable)), max(map(relative_error, outputs, cases.exact_outputs_of(call))))
"""


def run(call, **options):
    return truetile.delta_net(*call[:-2], **{"eps": call.eps, "tiled_heads": call.tiled_heads} | options)


def assert_right(call):
    for result, exact in zip(outputs_of(call), exact_outputs_of(call), strict=True):
        assert relative_error(result, exact) <= 2e-6


def test_the_reference_is_transformers_layer(references):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 5}
    torch.manual_seed(0)
    layer = qwen.Qwen3_5GatedDeltaNet(qwen.Qwen3_5TextConfig(hidden_size=16, linear_value_head_dim=7, **heads), 0)
    layer.requires_grad_(False).norm.weight.normal_()
    layer.A_log.uniform_(-4, 0)
    x = torch.randn(70, 16)
    weights = truetile.DeltaWeights(layer.conv1d.weight[:, 0], -layer.A_log.exp(), layer.dt_bias, layer.norm.weight)
    projected = layer.in_proj_qkv(x), layer.in_proj_z(x).view(70, 6, 7), layer.in_proj_a(x), layer.in_proj_b(x)
    tables, nowhere = (torch.empty(0, 3, 62), torch.empty(0, 6, 5, 7)), torch.full((70,), -1)
    result = truetile.delta_net(*projected, weights, *tables, nowhere[:1], nowhere, torch.tensor([0, 70]))
    assert relative_error(layer.out_proj(result.flatten(1)), layer(x[None])[0]) < 1e-5


def test_tiled_heads_are_the_same_heads_in_another_order(references):
    call = drawn(Draw(CPU), plan.Layer(2, 4, 5, 3, 4), torch.float32, 1, [0], [-1] * 3, [3])
    order = [0, 2, 1, 3]
    channels = [*range(20), *(20 + 3 * head + column for head in order for column in range(3))]
    convolution, decay, step_bias, norm = call.weights
    tiled = call._replace(
        **{name: getattr(call, name)[:, order] for name in ("gate", "step", "strength", "state")},
        **{name: getattr(call, name)[..., channels] for name in ("qkv", "history")},
        weights=truetile.DeltaWeights(convolution[channels], decay[order], step_bias[order], norm),
        tiled_heads=True,
    )
    torch.testing.assert_close(run(tiled), run(call)[:, order])


def test_chunks_decodes_and_rejected_drafts_give_a_prefills_bits(device):
    whole = drawn(Draw(device), SMALL, torch.float32, 4, [-1], [-1] * 21 + [0], [22])
    result, history, state = outputs_of(whole)

    def step(first, read, writes, starts):
        reads, writes, starts = (each and torch.tensor(each, device=device) for each in ([read], writes, starts))
        call = rows_of(whole, slice(first, first + len(writes)))
        return run(call._replace(read_slots=reads, write_slots=writes, query_starts=starts))

    pieces = [
        step(0, -1, [-1, 1], [0, 2]),
        step(2, 1, [1], None),
        step(3, 1, [1, 2, 3], [0, 3])[:2],
        step(5, 2, [-1] * 16 + [2], [0, 17]),
    ]
    assert same_bits(torch.cat(pieces), result)
    assert same_bits(whole.history[2], history[0]) and same_bits(whole.state[2], state[0])


@pytest.mark.parametrize("width", [1, 2, 8])
def test_a_sequence_may_overwrite_the_slot_that_it_reads_at_any_token(width, device, poisoned):
    assert_right(drawn(Draw(device), plan.Layer(1, 1, 5, 3, width), torch.float32, 3, [1], [1, 2, 0, 2], [4]))


def test_slots_and_rows_outside_their_tables_touch_nothing(anywhere, poisoned):
    call = drawn(Draw(anywhere), SMALL, torch.float32, 2, [2, 0, -7], [0, 2, -2, 2**31 - 1, 1], [2, 0, 1])
    call.query_starts.add_(1)  # the first row and the last belong to no sequence
    for table in (call.history, call.state, call.qkv[::4], call.gate[::4]):
        table.fill_(float("nan"))
    result, history, state = outputs_of(call)
    assert result[1:4].isfinite().all() and not result[::4].any()
    assert history.isnan().all() and state.isnan().all()
    inner = rows_of(call, slice(1, 4))
    wild = inner._replace(query_starts=torch.tensor([-5, 2, 2, 2**40], device=anywhere))
    assert same_bits(run(wild._replace(read_slots=call.read_slots.long() << 32)), result[1:4])


def test_no_tokens_or_no_sequences(anywhere, poisoned):
    assert run(drawn(Draw(anywhere), SMALL, torch.float32, 1, [], [], None)).shape == (0, 2, 3)
    assert not run(drawn(Draw(anywhere), SMALL, torch.float32, 1, [], [0], [])).any()


def test_extreme_gates_and_zero_keys(anywhere):
    call = drawn(Draw(anywhere), SMALL, torch.float32, 1, [-1], [-1, -1, -1, 0], [4])
    call.step[1:3] = torch.tensor([[200.0, -200.0], [-12.0, 30.0]])
    call.strength[3] = torch.tensor([200.0, -200.0])
    call.qkv[0] = 0
    assert_right(call)


def test_views_give_the_same_bits(device):
    call = drawn(Draw(device), SMALL, torch.float32, 2, [1, 0], [1, 0], None)
    result, history, state = outputs_of(call)
    views = {name: getattr(call, name).mT.contiguous().mT for name in ("qkv", "gate", "step", "strength")}
    views |= {name: torch.stack([getattr(call, name)] * 2, 1)[:, 1] for name in ("history", "state", "write_slots")}
    out = result.new_zeros(3, 2, 2).permute(2, 1, 0)
    assert run(call._replace(**views), out=out) is out
    assert same_bits(out, result) and same_bits(views["history"], history) and same_bits(views["state"], state)


def test_offsets_beyond_32_bits(device):
    call = drawn(Draw(device), SMALL, torch.float16, 3, [2], [-1, -1, 2], [3])
    result, history, _ = outputs_of(call)
    far = torch.empty(2**31 + 128, dtype=torch.float16, device=device)
    qkv = far.as_strided(call.qkv.shape, (2**30, 1)).copy_(call.qkv)
    held = far.as_strided(call.history.shape, (2**30, SMALL.channels, 1), 32).copy_(call.history)
    assert same_bits(run(call._replace(qkv=qkv, history=held)), result) and same_bits(held, history)


def test_the_staged_kernel_gives_the_portable_ones_bits():
    same, error = output_of("-c", STAGED).split()
    assert same == "True" and float(error) <= 2e-6


@pytest.mark.parametrize("chip", CHIPS)
def test_every_size_has_a_legal_plan(chip):
    for sizes in ((1, 1), (20, 36), (128, 128), (256, 1), (8, 256), (256, 256)):
        for decodes in (0, 1, 64):
            problem = plan.Problem(plan.Layer(2, 4, *sizes, 4), decodes)
            for planner in (plan.TILING, plan.RECURRENCE):
                assert planner(problem, CHIPS[chip]) in planner.candidates(problem, CHIPS[chip])
            assert decodes or min(each.tokens for each in plan.tilings(problem, CHIPS[chip])) >= plan.WIDEST_CONVOLUTION


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda call: {"qkv": call.qkv[:, 1:]}, "qkv must have 2 \\* key_heads"),
        (lambda call: {"gate": call.gate.half()}, "gate must be float32"),
        (lambda call: {"state": call.state.half()}, "state must be float32"),
        (lambda call: {"state": torch.empty(2, 2, 257, 3)}, "at most 256"),
        (lambda call: {"state": call.state.mT.contiguous().mT}, "each slot of state"),
        (lambda call: {"history": call.history[:1].expand(2, -1, -1)}, "each slot of history"),
        (lambda call: {"history": call.history[:, 1:]}, "history must have shape"),
        (lambda call: {"weights": tuple(call.weights)}, "DeltaWeights"),
        (lambda call: {"weights": call.weights._replace(convolution=torch.empty(16, 9))}, "use 1 to 8"),
        (lambda call: {"weights": call.weights._replace(decay=torch.empty(3))}, "weights.decay"),
        (lambda call: {"query_starts": None}, "read_slots must have shape"),
        (lambda call: {"query_starts": call.query_starts[:1]}, "query_starts must have shape"),
        (lambda call: {"write_slots": call.write_slots.float()}, "write_slots must be int32"),
        (lambda call: {"eps": -1}, "eps"),
    ],
)
def test_bad_input_is_named(spoil, cause):
    call = drawn(Draw(CPU), SMALL, torch.float32, 2, [0], [-1, 0], [2])
    with pytest.raises(TruetileError, match=cause):
        run(call._replace(**spoil(call)))


@pytest.mark.gpu
def test_the_35b_layer_keeps_its_bits_from_a_prefill_to_a_replayed_decode(device):
    """Every program of the chip runs at once here, so a race over a slot would show."""
    layer, count, length = plan.Layer(16, 32, 128, 128, 4), 9, 300
    writes = [slot for last in range(count) for slot in (*[-1] * (length - 1), last)]
    whole = drawn(Draw(device), layer, torch.bfloat16, count, range(count), writes, [length] * count)
    expected = outputs_of(whole)
    for result, exact, tolerance in zip(expected, exact_outputs_of(whole), (5e-3, 0, 1e-5), strict=True):
        assert relative_error(result, exact) <= tolerance

    for other, outputs in under_each_plan(Trial(lambda: outputs_of(whole), list, 0)):
        assert all(map(same_bits, outputs, expected)), other

    by_row = ("qkv", "gate", "step", "strength")
    step = whole._replace(write_slots=whole.read_slots, query_starts=None)
    step = step._replace(**{name: getattr(whole, name)[::length].contiguous() for name in by_row})
    outputs_of(step)
    with watching_compiles() as compiled, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(step)
    for position in range(length):
        for name in by_row:
            getattr(step, name).copy_(getattr(whole, name)[position::length])
        graph.replay()
        assert same_bits(result, expected[0][position::length]), position
    assert same_bits(step.history, expected[1]) and same_bits(step.state, expected[2]) and not compiled
