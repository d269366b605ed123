"""Attention's cases. Outputs are float32, so that plans are compared before the last rounding."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from truetile.ops.attention.api import attention, paged_attention, ragged_attention
from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.planning import ceil_div
from truetile.runtime.device import cpu_as

Heads = tuple[int, int, int, int]  # query heads, KV heads, head size, value size


def trial_of(op: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Trial:
    """A call of one of the three ops, checked with its log-sum-exp."""
    q, _, v = tensors[:3]

    def run() -> Sequence[torch.Tensor]:
        fresh = torch.zeros if "query_lengths" in options else torch.empty  # padded queries' rows are left alone
        out = fresh((*q.shape[:-1], v.shape[-1]), device=q.device)
        return op(*tensors, **options, return_lse=True, out=out)

    def widened(value: Any) -> Any:
        return value.to("cpu", torch.float64 if value.dtype == q.dtype else None) if torch.is_tensor(value) else value

    def exact() -> Sequence[torch.Tensor]:
        on_cpu = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}
        with cpu_as(None):
            return op(*map(widened, tensors), **on_cpu, return_lse=True)

    return Trial(run, exact, TOLERANCE[q.dtype])


def _with_part(trial: Trial, alone: Trial, rows: slice) -> Trial:
    """Only the output is compared, since the log-sum-exp has its tokens on another axis."""
    return replace(trial, part=Part(lambda: alone.run()[:1], rows))


def qkv(
    draw: Draw, heads: Heads, dtype: torch.dtype, queries: Sequence[int], keys: Sequence[int]
) -> list[torch.Tensor]:
    q_heads, kv_heads, head_size, value_size = heads
    shapes = ((*queries, q_heads, head_size), (*keys, kv_heads, head_size), (*keys, kv_heads, value_size))
    return [draw.normal(*shape, dtype=dtype) for shape in shapes]


def integers(values: Sequence[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return integers([0, *accumulate(lengths)], device)


def paged_inputs(
    draw: Draw, heads: Heads, dtype: torch.dtype, page_size: int, queries: Sequence[int], keys: Sequence[int]
) -> list[torch.Tensor]:
    """The positional arguments of `paged_attention`, over shuffled pages that hold NaN wherever no key lies."""
    width = max(ceil_div(max(keys), page_size), 2)
    q, k, v = qkv(draw, heads, dtype, [sum(queries)], [len(keys) * width, page_size])
    table, lengths = draw.permutation(len(k)).view(len(keys), width), integers(keys, draw.device)
    unused = torch.empty(k.shape[:2], dtype=torch.bool, device=draw.device)
    unused[table] = torch.arange(width * page_size, device=draw.device).view(width, page_size) >= lengths[:, None, None]
    k[unused] = v[unused] = torch.nan
    return [q, k, v, table, lengths, starts(queries, draw.device)]


def _dense(
    heads: Heads, dtype: torch.dtype, queries: int, keys: int, **options: Any
) -> Callable[[torch.device], Trial]:
    def build(device: torch.device) -> Trial:
        tensors = qkv(Draw(device), heads, dtype, [2, queries], [2, keys])
        second = trial_of(attention, *(tensor[1:] for tensor in tensors), **options)
        return _with_part(trial_of(attention, *tensors, **options), second, slice(1, None))

    return build


def _paged(
    heads: Heads, dtype: torch.dtype, page_size: int, queries: Sequence[int], keys: Sequence[int], **options: Any
) -> Callable[[torch.device], Trial]:
    def build(device: torch.device) -> Trial:
        inputs = paged_inputs(Draw(device), heads, dtype, page_size, queries, keys)
        if "k_scale" in options:
            inputs[1:3] = (cache.to(torch.float8_e5m2) for cache in inputs[1:3])
        trial = trial_of(paged_attention, *inputs, max_queries=max(queries), **options)
        if len(queries) == 1:
            return trial
        # The last query of the second sequence, as a decode step of its own.
        (q, k, v, table, lengths, _), last = inputs, slice(sum(queries[:2]) - 1, sum(queries[:2]))
        alone = (q[last], k, v, table[1:2], lengths[1:2].clone(), starts([1], device))
        return _with_part(trial, trial_of(paged_attention, *alone, max_queries=1, **options), last)

    return build


def _padded_head_major(device: torch.device) -> Trial:
    tensors = qkv(Draw(device), (2, 2, 72, 72), torch.float16, [3, 70], [3, 150])
    lengths = {"query_lengths": integers([70, 0, 9], device), "key_lengths": integers([131, 20, 4], device)}
    for tensor, name in zip(tensors, ("query_lengths", "key_lengths", "key_lengths"), strict=True):
        tensor[torch.arange(tensor.shape[1], device=device) >= lengths[name][:, None]] = torch.nan
    head_major = (tensor.transpose(1, 2).contiguous() for tensor in tensors)
    return trial_of(attention, *head_major, layout="bhsd", causal="top_left", **lengths)


def _ragged(device: torch.device) -> Trial:
    queries, keys = [3, 0, 140, 17], [150, 5, 140, 9]
    tensors = qkv(Draw(device), (3, 1, 128, 128), torch.bfloat16, [sum(queries)], [sum(keys)])
    return trial_of(ragged_attention, *tensors, starts(queries, device), starts(keys, device), causal=True)


def _every_extra(device: torch.device) -> Trial:
    draw = Draw(device)
    return trial_of(
        attention,
        *qkv(draw, (4, 2, 32, 32), torch.bfloat16, [2, 40], [2, 300]),
        window=(150, 3),
        soft_cap=5.0,
        bias=draw.normal(2, 1, 40, 300, dtype=torch.float32),
        alibi_slopes=draw.normal(2, 4, dtype=torch.float32).abs() / 20,
        sinks=draw.normal(4, dtype=torch.float32),
    )


CASES = [
    Case("dense", _dense((2, 2, 64, 64), torch.bfloat16, 70, 200)),
    Case("dense-causal-192-128", _dense((2, 1, 192, 128), torch.bfloat16, 140, 150, causal=True)),
    Case("dense-every-extra", _every_extra),
    Case("padded-head-major", _padded_head_major),
    Case("ragged", _ragged),
    Case("paged-decode", _paged((8, 2, 128, 128), torch.bfloat16, 16, [1, 1, 1, 1], [5, 1300, 17, 0])),
    Case("paged-mixed", _paged((3, 1, 64, 64), torch.bfloat16, 128, [150, 1, 4], [270, 900, 131])),
    Case("paged-prefill-128", _paged((4, 1, 128, 128), torch.bfloat16, 16, [40], [150])),
    Case("paged-window-odd-pages", _paged((7, 1, 96, 96), torch.float16, 5, [1, 20], [420, 50], window=200)),
    Case("paged-fp8", _paged((4, 1, 64, 64), torch.bfloat16, 32, [1, 12], [300, 140], k_scale=0.7, v_scale=3.0)),
    Case("paged-float32", _paged((2, 1, 40, 40), torch.float32, 16, [1, 20], [150, 30])),
    Case("paged-decode-256", _paged((8, 1, 256, 256), torch.bfloat16, 16, [1], [300])),
    Case("paged-prefill-256", _paged((8, 1, 256, 256), torch.bfloat16, 16, [20], [140])),
    Case("paged-decode-512", _paged((8, 1, 512, 512), torch.bfloat16, 16, [1], [140])),
    Case("paged-prefill-512", _paged((8, 1, 512, 512), torch.bfloat16, 16, [9], [40])),
]
