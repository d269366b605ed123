"""The FlashAttention drop-ins. The kernels have their own tests, so most of these run on the references."""

import inspect
import math
import random

import pytest
import torch
from attention_kit import DTYPE, Form, Sequence, assert_right, integers, sequences_of, starts

import truetile
from truetile.compat import flash_attn as fa
from truetile.errors import InputError, UnsupportedError
from truetile.ops.case import same_bits

pytestmark = pytest.mark.usefixtures("poisoned")

SHARED = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
VARLEN = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv, {SHARED}",
    "flash_attn_kvpacked_func": f"q, kv, {SHARED}",
    "flash_attn_varlen_func": f"q, k, v, {VARLEN}, {SHARED}, block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {SHARED}",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {VARLEN}, {SHARED}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}
WITHOUT_CACHE = list(SIGNATURES)[:-1]
SLOPES = torch.tensor([0.02, 0.1, 0.2, 0.4])
# Their arguments, and what those mean in ours.
OPTIONS = [
    ({}, {}),
    ({"causal": True, "softmax_scale": 0.3}, {"causal": True, "scale": 0.3}),
    ({"window_size": (2, 1), "softcap": 1.5}, {"window": (2, 1), "soft_cap": 1.5}),
    ({"window_size": torch.tensor([3, 9]), "causal": True}, {"window": (3, 0)}),
    ({"window_size": (-1, 0), "alibi_slopes": SLOPES}, {"causal": True, "alibi_slopes": SLOPES}),
    ({"window_size": (0, -1), "softcap": -1.0}, {"window": (0, None)}),
]


