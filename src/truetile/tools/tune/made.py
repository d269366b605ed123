"""A call that `explain` describes, made real on random tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import truetile
from truetile.ops.gate.api import sigmoid_gate
from truetile.planning import ceil_div
from truetile.tools.bench.contest import Contest
from truetile.tools.bench.results import OURS, Role
from truetile.tools.bench.suites import delta_net
from truetile.tools.bench.suites.quantised import packed_copies
from truetile.tools.bench.workload import CHECKED, Call, Check, Contender, Inputs, Outputs
from truetile.tools.explain import calls
from truetile.tools.explain.call import Call as Described
from truetile.tools.explain.delta_net import DeltaNet
from truetile.tools.explain.formats import DENSE, weight_name

_WEIGHT_BYTES = 2**30  # of all the copies of one matrix: more than any cache holds
_TABLE_ROWS = 4096


@dataclass(frozen=True)
class Made(Contest):
    call: Described

    @property
    def name(self) -> str:
        return str(self.call)

    @property
    def group(self) -> str:
        return self.call.op

    @property
    def flops(self) -> int:
        return _work(self.call)[0]

    @property
    def bytes(self) -> int:
        return _work(self.call)[1]

    def contenders(self, inputs: Inputs) -> list[Contender]:
        call = _MAKERS[self.call.op](self.call, replace(inputs, dtype=getattr(torch, self.call.dtype)))
        # The right answer is that of the default plans.
        check = Check(lambda: call(CHECKED)[0].double(), lambda outputs: outputs[0], tolerance=0, reset=_spoil)
        return [Contender(OURS, Role.OURS, lambda: call, check)]


def _spoil(outputs: Outputs) -> None:
    for output in outputs:
        output.fill_(float("nan") if output.is_floating_point() else -1)


def _work(call: Described) -> tuple[int, int]:
    """Rough flops and bytes, which only decide how many calls fill a graph."""
    match call:
        case calls.Linear():
            weights = len(call.formats) * call.columns * call.depth
            rest = call.rows * (call.columns + call.depth)
            flops, elements = 2 * call.rows * weights, weights // (1 if call.format == DENSE else 3) + rest
        case calls.Moe():
            pairs, weights = call.tokens * call.top_k, 3 * call.hidden * call.intermediate
            read = min(pairs, call.experts) * weights // (1 if call.format == DENSE else 3)
            flops, elements = 2 * pairs * weights, read + pairs * (call.hidden + call.intermediate)
        case calls.Attention():
            width = call.batch * (call.head_size + call.value_size)
            flops = 2 * width * call.q_heads * call.queries * call.keys
            elements = width * (call.q_heads * call.queries + call.kv_heads * call.keys)
        case DeltaNet():
            return delta_net.work(call.layer, call.batch, call.batch * call.queries)
        case calls.Rope():
            flops, elements = 0, 2 * call.tokens * (call.q_heads + 2 * call.kv_heads) * call.head_size
        case calls.Norm():
            flops, elements = 0, 4 * call.rows * call.width
        case calls.Gate():
            flops, elements = 0, 3 * call.tokens * call.groups * call.width
        case calls.Embed():
            flops, elements = 0, 2 * call.tokens * call.hidden
        case calls.Sample():
            flops, elements = 0, 4 * call.rows * call.vocabulary
    return flops, elements * call.element_bytes


def _matrices(inputs: Inputs, format: str, rows: int, depth: int, seed: int = 0) -> list[Any]:
    """One for each copy. Large ones recur."""
    size = rows * depth * (inputs.dtype.itemsize if format == DENSE else 1)
    few = replace(inputs, copies=min(inputs.copies, max(_WEIGHT_BYTES // size, 1)))
    if format == DENSE:
        made: list[Any] = list(few.normal(rows, depth, scale=depth**-0.5))
    else:
        made = packed_copies(few, weight_name(format), rows, depth, seed)
    return [made[copy % few.copies] for copy in range(inputs.copies)]


def _linear(call: calls.Linear, inputs: Inputs) -> Call:
    x = inputs.normal(call.rows, call.depth)
    weights = [_matrices(inputs, name, call.columns, call.depth, seed) for seed, name in enumerate(call.formats)]
    if call.paired:
        return lambda i: [truetile.gate_up(x[i], weights[0][i], weights[1][i])]
    residual = inputs.normal(call.rows, call.columns) if call.residual else [None] * inputs.copies
    out_dtype = torch.float32 if call.float32_out else None
    return lambda i: [truetile.linear(x[i], weights[0][i], residual=residual[i], out_dtype=out_dtype)]


def _moe(call: calls.Moe, inputs: Inputs) -> Call:
    x, widening = inputs.normal(call.tokens, call.hidden), (call.experts * call.intermediate, call.hidden)
    matrices = (
        _matrices(inputs, call.router_format, call.experts, call.hidden),
        _matrices(inputs, call.format, *widening, seed=1),
        _matrices(inputs, call.up_format, *widening, seed=2),
        _matrices(inputs, call.down_format, call.experts * call.hidden, call.intermediate, seed=3),
    )
    return lambda i: [truetile.moe(x[i], *(copies[i] for copies in matrices), top_k=call.top_k)]


def _cache(inputs: Inputs, pages: int, page_size: int, heads: int, size: int) -> torch.Tensor:
    """Laid out as the engine's is."""
    return inputs.normal(pages, heads, page_size, size).transpose(2, 3)


