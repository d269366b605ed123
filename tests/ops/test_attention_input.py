"""Attention's answers to bad input, and to empty input."""

import math

import pytest
import torch
from attention_kit import DTYPE, Form, integers, sequences_of, starts

import truetile
from truetile.errors import InputError, UnsupportedError
from truetile.ops.case import same_bits

pytestmark = pytest.mark.usefixtures("poisoned")


def ones(*shape, dtype=DTYPE, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.int32)


GOOD = {
    "attention": {"q": ones(2, 3, 4, 64), "k": ones(2, 5, 2, 64), "v": ones(2, 5, 2, 64)},
    "ragged_attention": {
        "q": ones(3, 4, 64),
        "k": ones(5, 2, 64),
        "v": ones(5, 2, 64),
        "query_starts": indices(3),
        "key_starts": indices(3),
    },
    "paged_attention": {
        "q": ones(2, 4, 64),
        "k_cache": ones(3, 16, 2, 64),
        "v_cache": ones(3, 16, 2, 64),
        "page_table": indices(2, 1),
        "key_lengths": indices(2),
    },
}
FP8_CACHES = {name: ones(3, 16, 2, 64).to(torch.float8_e5m2) for name in ("k_cache", "v_cache")}

BAD_ANYWHERE = [
    {"q": ones(4, 64)},
    {"q": [1.0]},
    {"causal": "upper"},
    {"causal": torch.tensor(True)},
    {"causal": torch.tensor([True, False])},
    {"window": 0},
    {"window": (-1, -1)},
    {"window": (1, 2, 3)},
    {"window": 2.5},
    {"scale": math.nan},
    {"scale": "1"},
    {"soft_cap": 0.0},
    {"soft_cap": math.inf},
    {"soft_cap": 1e39},
    {"scale": 1e39},
    {"alibi_slopes": ones(3)},
    {"alibi_slopes": ones(5, 4)},
    {"sinks": ones(2)},
    {"sinks": indices(4)},
    {"sinks": ones(4, device="meta")},
    {"out": ones(1, 64)},
]
BAD = {
    "attention": [
        {"layout": "sbhd"},
        {"q": indices(2, 3, 4, 64)},
        {"q": ones(2, 3, 3, 64)},
        {"k": ones(1, 5, 2, 64)},
        {"k": ones(2, 5, 2, 32)},
        {"k": ones(2, 5, 2, 64, dtype=torch.float16)},
        {"k": ones(2, 5, 2, 64, device="meta")},
        {"v": ones(2, 4, 2, 64)},
        {"query_lengths": indices(3)},
        {"key_lengths": ones(2)},
        {"key_lengths": [5, 5]},
        {"bias": ones(2, 4, 3, 4)},
        {"bias": ones(3, 5, dtype=torch.bool)},
        {"out": ones(2, 3, 4, 64, dtype=torch.float16)},
        {"out": ones(64).expand(2, 3, 4, 64)},
    ],
    "ragged_attention": [
        {"k": ones(5, 2, 32)},
        {"v": ones(5, 1, 64)},
        {"query_starts": ones(3)},
        {"query_starts": indices(0), "key_starts": indices(0)},
        {"key_starts": indices(2)},
        {"max_queries": -1},
        {"work": {}},
    ],
    "paged_attention": [
        {"k_cache": ones(3, 16, 2, 32)},
        {"k_cache": ones(3, 16, 2, 64, dtype=torch.float16)},
        {"v_cache": ones(3, 8, 2, 64)},
        {"v_cache": FP8_CACHES["v_cache"]},
        {"page_table": indices(3, 1)},
        {"page_table": indices(2, 1, 1)},
        {"page_table": ones(2, 1)},
        {"key_lengths": indices(3)},
        {"key_lengths": None},
        {"query_starts": indices(2)},
        {"key_starts": indices(3)},
        {"k_scale": 2.0},
        {"k_scale": math.nan, **FP8_CACHES},
        {"v_scale": 1e39, **FP8_CACHES},
        {"v_scale": ones(2, dtype=torch.float32), **FP8_CACHES},
        {"max_queries": 1.5},
        {"workspace_bytes": -1},
    ],
}


