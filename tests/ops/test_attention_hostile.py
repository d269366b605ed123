"""Attention under hostile input: NaN and infinity where no row looks, huge logits, and wild lengths and page ids."""

import math
from dataclasses import replace

import pytest
import torch
from attention_kit import DTYPE, Form, Sequence, case, formula, running, sequences_of, visible

import truetile
from truetile.ops.case import same_bits

pytestmark = pytest.mark.usefixtures("poisoned")

CAUSAL, WINDOW = {"causal": True}, {"causal": True, "window": 70}
SCENES = {
    "dense": (Form("dense"), CAUSAL),
    "padded": (Form("padded"), {}),
    "ragged": (Form("ragged"), CAUSAL),
    "paged": (Form("paged"), CAUSAL),
    "whole-pages": (Form("paged", page_size=128), CAUSAL),
    "dense-window": (Form("dense"), WINDOW),
    "paged-window": (Form("paged", page_size=5, shift=3), WINDOW),
}
SPOILERS = [("k", math.nan), ("v", math.nan), ("v", -math.inf), ("k", math.inf)]


def assert_confined(clean, result, sees, nan):
    """Rows that see no spoilt key keep their bits, and those that see a NaN give NaN."""
    assert 0 < sees.sum() < len(sees)
    assert clean[0].isfinite().all()
    for before, after in zip(clean, result, strict=True):
        assert same_bits(before[~sees], after[~sees])
    assert result[0][nan][..., -1].isnan().all()


@pytest.mark.parametrize(
    ("scene", "way"),
    [
        *(case(scene, "reference") for scene in SCENES),
        *(case(scene, "scheduled") for scene in ("dense", "padded", "ragged", "paged", "whole-pages")),
        *(case(scene, "descriptors") for scene in ("dense", "padded", "ragged", "dense-window")),
        *(case(scene, "pointers") for scene in SCENES),
    ],
)
def test_only_rows_that_see_a_bad_value_change(scene, way, device):
    form, mask = SCENES[scene]
    with running(way, device) as device:
        # On a GPU: many items for each program, and bad keys on and about the bounds of tiles and segments.
        count, queries, keys = (96, 150, 400) if device.type == "cuda" else (4, 12, 133)
        lengths = [
            (queries, keys) if form.kind == "dense" else (queries - i % 3, keys - 5 * (i % 4)) for i in range(count)
        ]
        sequences = sequences_of(lengths, device)
        clean = replace(form, filler=0.0).attend(sequences, **mask)

        sees, nan = [], []
        for index, (sequence, (queries, keys)) in enumerate(zip(sequences, lengths, strict=True)):
            seen, (tensor, value) = visible(queries, keys, device, **mask), SPOILERS[index % 4]
            for cache in sequence[1:]:
                cache[~seen.any(0)] = value
            # A future key for the first rows, or one that has left the window of the last.
            key = keys - 1 - (index * 5 + 3) % (queries - 1) - (70 if "window" in mask and index % 3 else 0)
            spoilt = bool(mask) or index % 3 == 1
            if spoilt:
                getattr(sequence, tensor)[key, :, -1] = value
            sees.append(seen[:, key] & spoilt)
            nan.append(sees[-1] & math.isnan(value))
        for filler in (math.nan, math.inf):
            result = replace(form, filler=filler).attend(sequences, **mask)
            assert_confined(clean, result, torch.cat(sees), torch.cat(nan))


@pytest.mark.parametrize("way", ["reference", "pointers", case("scheduled")])
def test_a_bad_value_stays_in_its_rows_when_keys_are_split(way, device):
    with running(way, device) as device:
        (sequence,) = sequences_of([(4, 386)], device)
        clean = Form("paged").attend([sequence], causal=True)
        sequence.v[384, :, -1] = math.nan
        sees = torch.tensor([False, False, True, True], device=device)
        assert_confined(clean, Form("paged").attend([sequence], causal=True), sees, sees)


@pytest.mark.parametrize("way", ["reference", "pointers", case("scheduled")])
def test_a_nan_query_changes_no_other_row(way, device):
    with running(way, device) as device:
        (sequence,) = sequences_of([(9, 40)], device)
        clean = Form("dense").attend([sequence], causal=True)
        sequence.q[4, :, 0] = math.nan
        sees = torch.arange(9, device=device) == 4
        assert_confined(clean, Form("dense").attend([sequence], causal=True), sees, sees)


def test_a_bias_of_minus_infinity_hides_a_key_and_a_hidden_bias_is_not_read(anywhere):
    (sequence,) = sequences_of([(8, 40)], anywhere)
    bias = torch.zeros(1, 1, 8, 40, device=anywhere)
    bias[..., :6, 3] = bias[..., 7] = -math.inf
    clean = Form("dense").attend([sequence], causal=True, bias=bias)
    sequence.v[3] = sequence.k[7] = math.nan
    bias.masked_fill_(~visible(8, 40, anywhere, causal=True), math.nan)
    sees = torch.arange(8, device=anywhere) >= 6
    assert_confined(clean, Form("dense").attend([sequence], causal=True, bias=bias), sees, sees)