@pytest.mark.parametrize("name", fa.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def inputs_for(name, device="cpu", heads=(4, 2)):
    """Sequences, and the positional arguments that give them to this function."""
    varlen, packs_q = "varlen" in name, "qkvpacked" in name
    lengths = [(7, 4), (0, 3), (5, 11)] if varlen else [(7, 4)] * 2
    if packs_q:
        lengths, heads = [(queries, queries) for queries, _ in lengths], (4, 4)
    sequences = sequences_of(lengths, device, heads)
    tensors = [(torch.cat if varlen else torch.stack)(each) for each in zip(*sequences, strict=True)]
    if "packed" in name:
        tensors = [torch.stack(tensors, -3)] if packs_q else [tensors[0], torch.stack(tensors[1:], -3)]
    counts = list(zip(*lengths, strict=True))[: (1 if packs_q else 2) * varlen]
    return sequences, [*tensors, *(starts(each, device) for each in counts), *map(max, counts)]


def assert_follows(out, lse, sequences, **options):
    assert out.dtype == DTYPE and lse.dtype == torch.float32 and not lse.isneginf().any()
    lse = lse.mT.flatten(0, -2)
    assert_right(out.flatten(0, -3), lse.where(lse != math.inf, -math.inf), sequences, **options)


@pytest.mark.parametrize("name", WITHOUT_CACHE)
@pytest.mark.parametrize(("theirs", "ours"), OPTIONS)
def test_each_form_with_each_option(theirs, ours, name, references):
    sequences, inputs = inputs_for(name)
    out, lse, probabilities = getattr(fa, name)(*inputs, **theirs, deterministic=True, return_attn_probs=True)
    assert_follows(out, lse, sequences, **ours)
    assert probabilities.numel() == 0
    assert same_bits(getattr(fa, name)(*inputs, **theirs), out)


@pytest.mark.parametrize("name", ["flash_attn_kvpacked_func", "flash_attn_varlen_func"])
def test_a_row_with_no_keys_is_zero_with_an_lse_of_plus_infinity(name, anywhere):
    sequences, inputs = inputs_for(name, anywhere, (4, 1))
    out, lse, _ = getattr(fa, name)(*inputs, causal=True, return_attn_probs=True)
    assert (out.flatten(0, -3)[:3] == 0).all() and (lse[..., :3] == math.inf).all()
    assert_follows(out, lse, sequences, causal=True)


def test_varlen_with_a_block_table(anywhere):
    sequences = sequences_of([(3, 40), (1, 17)], anywhere)
    k, v, table = Form("paged").cache(sequences)
    q, bounds = torch.cat([each.q for each in sequences]), (starts([3, 1], anywhere), starts([40, 17], anywhere))
    out, lse, _ = fa.flash_attn_varlen_func(
        q, k, v, *bounds, 3, 40, causal=True, return_attn_probs=True, block_table=table
    )
    assert_follows(out, lse, sequences, causal=True)


def rotated(x, positions, cos, sin, interleaved):
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    wide, cos, sin = x.float(), cos[positions, None].float(), sin[positions, None].float()
    a, b = wide[..., first], wide[..., second]
    wide[..., first], wide[..., second] = a * cos - b * sin, a * sin + b * cos
    return wide.to(x.dtype)


def check_kvcache(device, theirs, ours, *, queries, new, rotary, interleaved, place, leftpad, same_length=False):
    """Two sequences in caches with room for 48 keys. `place` is "rows", "cache_batch_idx" or "block_table"."""
    ends, pads = [21, 21] if same_length else [30, 14], [4, 14] if leftpad else [0, 0]
    old, fresh = sequences_of([(0, 48)] * 4, "cpu"), sequences_of([(queries, new)] * 2, "cpu", seed=1)
    rows = [3, 1] if place != "rows" else [0, 1]
    angles = torch.rand((48, rotary // 2), generator=torch.Generator().manual_seed(2)) * 6
    turn = angles.cos().to(DTYPE), angles.sin().to(DTYPE), interleaved
    before = [torch.stack([each[index] for each in old]) for index in (1, 2)]
    k_after, v_after = (cache.clone() for cache in before)
    sequences = []
    for row, pad, end, (q, k, v) in zip(rows, pads, ends, fresh, strict=True):
        advance = "causal" in ours or "window" in ours
        k_after[row, end : end + new], v_after[row, end : end + new] = rotated(k, end + torch.arange(new), *turn), v
        q = rotated(q, end + torch.arange(queries) * advance, *turn)
        sequences.append(Sequence(q, k_after[row, pad : end + new], v_after[row, pad : end + new]))

    arguments = {"cache_seqlens": 21 if same_length else integers(ends, "cpu"), **theirs}
    if place != "rows":
        arguments[place] = (torch.arange(12).view(4, 3) if place == "block_table" else torch.arange(4))[rows].int()
    if leftpad:
        arguments["cache_leftpad"] = integers(pads, "cpu")
    if rotary:
        arguments |= {"rotary_cos": turn[0], "rotary_sin": turn[1], "rotary_interleaved": interleaved}
    arguments |= dict(zip("qkv" if new else "q", map(torch.stack, zip(*fresh, strict=True)), strict=False))
    arguments = {name: value.to(device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    k_cache, v_cache = (each.to(device).view(-1, 16 if place == "block_table" else 48, 1, 64) for each in before)
    out, lse = fa.flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, return_softmax_lse=True, **arguments)

    # Products of two bf16 numbers are exact in float32, so a rotation has one right answer.
    assert torch.equal(k_cache.cpu().view_as(k_after), k_after) and torch.equal(v_cache.cpu().view_as(v_after), v_after)
    assert_follows(out.cpu(), lse.cpu(), sequences, **ours)


@pytest.mark.parametrize("seed", range(60))
def test_kvcache_conventions(seed, references):
    rng = random.Random(seed)
    new = rng.choice([0, 1, 3, 3])
    check_kvcache(
        "cpu",
        *OPTIONS[seed % len(OPTIONS)],
        queries=rng.choice([1, 3, 3, 5]),
        new=new,
        rotary=rng.choice([0, 16, 64]) if new else 0,
        interleaved=rng.random() < 0.5,
        place=rng.choice(["rows", "cache_batch_idx", "block_table"]),
        leftpad=rng.random() < 0.4,
        same_length=rng.random() < 0.3,
    )


@pytest.mark.parametrize(
    ("new", "rotary", "place", "leftpad"),
    [(3, 0, "block_table", False), (3, 64, "block_table", False), (2, 16, "cache_batch_idx", True)],
)
def test_kvcache_on_the_kernels(new, rotary, place, leftpad, device):
    check_kvcache(
        device, *OPTIONS[1], queries=3, new=new, rotary=rotary, interleaved=True, place=place, leftpad=leftpad
    )


def test_kvcache_has_the_bits_of_paged_attention_however_it_is_split(device):
    (sequence,) = sequences_of([(1, 400)], device)
    (k, v, table), q, length = Form("paged").cache([sequence]), sequence.q[None], integers([400], device)
    paged = truetile.paged_attention(q, k, v, table, length)
    for splits in (0, 1, 7):  # without cache_seqlens, the whole cache counts
        assert same_bits(
            fa.flash_attn_with_kvcache(*(x[None] for x in sequence), causal=True, num_splits=splits), paged
        )


@pytest.mark.parametrize("paged", [False, True])
def test_kvcache_writes_nothing_outside_a_sequences_own_pages(paged, anywhere):
    memory = torch.zeros((2, 5, 16, 1, 64), dtype=DTYPE, device=anywhere)
    q, k = (torch.ones((5, 2, heads, 64), dtype=DTYPE, device=anywhere) for heads in (4, 1))
    pages, ends = integers([0, 2, -1, 3, 1], anywhere), integers([15, -1, 3, 3, 2**31 - 1], anywhere)
    place = {"block_table": pages[:, None]} if paged else {"cache_batch_idx": pages}
    out = fa.flash_attn_with_kvcache(q, *memory[:, 1:4], k, k, cache_seqlens=ends, causal=True, **place)
    assert out.isfinite().all()
    assert memory.any(-1).nonzero()[:, :3].tolist() == [[0, 1, 15], [0, 3, 0], [1, 1, 15], [1, 3, 0]]


@pytest.mark.gpu
def test_kvcache_decodes_in_a_graph(device):
    (sequence,) = sequences_of([(8, 8)], device)
    cos, sin = torch.rand((2, 32, 32), device=device).to(DTYPE)
    token, end = [tensor[None, :1].clone() for tensor in sequence], integers([0], device)
    whole_caches, caches = torch.zeros((2, 2, 2, 16, 1, 64), dtype=DTYPE, device=device)
    options = {"cache_seqlens": end, "block_table": integers([[1, 0]], device), "causal": True}

    def call(q, k, v, caches):
        return fa.flash_attn_with_kvcache(q, *caches, k, v, cos, sin, **options)

    whole = call(*(tensor[None] for tensor in sequence), whole_caches)
    call(*token, caches)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call(*token, caches)
    for position in range(8):
        for held, tensor in zip(token, sequence, strict=True):
            held.copy_(tensor[position])
        end.fill_(position)
        graph.replay()
        assert same_bits(out[0, 0], whole[0, position])


@pytest.mark.parametrize("name", WITHOUT_CACHE)
def test_dropout_and_gradients_are_refused_by_name(name, references):
    _, (first, *rest) = inputs_for(name)
    with pytest.raises(UnsupportedError, match=r"^dropout_p"):
        getattr(fa, name)(first, *rest, dropout_p=0.1)
    with pytest.raises(UnsupportedError, match=f"^{SIGNATURES[name].partition(',')[0]} requires a gradient"):
        getattr(fa, name)(first.requires_grad_(), *rest)


NEW, ANGLES, PAIR = torch.ones(2, 1, 1, 64, dtype=DTYPE), torch.ones(16, 8), torch.zeros(2, dtype=torch.int32)
APPENDING = {"k": NEW, "v": NEW, "cache_seqlens": 0}


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("window_size", {"window_size": 3}),
        ("window_size", {"window_size": (1.5, 0)}),
        ("softcap", {"softcap": math.nan}),
        ("num_splits", {"num_splits": -1}),
        ("num_splits", {"num_splits": torch.tensor(1.0)}),
        ("num_splits", {"num_splits": PAIR}),
        ("cache_seqlens", {"cache_seqlens": PAIR.numpy()}),
        ("k_cache", {"k_cache": NEW[:1], "v_cache": NEW[:1]}),
        ("k_cache", {"k_cache": NEW.to(torch.float8_e5m2)}),
        ("cache_seqlens", {"cache_seqlens": PAIR[:1]}),
        ("cache_seqlens", {"cache_seqlens": 1.5}),
        ("cache_seqlens", {"k": NEW, "v": NEW}),
        ("cache_seqlens is 17", {"cache_seqlens": 17}),
        ("cache_leftpad", {"cache_leftpad": PAIR.float()}),
        ("cache_batch_idx", {"cache_batch_idx": PAIR, "block_table": PAIR[:, None]}),
        ("block_table", {"block_table": PAIR}),
        ("only one of k and v", {"k": NEW}),
        ("k has 17", {**APPENDING, "k": NEW.repeat(1, 17, 1, 1), "v": NEW.repeat(1, 17, 1, 1)}),
        ("v", {**APPENDING, "v": NEW[:1]}),
        ("rotary_cos", {"rotary_cos": ANGLES, "rotary_sin": ANGLES}),
        ("only one of rotary_cos", {**APPENDING, "rotary_cos": ANGLES}),
        ("rotary_cos", {**APPENDING, "rotary_cos": ANGLES[:9], "rotary_sin": ANGLES[:9]}),
        ("rotary_cos", {**APPENDING, "rotary_cos": ANGLES.repeat(1, 5), "rotary_sin": ANGLES.repeat(1, 5)}),
    ],
)
def test_kvcache_errors_name_the_argument(words, changes, references):
    good = {"q": NEW, "k_cache": NEW.repeat(1, 16, 1, 1), "v_cache": NEW.repeat(1, 16, 1, 1)}
    with pytest.raises(InputError, match=f"^{words} "):
        fa.flash_attn_with_kvcache(**good | changes)


@pytest.mark.parametrize(("batch", "queries", "new"), [(0, 1, 1), (2, 0, 0), (2, 0, 1), (2, 1, 0)])
def test_kvcache_with_empty_input(batch, queries, new, anywhere):
    q, k, k_cache, v_cache = (
        torch.ones((batch, tokens, heads, 64), dtype=DTYPE, device=anywhere)
        for tokens, heads in ((queries, 4), (new, 1), (16, 1), (16, 1))
    )
    out = fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, k * 2, cache_seqlens=0, causal=True)
    assert out.shape == q.shape and (out == 0).all() and (v_cache[:, :new] == 2).all()


@pytest.mark.parametrize("paged", [False, True])
def test_kvcache_at_the_end_of_the_cache(paged, references):
    caches = torch.zeros((2, 2, 8, 1, 64) if paged else (2, 1, 16, 1, 64))
    q, v = torch.zeros(1, 2, 1, 64), torch.full((1, 2, 1, 64), 240.0)
    options = {"causal": True, "block_table": integers([[0, 1]], "cpu") if paged else None}

    def rows(length):
        return fa.flash_attn_with_kvcache(q, *caches.zero_(), v, v, cache_seqlens=length, **options)[0, :, 0, 0]

    with pytest.raises(InputError, match=r"^k has 2 new tokens and at most 1 fit after cache_seqlens"):
        rows(15)
    assert not caches.any()
    assert rows(14).tolist() == pytest.approx([240 / 15, 480 / 16])
    assert rows(integers([15], "cpu")).tolist() == pytest.approx([0, 240 / 16])


def test_kvcache_rotates_under_autocast_of_another_type(references, monkeypatch):
    monkeypatch.setattr(fa, "flash_attn_with_kvcache", torch.autocast("cpu", torch.float16)(fa.flash_attn_with_kvcache))
    check_kvcache("cpu", *OPTIONS[1], queries=3, new=3, rotary=16, interleaved=True, place="rows", leftpad=False)