@pytest.mark.parametrize(
    ("op", "changes"),
    [(op, changes) for op in GOOD for changes in BAD_ANYWHERE + BAD[op]],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_an_error_names_the_argument_in_one_line(op, changes, references):
    getattr(truetile, op)(**GOOD[op])
    with pytest.raises(InputError, match=rf"^{next(iter(changes))} [^\n]*$"):
        getattr(truetile, op)(**GOOD[op] | changes)


def test_an_error_names_each_allowed_type_once():
    with pytest.raises(InputError, match=r"^bias must be float16 or bfloat16 or float32, and is bool$"):
        truetile.attention(**GOOD["attention"], bias=ones(3, 5, dtype=torch.bool))


@pytest.mark.parametrize("op", GOOD)
@pytest.mark.parametrize("index", range(3), ids=list("qkv"))
def test_an_out_that_overlaps_an_input_by_one_element_is_refused(op, index, references):
    (name, given), q = list(GOOD[op].items())[index], GOOD[op]["q"]
    memory = ones(given.numel() + q.numel())
    arguments = GOOD[op] | {name: memory[: given.numel()].view_as(given)}
    with pytest.raises(InputError, match=f"^out lies within the memory of {name[0]}"):
        getattr(truetile, op)(**arguments, out=memory[given.numel() - 1 : -1].view_as(q))
    assert (memory == 1).all()
    getattr(truetile, op)(**arguments, out=memory[given.numel() :].view_as(q))


def test_an_out_that_is_another_view_of_q_or_the_bias_or_among_the_keys_is_refused():
    q, k, v = ones(3, 1, 4, 4, 4)
    with pytest.raises(InputError, match=r"^out lies within the memory of q"):
        truetile.attention(q, k, v, out=q.transpose(1, 2))
    with pytest.raises(InputError, match=r"^out lies within the memory of bias"):
        truetile.attention(q, k, k, bias=v, out=v)
    q, k, v = ones(1, 4, 3, 4, 4).unbind(2)
    with pytest.raises(InputError, match=r"^out lies within the memory of k"):
        truetile.attention(q, k, v, out=q)


@pytest.mark.parametrize("op", GOOD)
def test_out_may_be_q_itself(op, anywhere):
    (sequence,) = sequences_of([(20, 150)], anywhere)
    q, k, v = sequence
    q, *rest = {
        "attention": (q[None], k[None], v[None]),
        "ragged_attention": (q, k, v, starts([20], anywhere), starts([150], anywhere)),
        "paged_attention": (q[None], *Form("paged").cache([sequence]), integers([150], anywhere)),
    }[op]
    apart = getattr(truetile, op)(q, *rest)
    assert getattr(truetile, op)(q, *rest, out=q) is q and same_bits(q, apart)


def test_too_wide_a_head_is_refused():
    with pytest.raises(UnsupportedError, match="v has a head size of 520"):
        truetile.attention(**GOOD["attention"] | {"v": ones(2, 5, 2, 520)})


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_an_input_that_needs_a_gradient_is_refused(name, references):
    arguments = GOOD["attention"] | {name: GOOD["attention"][name].clone().requires_grad_()}
    with pytest.raises(UnsupportedError, match=f"{name} requires a gradient"):
        truetile.attention(**arguments)
    with torch.no_grad():
        assert (truetile.attention(**arguments) == 1).all()


def test_too_long_a_sequence_is_refused(device):
    q, k = ones(1, 1, 4, 64, device=device), ones(64, device=device).expand(1, 2**28, 1, 64)
    with pytest.raises(UnsupportedError, match="a sequence may hold at most"):
        truetile.attention(q, k, k)


def assert_nothing_seen(result, shape, lse_shape):
    out, lse = result
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (shape, DTYPE, lse_shape, torch.float32)
    assert (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "keys"), [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)]
)
def test_empty_dense(batch, queries, heads, keys, anywhere):
    q, k = ones(batch, queries, heads, 64, device=anywhere), ones(batch, keys, 1, 64, device=anywhere)
    assert_nothing_seen(truetile.attention(q, k, k, return_lse=True), q.shape, (batch, heads, queries))


@pytest.mark.parametrize(
    ("queries", "keys", "query_starts"), [(0, 0, [0]), (3, 5, [0]), (0, 5, [0, 0]), (3, 0, [0, 3])]
)
def test_empty_ragged(queries, keys, query_starts, anywhere):
    q, k = ones(queries, 4, 64, device=anywhere), ones(keys, 1, 64, device=anywhere)
    bounds = integers(query_starts, anywhere)
    assert_nothing_seen(truetile.ragged_attention(q, k, k, bounds, bounds, return_lse=True), q.shape, (4, queries))


@pytest.mark.parametrize(("batch", "pages", "width"), [(0, 3, 1), (2, 0, 1), (2, 3, 0)])
def test_empty_paged(batch, pages, width, anywhere):
    q, cache = ones(batch, 4, 64, device=anywhere), ones(pages, 16, 1, 64, device=anywhere)
    table, lengths = indices(batch, width).to(anywhere), indices(batch).to(anywhere)
    assert_nothing_seen(truetile.paged_attention(q, cache, cache, table, lengths, return_lse=True), q.shape, (4, batch))


def test_padded_queries_are_zero_in_a_new_output_and_untouched_in_a_given_one(anywhere):
    q, k = ones(2, 3, 4, 64, device=anywhere), ones(2, 5, 1, 64, device=anywhere)
    lengths = {"query_lengths": integers([1, 3], anywhere), "key_lengths": integers([5, 5], anywhere)}
    new, given = truetile.attention(q, k, k, **lengths), truetile.attention(q, k, k, **lengths, out=q * 7)
    assert new[..., 0, 0].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert given[..., 0, 0].tolist() == [[1, 7, 7], [1, 1, 1]]
