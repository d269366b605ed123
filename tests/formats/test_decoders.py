"""The device's decoders against the references."""

import json

import pytest
import torch
from format_kit import product
from processes import output_of

import truetile
from truetile.formats.dense import Dense
from truetile.formats.gguf import TYPES, from_gguf
from truetile.formats.mlx import BITS, from_mlx
from truetile.formats.packed import Packed
from truetile.formats.synthetic import NAMES, random_weight
from truetile.ops.case import Draw, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def depth_for(name):
    """Not whole slabs, if the format allows."""
    return 768 if name.endswith(("_K", "_XS")) else 384 if name.endswith("128") else 320


@pytest.mark.parametrize("name", [name for name in NAMES if name in TYPES])
@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_embed_decodes_any_bytes_exactly(name, dtype, device):
    kind, depth = TYPES[name], 768 if TYPES[name].block == 256 else 608
    blocks = Draw(device).integers(256, 21, depth // kind.block * kind.block_bytes).to(torch.uint8)
    if name == "MXFP4":
        blocks[:, ::17] %= 228
        blocks[20, :35:17] = torch.arange(3)  # the least scales are subnormal
    table, rows = from_gguf(name, blocks, depth, dtype), torch.tensor([20, 0, 9], device=device)
    finite = from_gguf(name, blocks, depth, FP32).decode(rows).isfinite()
    assert finite.float().mean() > 0.5
    assert torch.equal(truetile.embed(rows, table)[finite], table.decode(rows)[finite])


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("group", "scale_type", "dtype"), [(32, FP32, FP32), (64, BF16, FP16), (128, FP16, FP16)])
def test_embed_decodes_mlx_exactly(bits, group, scale_type, dtype, device):
    made = random_weight(f"MLX{bits}_G{group}", 21, 3 * group, scale_type, device)
    table = Packed(made.format, made.shape, dtype, device)
    table.place(0, made)
    rows = torch.tensor([20, 3, 21, -1], device=device)
    assert torch.equal(truetile.embed(rows, table), truetile.embed(rows, table.decode()))


TILES = [
    *((name, BF16, 32, 256) for name in NAMES if name in TYPES or name.endswith("64")),
    *((name, BF16, 64, 128) for name in ("MLX4_G32", "MLX4_G128", "Q4_K", "Q6_K", "Q8_0")),
    *((name, FP16, 16, 64) for name in ("MLX3_G128", "Q4_1", "Q8_0", "Q2_K", "MXFP4")),
    *((name, FP32, 16, 16) for name in ("MLX5_G32", "Q8_0", "IQ4_NL")),
    *((name, FP32, 16, 32) for name in ("Q3_K", "Q5_K")),
]


@pytest.mark.parametrize(("name", "dtype", "columns", "depth"), TILES, ids=str)
def test_any_tile_gives_the_bits_of_the_decoded_matrix(name, dtype, columns, depth, device):
    """The tile starts within a band, and ends past the last row that it may read, as an expert's does."""
    weight = random_weight(name, columns + 21, depth_for(name), dtype, device)
    x = Draw(device).normal(16, weight.shape[1], dtype=dtype)
    packed, dense = (product(x, form, columns, depth, 11, columns + 8) for form in (weight, Dense(weight.decode())))
    assert same_bits(packed, dense) and packed[:-3].all() and not packed[-3:].any()


@pytest.mark.parametrize(("unit", "subnormal"), [(2**-24, True), (2**-14, True), (0.00396, True), (0.00398, False)])
def test_q4_k_reads_codes_as_subnormals_while_no_scale_overflows(unit, subnormal, device):
    blocks = Draw(device).integers(256, 64, 144).to(torch.uint8)
    blocks[:, :2], blocks[:, 3] = torch.tensor([-unit], dtype=FP16, device=device).view(torch.uint8), 0x21
    blocks[0, 4:16] = 255  # the largest step is 63
    table, rows = from_gguf("Q4_K", blocks, 256, FP32), torch.arange(64, device=device)
    assert table.decoder.subnormal == subnormal
    assert torch.equal(truetile.embed(rows, table), table.decode())


def test_a_huge_q4_k_unit_whose_steps_are_zero_is_not_scaled(device):
    blocks = torch.zeros(16, 144, dtype=torch.uint8, device=device)
    blocks[:, :2] = torch.tensor([1.0], dtype=FP16, device=device).view(torch.uint8)
    table = from_gguf("Q4_K", blocks, 256, FP32)
    assert not table.decoder.subnormal and not truetile.embed(torch.arange(16, device=device), table).any()


def uniform(rows, depth, code, scale, bias, dtype, device):
    words = torch.full((rows, depth // 8), code * 0x11111111, dtype=torch.int32, device=device)
    scales, biases = (torch.full((rows, depth // 32), each, dtype=dtype, device=device) for each in (scale, bias))
    return from_mlx(words, scales, biases, 4, 32, dtype)


def test_no_sum_overflows_float16(anywhere):
    x = torch.full((1, 256), 4096, dtype=FP16, device=anywhere)
    assert (truetile.linear(x, uniform(16, 256, 2, 2**-10, -(2**-10), FP16, anywhere)) == 1024).all()


def test_ragged_tails_read_nothing_beyond_a_view(anywhere):
    buffer = torch.full((3, 256), torch.nan, dtype=BF16, device=anywhere)
    x = buffer[:, :96].fill_(1)
    assert truetile.linear(x, uniform(33, 96, 1, 0.5, 0.5, BF16, anywhere)).tolist() == [[96] * 33] * 3


def test_a_product_with_a_scale_is_rounded_to_nearest(anywhere):
    table = uniform(1, 32, 7, 1.0078125 / 4, 0, BF16, anywhere)
    assert (truetile.embed(torch.tensor([0], device=anywhere), table) == 1.765625).all()


@pytest.mark.gpu
def test_offsets_are_64_bit(device):
    part = random_weight("Q8_0", 16, 4096, BF16, device)
    rows = (2**31 // part.words.numel() + 2) * 16
    table = Packed(part.format, (rows, 4096), BF16, device)
    table.place(rows - 16, part)
    assert torch.equal(truetile.embed(torch.arange(rows - 16, rows, device=device), table), part.decode())


def test_on_nvidia_weights_stay_in_their_threads_and_in_order():
    """An operand width above 2 permutes the depth, which no interpreter shows."""
    cases = ["sm_90 MLX4_G64 32 256", "sm_90 Q4_K 64 128", "sm_80 Q6_K 64 128", "sm_90 IQ4_NL 16 128"]
    for case, found in json.loads(output_of("-m", "format_kit", *cases)).items():
        assert found == {"operand_widths": ["2"], "wide_loads": True, "exchanges": False, "narrow": "MLX" in case}
