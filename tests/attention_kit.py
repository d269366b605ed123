"""For attention's tests: sequences, the forms in which an op takes them, and a formula that shares no op's code."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import truetile
from truetile.ops.attention.plan import Pipeline
from truetile.planning import ceil_div, choosing
from truetile.runtime.device import INTERPRETING, arch_of, cpu_as

# Tests keep to these where they can, since each other choice is another compile on a GPU.
HEADS, SIZE, DTYPE = (4, 1), 64, torch.bfloat16

interpreted = pytest.mark.skipif(not INTERPRETING, reason="plans for another chip, so it needs the interpreter")


class Sequence(NamedTuple):
    """Each tensor is (tokens, heads, size)."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor


def sequences_of(lengths, device, heads=HEADS, sizes=(SIZE, SIZE), dtype=DTYPE, seed=0):
    """A random sequence for each (queries, keys)."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    return [
        Sequence(normal(queries, heads[0], sizes[0]), *(normal(keys, heads[1], size) for size in sizes))
        for queries, keys in lengths
    ]


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts(lengths, device):
    return integers([0, *accumulate(lengths)], device)


def keys_ahead(queries, keys, causal, device):
    """(queries, keys): how far each key lies past each query."""
    first = 0 if causal == "top_left" else keys - queries
    return torch.arange(keys, device=device) - torch.arange(first, first + queries, device=device)[:, None]


def visible(queries, keys, device, causal=False, window=None):
    ahead = keys_ahead(queries, keys, causal, device)
    left, right = (window - 1, window - 1) if isinstance(window, int) else window or (None, None)
    most_ahead = 0 if causal else math.inf if right is None else right
    return (ahead <= most_ahead) & (ahead >= (-math.inf if left is None else -left))


def formula(sequences, dtype=torch.float64, *, causal=False, window=None, scale=None, **extras):
    """Attention with every step in `dtype`: (tokens, heads, size) and the log-sum-exp as (tokens, heads)."""
    outs, sums = [], []
    for index, sequence in enumerate(sequences):
        q, k, v = (tensor.to(dtype).transpose(0, 1) for tensor in sequence)
        (heads, queries, size), keys = q.shape, k.shape[1]
        k = (k * extras.get("k_scale", 1.0)).repeat_interleave(heads // len(k), 0)
        v = (v * extras.get("v_scale", 1.0)).repeat_interleave(heads // len(v), 0)
        logits = q @ k.mT * (size**-0.5 if scale is None else scale)
        if "soft_cap" in extras:
            logits = (logits / extras["soft_cap"]).tanh() * extras["soft_cap"]
        if "bias" in extras:
            logits = logits + extras["bias"].expand(len(sequences), -1, -1, -1)[index, :, :queries, :keys].to(dtype)
        if "alibi_slopes" in extras:
            slopes = extras["alibi_slopes"].expand(len(sequences), heads)[index, :, None, None].double()
            logits = logits - (slopes * keys_ahead(queries, keys, causal, q.device).abs()).to(dtype)
        logits = logits.masked_fill(~visible(queries, keys, q.device, causal, window), -math.inf)
        sinks = extras.get("sinks", q.new_full((heads,), -math.inf)).to(dtype)
        logits = torch.cat([logits, sinks[:, None, None].expand(heads, queries, 1)], 2)
        weights = logits.softmax(2).masked_fill(logits == -math.inf, 0)
        outs.append((weights[..., :keys] @ v).transpose(0, 1))
        sums.append(logits.logsumexp(2).T)
    return torch.cat(outs), torch.cat(sums)


def assert_right(out, lse, sequences, **options):
    """The output errs at most twice as much as plain PyTorch in its type. The log-sum-exp is good to float32."""
    exact, exact_lse = formula(sequences, **options)
    plain, _ = formula(sequences, sequences[0].q.dtype, **options)
    assert out.shape == exact.shape
    assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max()
    if lse is not None:
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)


@dataclass(frozen=True)
class Form:
    """How sequences are laid out in memory."""

    kind: str  # "dense", "padded", "ragged", "paged", or "uniform": paged, with as many queries in each sequence
    layout: str = "bshd"
    page_size: int = 16  # 0 gives each sequence one page, and the table one axis
    storage: str = "own"  # or "fused": K and V interleaved, as in vLLM; "sliced" or "unaligned" from wider rows
    shift: int = 0  # the left padding of the first sequence in its pages; each next one has a key more
    cache_dtype: torch.dtype | None = None
    filler: float = math.nan  # what all memory outside the sequences holds

    def stored(self, tensor):
        if self.storage in ("own", "fused"):
            return tensor.contiguous()
        margin, size = 8 if self.storage == "sliced" else 1, tensor.shape[-1]
        wider = torch.full((*tensor.shape[:-1], size + 2 * margin), self.filler, device=tensor.device)
        return wider.to(tensor.dtype)[..., margin:-margin].copy_(tensor)

    def stored_pair(self, k, v):
        if self.storage == "fused":
            both = torch.cat([k, v], -1).to(self.cache_dtype or k.dtype).transpose(-2, -3).contiguous()
            return both.transpose(-2, -3).split([k.shape[-1], v.shape[-1]], -1)
        return (self.stored(tensor.to(self.cache_dtype or tensor.dtype)) for tensor in (k, v))

    def shifts(self, count):
        return [self.shift and self.shift + index for index in range(count)]

    def cache(self, sequences):
        """(k_cache, v_cache, page_table), with shuffled pages. Spare entries of the table point at a page of filler."""
        ends = [shift + len(each.k) for shift, each in zip(self.shifts(len(sequences)), sequences, strict=True)]
        page_size, device = self.page_size or max(ends) + 3, sequences[0].q.device
        counts = [max(ceil_div(end, page_size), 1) for end in ends]
        spare, *pages = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(1)).split([1, *counts])
        table = pad_sequence(pages, batch_first=True, padding_value=spare.item()).to(device)
        k, v = (like.new_full((sum(counts) + 1, page_size, *like.shape[1:]), self.filler) for like in sequences[0][1:])
        for row, end, sequence in zip(table, ends, sequences, strict=True):
            keys = torch.arange(end - len(sequence.k), end, device=device)
            places = row[keys // page_size], keys % page_size
            k[places], v[places] = sequence.k, sequence.v
        return *self.stored_pair(k, v), (table if self.page_size else table[:, 0]).int()

    def attend(self, sequences, *, causal=False, out_dtype=torch.float32, return_lse=True, **options):
        """Call the op that takes this form, and give its results as `formula` does."""
        device = sequences[0].q.device
        queries, keys = [len(each.q) for each in sequences], [len(each.k) for each in sequences]
        batched = self.kind in ("dense", "padded", "uniform")

        def joined(tensors):
            if batched:
                return pad_sequence(tensors, batch_first=True, padding_value=self.filler)
            return torch.cat([*tensors, tensors[0].new_full((3, *tensors[0].shape[1:]), self.filler)])

        def in_layout(tensor):
            return tensor.transpose(1, 2) if self.layout == "bhsd" else tensor

        def apart(tensor):
            if batched:
                return torch.cat([rows[:count] for rows, count in zip(tensor, queries, strict=True)])
            return tensor[: sum(queries)]

        q = self.stored(in_layout(joined([each.q for each in sequences])))
        if self.kind in ("paged", "uniform"):
            op, rest = truetile.paged_attention, [*self.cache(sequences), integers(keys, device)]
            if self.shift:
                options["key_starts"] = integers(self.shifts(len(keys)), device)
        else:
            op = truetile.attention if batched else truetile.ragged_attention
            rest = [*self.stored_pair(*(in_layout(joined([each[i] for each in sequences])) for i in (1, 2)))]
        if not batched:
            options |= {"query_starts": starts(queries, device), "max_queries": max(queries)}
        if self.kind == "ragged":
            options["key_starts"] = starts(keys, device)
        if self.kind == "padded":
            options |= {"query_lengths": integers(queries, device), "key_lengths": integers(keys, device)}
        if self.layout != "bshd":
            options["layout"] = self.layout
        if out_dtype is not None:
            options["out"] = q.new_full((*q.shape[:-1], rest[1].shape[-1]), math.nan, dtype=out_dtype)
        result = op(q, *rest, causal=causal, return_lse=return_lse, **options)
        out, lse = result if return_lse else (result, None)
        return apart(in_layout(out)), None if lse is None else apart(lse.mT)


def case(*values):
    """A parameter set, which needs a GPU if it names the scheduled pipeline."""
    return pytest.param(*values, marks=[pytest.mark.gpu] if "scheduled" in values else [])


@contextmanager
def running(way, device):
    """Run attention as the "reference", by the planner's "rule", or on the named pipeline. Yields the device to use."""
    if way == "reference":
        with cpu_as(None):
            yield torch.device("cpu")
        return
    arch = arch_of(device)
    if not {Pipeline.SCHEDULED: arch.gluon, Pipeline.DESCRIPTORS: arch.copy_engine}.get(way, True):
        pytest.skip(f"{arch.name} has no {way} pipeline")

    def first_on_pipeline(op, problem, default, candidates):
        if op != "attention" or way == "rule":
            return default
        eligible = [plan for plan in (default, *candidates) if plan.pipeline == way]
        assert eligible, default.why
        return eligible[0]

    with choosing(first_on_pipeline):
        yield device


def split_queries(work):
    """How many queries had their keys split, in the one list that a `WorkLists` holds."""
    (built,) = work._built.values()
    return built.entries[1].item()
