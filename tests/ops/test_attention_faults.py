"""The kinds of fault that users have reported in other attention kernels, each with an answer worked out by hand."""

import math

import pytest
import torch
from attention_kit import DTYPE, Form, Sequence, assert_right, case, integers, running, sequences_of, split_queries

import truetile
from truetile.ops.case import same_bits
from truetile.runtime.compiling import watching_compiles

pytestmark = pytest.mark.usefixtures("poisoned")

DENSE_WAYS = ["reference", "pointers", "descriptors", case("scheduled")]
PAGED_WAYS = ["reference", "pointers", case("scheduled")]


def filled(values, device, heads=1, size=64, dtype=DTYPE):
    """(tokens, heads, size), with one value in each token."""
    return torch.tensor(values, dtype=dtype, device=device)[:, None, None].repeat(1, heads, size)


def assert_rows(out, values):
    expected = filled(values, out.device, *out.shape[1:], out.dtype)
    torch.testing.assert_close(out, expected, atol=0, rtol=1e-6)


def far_apart(device, shape, strides, count):
    """Views that each span over 2^31 elements. Only what they hold is touched, so a CPU commits little memory."""
    storage = torch.UntypedStorage(2 * (2**31 + 2**14), device=device)
    memory = torch.tensor([], dtype=DTYPE, device=device).set_(storage)
    return [memory.as_strided(shape, strides, 1024 * index).fill_(math.nan) for index in range(count)]


@pytest.mark.parametrize("way", PAGED_WAYS)
def test_page_stride_of_2_to_the_30(way, device):
    with running(way, device) as device:
        k, v = far_apart(device, (3, 16, 1, 64), (2**30, 64, 64, 1), 2)
        k[2], v[2] = 0, 1
        q = filled([1], device, 4)
        out = truetile.paged_attention(q, k, v, integers([[2]], device), integers([16], device))
    assert_rows(out, [1])


@pytest.mark.parametrize("way", DENSE_WAYS)
def test_token_stride_of_2_to_the_30(way, device):
    with running(way, device) as device:
        q, k, v = far_apart(device, (1, 3, 1, 64), (64, 2**30, 64, 1), 3)
        (out,) = far_apart(device, q.shape, q.stride(), 1)
        q[:], k[:], v[:] = 1, 0, 1
        truetile.attention(q, k, v, out=out)
    assert_rows(out[0], [1, 1, 1])


@pytest.mark.parametrize("way", PAGED_WAYS)
def test_cache_full_of_nan(way, device):
    with running(way, device) as device:
        k, v = torch.full((2, 3, 16, 1, 64), math.nan, dtype=DTYPE, device=device)
        k[1, :13], v[1, :13] = 0, 1
        q = filled([1], device, 4)
        out = truetile.paged_attention(q, k, v, integers([[1, 2, 2]], device), integers([13], device))
    assert_rows(out, [1])


@pytest.mark.parametrize("way", DENSE_WAYS)
def test_rows_with_no_visible_key(way, device):
    with running(way, device) as device:
        sequence = Sequence(filled([0] * 5, device, 4), filled([0, 0], device), filled([1, 3], device))
        out, lse = Form("dense").attend([sequence], causal=True)
    assert_rows(out, [0, 0, 0, 1, 2])
    assert_rows(lse[..., None], [-math.inf, -math.inf, -math.inf, 0, math.log(2)])


def test_extreme_logits_under_a_soft_cap(anywhere):
    sequence = Sequence(filled([8], anywhere, 4), filled([10, -10], anywhere), filled([1, 9], anywhere))
    out, lse = Form("dense").attend([sequence], scale=1.0, soft_cap=50.0, out_dtype=None)
    assert_rows(out, [1])
    assert_rows(lse[..., None], [50])


@pytest.mark.parametrize("way", PAGED_WAYS)
def test_a_padding_row_is_zero_and_changes_no_other(way, device):
    with running(way, device) as device:
        sequences = sequences_of([(1, 5), (1, 900), (1, 17), (1, 0)], device)
        work = truetile.WorkLists()
        padded, lse = Form("paged").attend(sequences, causal=True, work=work)
        unpadded, _ = Form("paged").attend(sequences[:3], causal=True)
    assert way == "reference" or split_queries(work) > 0
    assert_rows(padded[3:], [0])
    assert same_bits(padded[:3], unpadded)
    assert_right(padded, lse, sequences, causal=True)


@pytest.mark.parametrize("way", PAGED_WAYS)
def test_sizes_that_are_not_powers_of_two(way, device):
    with running(way, device) as device:
        q, k = (torch.ones(shape, dtype=DTYPE, device=device) for shape in ((1, 28, 96), (3, 544, 4, 96)))
        v = k * torch.arange(1, 5, device=device)[:, None]
        out = truetile.paged_attention(q, k, v, integers([[2, 0, 1]], device), integers([1100], device))
    assert_rows(out.transpose(0, 1), [head // 7 + 1 for head in range(28)])


def test_three_heads_over_two_is_an_error(anywhere):
    with pytest.raises(truetile.TruetileError, match=r"q has 3 heads.* 2 heads of k_cache"):
        Form("paged").attend(sequences_of([(1, 4)], anywhere, heads=(3, 2)))


@pytest.mark.parametrize("way", DENSE_WAYS)
def test_heads_that_are_views_of_rows_full_of_nan(way, device):
    with running(way, device) as device:
        sequence = Sequence(*(filled([1] * 33, device, size=96) for _ in range(3)))
        out, lse = Form("dense", storage="sliced").attend([sequence], scale=1.0, out_dtype=None)
    assert_rows(out, [1] * 33)
    assert_rows(lse[..., None], [96 + math.log(33)] * 33)


def test_sums_that_would_overflow_fp16(anywhere):
    q, k, v = (filled(values, anywhere, dtype=torch.float16) for values in ([256], [256] * 200, [60000] * 200))
    out, lse = Form("dense").attend([Sequence(q.repeat(1, 4, 1), k, v)], scale=2.0**-22)
    assert_rows(out, [60000])
    assert_rows(lse[..., None], [1 + math.log(200)])


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["pointers", "scheduled"])
@pytest.mark.parametrize("paged", [False, True])
def test_batch_of_65536(paged, way, device):
    ((q, k, v),) = sequences_of([(65536, 65536)], device)
    out, rows = torch.empty(q.shape, device=device), torch.arange(65537, dtype=torch.int32, device=device)
    options = {"causal": True, "return_lse": True}
    with running(way, device):
        if paged:
            k_cache, v_cache = (tensor[:, None].repeat(1, 16, 1, 1) for tensor in (k, v))
            table, lengths = rows[:-1, None], torch.ones_like(rows[:-1])
            truetile.paged_attention(q, k_cache, v_cache, table, lengths, rows, max_queries=1, out=out, **options)
        else:
            truetile.attention(q[:, None], k[:, None], v[:, None], out=out[:, None], **options)
    assert torch.equal(out.to(DTYPE), v.expand(q.shape))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "ragged", "paged"])
def test_no_compile_after_warm_up(kind, device):
    def run(length):
        Form(kind).attend(sequences_of([(length, length)] * 2, device), causal=True)
        if kind == "paged":
            Form(kind).attend(sequences_of([(1, 9 * length)] * (1 + length % 17), device), causal=True)

    for power in range(9):
        run(2**power)
    with watching_compiles() as compiled:
        for length in range(1, 201):
            run(length)
    assert compiled == []