@pytest.mark.parametrize(
    ("kind", "dtype", "way"),
    [
        case(kind, dtype, way)
        for kind, dtype in (("dense", "float16"), ("paged", "bfloat16"))
        for way in ("reference", "pointers", "scheduled", "descriptors")[: 4 if kind == "dense" else 3]
    ],
)
@pytest.mark.parametrize("scale", [0.3, 1e21])
def test_huge_logits(scale, kind, dtype, way, device):
    """The top logits run from 1e3 to 1e9, or from 1e24 to 1e30. They tie across tiles, and some rows' are negative."""
    with running(way, device) as device:
        ((q, k, v),) = sequences_of([(4, 300)], device, dtype=getattr(torch, dtype))
        q[:], k[:] = 0, 0
        q[..., 0] = torch.logspace(-1.25, 4.78, 16).view(4, 4) * torch.tensor([1, -1, 1, 1])
        k[:, 0, 0] = torch.linspace(20000, 50000, 300)
        k[[130, 131, 290], 0, 0], k[[3, 270], 0, 0] = 60000, 10000
        out, lse = Form(kind).attend([Sequence(q, k, v)], causal=kind == "paged", scale=scale)
    exact, exact_lse = formula([Sequence(q, k, v)], causal=kind == "paged", scale=scale)
    assert exact_lse.max() > 3e9 * scale
    # Weights are rounded to the inputs' type, and their sum is not.
    torch.testing.assert_close(out.double(), exact, atol=1e-6, rtol=torch.finfo(q.dtype).eps)
    torch.testing.assert_close(lse.double(), exact_lse, atol=0, rtol=1e-6)


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-35, 1e35])
def test_any_finite_scale(scale, anywhere):
    sequences = sequences_of([(3, 20)], anywhere)
    out, _ = Form("dense").attend(sequences, causal=True, scale=scale)
    exact, _ = formula(sequences, causal=True, scale=scale)
    assert (out - exact).abs().max() <= torch.finfo(DTYPE).eps * sequences[0].v.abs().max() / 2


class Fences:
    """Makes tensors in the middle of larger ones: NaN about an input shows a stray read, and a mark a stray write."""

    MARK = 12345.0

    def __init__(self, device):
        self.device = device

    def around(self, tensor, value=math.nan, margin=4):
        self.whole = tensor.new_full((len(tensor) + 2 * margin, *tensor.shape[1:]), value).to(self.device)
        return self.whole[margin:-margin].copy_(tensor)

    def normal(self, *shape, margin=4):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
        return self.around(values.to(DTYPE), margin=margin)

    def run(self, op, q, *inputs, **options):
        out = self.around(torch.zeros(q.shape), self.MARK, 64)
        op(q, *inputs, causal=True, return_lse=True, out=out, **options)
        assert (self.whole[:64] == self.MARK).all() and (self.whole[-64:] == self.MARK).all()
        assert out.isfinite().all()
        return out


def wild(dtype):
    """The least and the greatest index, and one that is small if cut to 32 bits."""
    limits = torch.iinfo(dtype)
    return limits.min, limits.max, 2**32 + 1 if dtype == torch.int64 else 2**30


@pytest.mark.parametrize(
    ("dtype", "way"),
    [case(dtype, way) for dtype in (torch.int32, torch.int64) for way in ("reference", "pointers", "scheduled")],
    ids=str,
)
def test_wild_page_ids_read_zeros_and_wild_lengths_stop_at_the_table(dtype, way, device):
    least, greatest, large = wild(dtype)
    with running(way, device) as device:
        fences = Fences(device)
        q, k, v = fences.normal(5, 4, 64), fences.normal(4, 16, 1, 64), fences.normal(4, 16, 1, 64).neg_()
        k[3] = v[3] = math.nan  # only what lies about the table points here
        rows = [[0, -1, 4, 1], [least, 2, greatest, large], [1, 1, 1, 1], [2, 2, 2, 2], [2, 1, 0, -2]]
        table = fences.around(torch.tensor(rows, dtype=dtype), 3)
        lengths = torch.tensor([65, greatest, -1, least, large], dtype=dtype, device=device)
        out = fences.run(truetile.paged_attention, q, k, v, table, lengths, torch.arange(6, device=device).to(dtype))

    def gathered(cache, row, length):
        return torch.cat([cache[page] if 0 <= page < 4 else torch.zeros_like(cache[0]) for page in row])[:length]

    seen = zip(q[:, None], rows, [64, 64, 0, 0, 64], strict=True)
    exact, _ = formula([Sequence(query, gathered(k, *place), gathered(v, *place)) for query, *place in seen])
    torch.testing.assert_close(out.double(), exact, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *(case(kind, way) for kind in ("padded", "ragged", "paged") for way in ("reference", "pointers", "scheduled")),
        *(case(kind, "descriptors") for kind in ("padded", "ragged")),
        *(case("shifted", way) for way in ("reference", "pointers")),
    ],
)
def test_wild_starts_and_lengths_stay_inside_the_tensors(kind, way, device):
    with running(way, device) as device:
        fences = Fences(device)
        for dtype in (torch.int32, torch.int64):
            least, greatest, large = wild(dtype)
            first = torch.tensor([-3, 5, 9, greatest, least, 13], dtype=dtype, device=device)
            second = torch.tensor([least, 7, 45, large, -1, greatest], dtype=dtype, device=device)
            if kind == "padded":
                q, k = fences.normal(6, 12, 4, 64), fences.normal(6, 40, 1, 64)
                out = fences.run(truetile.attention, q, k, k, query_lengths=first, key_lengths=second)
            elif kind == "ragged":
                q, k = fences.normal(12, 4, 64, margin=64), fences.normal(40, 1, 64, margin=128)
                out = fences.run(truetile.ragged_attention, q, k, k, first, second)
            else:
                q, k = fences.normal(12, 4, 64, margin=64), fences.normal(3, 16, 1, 64)
                k[2] = math.nan
                table = fences.around(torch.tensor([[1, 0]] * 5, dtype=torch.int32), 2)
                key_starts = first[1:] if kind == "shifted" else None
                out = fences.run(truetile.paged_attention, q, k, k, table, second[1:], first, key_starts=key_starts)
            assert out.any()