def _rope(call: calls.Rope, inputs: Inputs) -> Call:
    q, k, v = (inputs.normal(call.tokens, n, call.head_size) for n in (call.q_heads, call.kv_heads, call.kv_heads))
    spec, places = truetile.Rope(call.rotary_size), inputs.integers(range(call.tokens))
    if not call.cache:
        return lambda i: truetile.rope(q[i], k[i], places, spec)
    table = spec.table(call.tokens, inputs.device)
    keys, values = (_cache(inputs, ceil_div(call.tokens, 16), 16, call.kv_heads, call.head_size) for _ in range(2))

    def run(i: int) -> Outputs:
        rotated = truetile.rope_and_cache(q[i], k[i], v[i], places, spec, keys[i], values[i], places, table=table)
        return rotated, keys[i], values[i]

    return run


def _attention(call: calls.Attention, inputs: Inputs) -> Call:
    def tokens(count: int, heads: int, size: int) -> torch.Tensor:
        shapes = {
            "bshd": (call.batch, count, heads),
            "bhsd": (call.batch, heads, count),
            "ragged": (call.batch * count, heads),
        }
        return inputs.normal(*shapes[call.layout], size)

    def starts(count: int) -> torch.Tensor:
        return inputs.integers(range(0, (call.batch + 1) * count, count))

    q, sizes = tokens(call.queries, call.q_heads, call.head_size), (call.head_size, call.value_size)
    lengths, per_head = inputs.integers([call.keys] * call.batch), inputs.normal(call.q_heads, scale=0.01)[0]
    options: dict[str, Any] = {
        "causal": call.causal,
        "window": call.window or None,
        "soft_cap": 30.0 if call.soft_cap else None,
        "alibi_slopes": per_head if call.alibi_slopes else None,
        "sinks": per_head if call.sinks else None,
    }
    if call.layout == "ragged":
        options |= {"query_starts": starts(call.queries), "max_queries": call.queries}
    if call.page_size:
        pages = call.batch * ceil_div(call.keys, call.page_size)
        k, v = (_cache(inputs, pages, call.page_size, call.kv_heads, size) for size in sizes)
        k, v = (each.to(torch.float8_e5m2) if call.fp8 else each for each in (k, v))
        table = torch.arange(pages, dtype=torch.int32, device=inputs.device).view(call.batch, -1)
        op, options = truetile.paged_attention, options | {"page_table": table, "key_lengths": lengths}
    else:
        k, v = (tokens(call.keys, call.kv_heads, size) for size in sizes)
        if call.layout == "ragged":
            op, options = truetile.ragged_attention, options | {"key_starts": starts(call.keys)}
        else:
            bias = inputs.normal(call.queries, call.keys)[0] if call.bias else None
            op = truetile.attention
            options |= {"layout": call.layout, "key_lengths": lengths if call.padded else None, "bias": bias}
    out = inputs.empty(*q.shape[1:-1], call.value_size)
    return lambda i: [op(q[i], k[i], v[i], out=out[i], **options)]


def _delta_net(call: DeltaNet, inputs: Inputs) -> Call:
    """It writes other slots than it reads, so that a repeat gives the same bits."""
    made = delta_net.made_calls(inputs, call.layer, call.batch, call.queries, 2 * call.batch)
    return lambda i: [truetile.delta_net(*made[i][:-2], tiled_heads=call.tiled_heads), made[i].state[call.batch :]]


def _norm(call: calls.Norm, inputs: Inputs) -> Call:
    (x, residual), weight = (inputs.normal(call.rows, call.width) for _ in range(2)), inputs.normal(call.width)
    return lambda i: truetile.add_rms_norm(x[i], residual[i], weight[i], 1e-6)


def _gate(call: calls.Gate, inputs: Inputs) -> Call:
    x, other = (inputs.normal(call.tokens, call.groups, call.width) for _ in range(2))
    if not call.shared:
        return lambda i: [sigmoid_gate(x[i], other[i])]
    gate = inputs.normal(call.tokens, call.groups, 1)
    return lambda i: [sigmoid_gate(x[i], gate[i], other[i])]


def _embed(call: calls.Embed, inputs: Inputs) -> Call:
    tables = _matrices(inputs, call.format, _TABLE_ROWS, call.hidden)
    token_ids = inputs.integers([token * 389 % _TABLE_ROWS for token in range(call.tokens)])
    return lambda i: [truetile.embed(token_ids, tables[i])]


def _sample(call: calls.Sample, inputs: Inputs) -> Call:
    logits, counting = inputs.normal(call.rows, call.vocabulary, scale=3), inputs.integers(range(call.rows))
    temperature, top_k, top_p = (torch.full((call.rows,), value, device=inputs.device) for value in (0.8, 40, 0.95))
    settings = temperature, top_k.int(), top_p, counting.long(), counting
    return lambda i: [truetile.sample(logits[i], *settings)]


_MAKERS: dict[str, Callable[[Any, Inputs], Call]] = {
    "attention": _attention,
    "delta_net": _delta_net,
    "embed": _embed,
    "gate": _gate,
    "linear": _linear,
    "moe": _moe,
    "norm": _norm,
    "rope": _rope,
    "sample": _sample,
}
