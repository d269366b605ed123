"""Every public op under `torch.compile(fullgraph=True)`, and its custom op under `torch.library.opcheck`."""

import pytest
import torch

import truetile
from truetile import planning
from truetile.formats.synthetic import random_weight
from truetile.models.rotation import DividedRope
from truetile.ops.case import Draw, same_bits
from truetile.ops.rope.api import write_cache

BF16 = torch.bfloat16
YARN = truetile.Rope(8, scaling={"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16})
DIVIDED = DividedRope(16, interleaved=True, divisors=(1.0, 2.0) * 4)


@pytest.fixture(autouse=True)
def inference(references):
    torch.compiler.reset()
    with torch.no_grad():
        yield


def attention(draw, rows):
    q, k, v = (draw.normal(2, heads, rows, 16, dtype=BF16) for heads in (4, 2, 2))
    inputs = q, k, v, draw.normal(rows, rows, dtype=BF16), draw.integers(2, 2) + rows - 2, torch.ones_like(q).float()

    def call(q, k, v, bias, lengths, out):
        options = {"layout": "bhsd", "causal": "top_left", "window": (2, None), "scale": 0.3, "return_lse": True}
        return truetile.attention(q, k, v, bias=bias, query_lengths=lengths, key_lengths=lengths, out=out, **options)

    return call, inputs


def ragged_attention(draw, rows):
    def call(q, k, v, starts, sinks):
        return truetile.ragged_attention(q, k, v, starts, starts, soft_cap=2.0, sinks=sinks, alibi_slopes=sinks, out=q)

    starts = torch.tensor([0, 2, rows - 1], device=draw.device)
    return call, (*(draw.normal(rows, 2, 16, dtype=BF16) for _ in range(3)), starts, draw.normal(2, dtype=BF16))


def paged_attention(draw, rows):
    def call(q, k, v, table, lengths, starts):
        fp8 = k.to(torch.float8_e5m2), v.to(torch.float8_e5m2)  # first, since opcheck cannot compare such tensors
        q = truetile.paged_attention(q, *fp8, table, lengths, k_scale=2.0, v_scale=0.5)
        return truetile.paged_attention(q, k, v, table, lengths, key_starts=starts, window=3, work=truetile.WorkLists())

    caches = (draw.normal(9, 4, 1, 16, dtype=BF16) for _ in range(2))
    indices = draw.integers(9, rows, 3), draw.integers(9, rows), draw.integers(3, rows)
    return call, (draw.normal(rows, 2, 16, dtype=BF16), *caches, *indices)


def delta_net(draw, rows):
    weights = truetile.DeltaWeights(
        *(draw.normal(*shape, dtype=torch.float32) for shape in ((96, 4), (4,), (4,), (8,)))
    )
    shapes = (rows, 96), (rows, 4, 8), (rows, 4), (rows, 4), (2, 3, 96)
    slots = [torch.tensor(each, device=draw.device) for each in ([0, -1], [0, 0] + [1] * (rows - 2), [0, 2, rows])]

    def call(qkv, gate, step, strength, history, *others):
        return truetile.delta_net(qkv, gate, step, strength, weights, history, *others, eps=0.5, tiled_heads=True)

    return call, (
        *(draw.normal(*shape, dtype=BF16) for shape in shapes),
        draw.normal(2, 4, 16, 8, dtype=torch.float32),
        *slots,
    )


def embed(draw, rows):
    table = random_weight("Q4_0", 20, 32, BF16, draw.device)
    return lambda ids: truetile.embed(ids, table), (draw.integers(22, rows),)


def linear(draw, rows):
    packed = random_weight("MLX4_G32", 24, 32, BF16, draw.device)

    def call(x, dense, bias, residual):
        wide = truetile.linear(x, dense, out_dtype=torch.float32)
        return wide, truetile.linear(x, (packed, dense), bias, activation="gelu", residual=residual, out=residual)

    return call, tuple(draw.normal(*shape, dtype=BF16) for shape in ((2, rows, 32), (8, 32), (32,), (2, rows, 32)))


def gate_up(draw, rows):
    gate = random_weight("Q8_0", 24, 32, BF16, draw.device)
    inputs = draw.normal(rows, 32, dtype=BF16), draw.normal(24, 32, dtype=BF16)
    return lambda x, up: truetile.gate_up(x, gate, up, activation="relu2"), inputs


def moe(draw, rows):
    down = random_weight("Q5_1", 3 * 16, 32, BF16, draw.device)

    def call(x, router, fused):
        options = {"top_k": 2, "scoring": "sigmoid", "renormalize": False, "activation": "gelu"}
        return truetile.moe(x, router, *fused.chunk(2, 1), down, shared=(router, -router, router.T), **options)

    return call, tuple(draw.normal(*shape, dtype=BF16) for shape in ((rows, 16), (3, 16), (3, 64, 16)))


def moe_experts(draw, rows):
    x, weights, *matrices = (draw.normal(*shape, dtype=BF16) for shape in ((rows, 16), (rows, 2), *[(3, 16, 16)] * 3))
    return truetile.moe_experts, (x, draw.integers(4, rows, 2), weights, *matrices)


def rms_norm(draw, rows):
    inputs = draw.normal(16, rows, dtype=BF16).T, draw.normal(16, dtype=BF16)
    return lambda x, weight: truetile.rms_norm(x, weight, 0.5, out=x), inputs


def add_rms_norm(draw, rows):
    return truetile.add_rms_norm, (*(draw.normal(16, rows, dtype=BF16).T for _ in "xr"), draw.normal(16, dtype=BF16))


def rope(draw, rows):
    def call(fused, positions):
        alone, nothing = truetile.rope(fused, None, positions, DIVIDED)
        assert nothing is None
        return alone, *truetile.rope(fused[:, :2], fused[:, 2:], positions, YARN, inplace=True)

    return call, (draw.normal(rows, 3, 16, dtype=BF16), draw.integers(99, rows))


def rope_and_cache(draw, rows):
    def call(q, k, v, cache, slots, norm):
        write_cache(v, k, cache[0], cache[1], 11 - slots)
        return truetile.rope_and_cache(q, k, v, slots, YARN, cache[0], cache[1], slots, q_norm=norm, eps=0.5)

    tensors = (draw.normal(*shape, dtype=BF16) for shape in (*[(rows, 2, 16)] * 3, (2, 3, 4, 2, 16)))
    return call, (*tensors, draw.permutation(12)[:rows].clone(), draw.normal(16, dtype=BF16))


def sample(draw, rows):
    def call(logits, seeds):
        return truetile.sample(logits), truetile.sample(logits, 2.0, 5, 0.9, seeds, 3)

    return call, (draw.normal(rows, 50, dtype=BF16), draw.integers(99, rows).long())


OPS = {name: globals().get(name) for name in truetile.__all__ if name.islower() and name != "load"}


def copies(inputs):
    return [tensor.clone() for tensor in inputs]


def outcome(call, inputs):
    """The results, and the inputs as the call leaves them."""
    inputs = copies(inputs)
    result = call(*inputs)
    return [*(result if isinstance(result, tuple) else [result]), *inputs]


def agree(ours, eager):
    return all(same_bits(a.contiguous(), b.contiguous()) for a, b in zip(ours, eager, strict=True))


@pytest.mark.parametrize("name", OPS)
def test_one_graph_gives_the_eager_bits_at_any_length_and_its_ops_pass_opcheck(name, device):
    graphs, met = [], []

    class Noting(torch.fx.Interpreter):
        def call_function(self, target, arguments, options):
            if getattr(target, "namespace", None) == "truetile":
                met.append((target, arguments))
            return super().call_function(target, arguments, options)

    def backend(graph, example):
        graphs.append(graph)
        return Noting(graph).run

    (call, inputs), (_, longer) = (OPS[name](Draw(device), rows) for rows in (5, 7))
    compiled = torch.compile(call, backend=backend, fullgraph=True, dynamic=True)
    for given in (longer, inputs):
        met.clear()
        assert agree(outcome(compiled, given), outcome(call, given))
    assert len(graphs) == 1 and met
    op, arguments = met[-1]
    assert not any(isinstance(each, str) and "\n" in each for each in arguments)  # it would end Inductor's comment
    torch.library.opcheck(op, arguments)


def test_the_checks_are_traced_too():
    with torch.enable_grad(), pytest.raises(Exception, match="x requires a gradient"):
        torch.compile(truetile.rms_norm, backend="eager", fullgraph=True)(
            *torch.ones(2, 4, requires_grad=True).unbind()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_inductor_and_its_graphs_give_the_eager_bits(name, device, monkeypatch):
    from truetile.ops.rope import angles
    from truetile.runtime import counters

    # What an op keeps from its first call must not come from the graph's own memory pool.
    for owner, kept in ((angles, "_frequencies"), (counters, "_supplies"), (planning, "derived")):
        monkeypatch.setattr(owner, kept, {})
    call, inputs = OPS[name](Draw(device), 5)
    compiled = torch.compile(call, mode="reduce-overhead", fullgraph=True)
    results = [copies(outcome(compiled, inputs)) for _ in range(4)]
    assert all(agree(result, outcome(call, inputs)) for result in results)
