"""Each format against its own library, and what the host does with packed weights."""

import gguf
import numpy as np
import pytest
import torch

from truetile.errors import InputError, UnsupportedError
from truetile.formats import concatenate, packed
from truetile.formats.gguf import TYPES, from_gguf
from truetile.formats.mlx import BITS, GROUP_SIZES, from_mlx
from truetile.formats.synthetic import NAMES, random_weight
from truetile.ops.case import Draw, same_bits

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    """Slices then end within bands."""
    monkeypatch.setattr(packed, "_CPU_SLICE", 4000)
    monkeypatch.setattr(packed, "_GPU_SLICE", 4000)


def random_blocks(name, rows, depth, device):
    return Draw(device).integers(256, rows, depth // TYPES[name].block * TYPES[name].block_bytes).to(torch.uint8)


def mlx_words(codes, bits):
    stream = np.unpackbits(codes.numpy().astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    return torch.from_numpy(np.packbits(stream.reshape(len(codes), -1), axis=-1, bitorder="little").view(np.uint32))


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_decode_as_the_gguf_package_does(name, device):
    kind, depth = gguf.GGMLQuantizationType[name], 768 if TYPES[name].block == 256 else 608
    assert (TYPES[name].block, TYPES[name].block_bytes) == gguf.GGML_QUANT_SIZES[kind]
    blocks = random_blocks(name, 37, depth, device)
    unaligned = torch.cat((blocks[:, :1], blocks), 1)[:, 1:]
    with np.errstate(all="ignore"):
        exact = torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind).astype(np.float32))
    for dtype in (FP32, BF16):
        decoded, known = from_gguf(name, unaligned, depth, dtype).decode().cpu(), ~exact.isnan()
        assert same_bits(decoded[known], exact.to(dtype)[known]) and decoded[~known].isnan().all()


@pytest.mark.parametrize("bits", BITS)
def test_mlx_codes_are_one_stream_and_the_weight_is_rounded_from_float32(bits, device):
    draw = Draw(CPU, bits)
    for group, scale_type, dtype in zip(GROUP_SIZES, (BF16, FP32, FP16), (BF16, FP32, BF16), strict=True):
        codes, (scales, biases) = draw.integers(2**bits, 19, 3, group), draw.normal(2, 19, 3, dtype=scale_type)
        words = mlx_words(codes, bits).view(torch.int32)
        weight = from_mlx(words.to(device), scales.to(device), biases.to(device), bits, group, dtype)
        exact = codes * scales.float()[..., None] + biases.float()[..., None]
        assert same_bits(weight.decode().cpu(), exact.flatten(1).to(dtype))


@pytest.mark.parametrize("bits", BITS)
def test_what_mlx_quantised_decodes_as_mlx_does(bits):
    mx = pytest.importorskip("mlx.core")
    matrix = mx.array(Draw(CPU).normal(19, 384, dtype=FP32).numpy())
    for group in GROUP_SIZES:
        for theirs, ours in ((mx.float32, FP32), (mx.float16, FP16), (mx.bfloat16, BF16)):
            words, *scaling = mx.quantize(matrix.astype(theirs), group_size=group, bits=bits)
            wide = [part.astype(mx.float32) for part in scaling]
            exact = torch.tensor(np.array(mx.dequantize(words, *wide, group_size=group, bits=bits)))
            parts = torch.tensor(np.array(words)), *(torch.tensor(np.array(part)).to(ours) for part in wide)
            assert same_bits(from_mlx(*parts, bits, group, FP32).decode(), exact)
            assert from_mlx(*parts, bits, group, ours).narrow == (ours is FP16 or (ours is BF16 and bits < 8))


@pytest.mark.parametrize(("bias", "narrow"), [(0, True), (-8, True), (2**20, True), (-(2**-30), False)])
def test_16_bit_arithmetic_is_kept_for_sums_that_round_alike(bias, narrow):
    """3 x (1 + 2^-7) is a tie in bfloat16. A tiny bias would break it in one FMA, and float32 loses that bias."""
    words, scales = mlx_words(torch.full((1, 32), 3), 4), torch.tensor([[1 + 2**-7]], dtype=BF16)
    weight, plain = (from_mlx(words, scales, torch.full_like(scales, each), 4, 32, BF16) for each in (bias, 0))
    assert weight.decoder.narrow == concatenate([plain, weight, plain]).decoder.narrow == narrow


@pytest.mark.parametrize("name", NAMES)
def test_a_packed_weight_is_barely_larger_than_the_file(name):
    weight = random_weight(name, 16, 256, BF16, CPU)
    if name in TYPES:
        assert 1 <= weight.nbytes / random_blocks(name, 16, 256, CPU).nbytes < 1.06
    else:
        assert weight.nbytes * 8 == 16 * 256 * (weight.format.bits + 32 / weight.format.block)


@pytest.mark.parametrize("sizes", [(16, 32, 5), (5, 33, 0, 16)])
@pytest.mark.parametrize("name", ["Q3_K", "BF16"])
def test_concatenation_gives_the_weight_of_the_joined_file(name, sizes, device):
    blocks = random_blocks(name, sum(sizes), 512, device)
    parts = [from_gguf(name, part, 512, BF16) for part in blocks.split(sizes)]
    for joined in (concatenate(parts), concatenate(iter(parts), rows=sum(sizes))):
        assert same_bits(joined.stored[0], from_gguf(name, blocks, 512, BF16).stored[0])


def test_concatenation_takes_one_part_at_a_time_and_stops_at_another_format():
    parts = [random_weight(name, 4, 64, BF16, CPU) for name in ("Q4_0", "Q4_0", "IQ4_NL", "Q4_0")]
    stream = iter(parts)
    assert concatenate(stream, rows=16) is None and next(stream) is parts[3]
    assert concatenate(parts) is None and concatenate([parts[0], parts[0].decode()]) is None


def test_a_cpu_keeps_what_it_decodes_within_a_budget(monkeypatch):
    monkeypatch.setattr(packed, "_kept", type(packed._kept)())
    monkeypatch.setattr(packed, "KEPT_BYTES", 20 * 64 * 4)
    first, second = (random_weight("Q8_0", 20, 64, FP32, CPU, seed) for seed in range(2))
    assert first.decode() is first.decode() and second.decode() is not second.decode()
    rows = torch.tensor([19, 0, 19])
    assert same_bits(second.decode(rows), second.decode()[rows])
    first.place(0, second)
    assert same_bits(first.decode(), second.decode())
    del first
    assert second.decode() is second.decode()


@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_an_empty_matrix_is_empty(shape):
    for name in ("Q6_K", "F16"):
        assert from_gguf(name, random_blocks(name, *shape, CPU), shape[1], FP32).decode().shape == shape
    scales = torch.zeros(shape[0], shape[1] // 64)
    words = torch.zeros(shape[0], shape[1] // 8, dtype=torch.int32)
    assert from_mlx(words, scales, scales, 4, 64, FP32).decode().shape == shape


BLOCKS, WORDS, SCALES = torch.zeros(2, 18, dtype=torch.uint8), torch.zeros(2, 8, dtype=torch.int32), torch.ones(2, 1)
REFUSALS = [
    (UnsupportedError, "'IQ2_XXS' is not supported", lambda: from_gguf("IQ2_XXS", BLOCKS, 32, BF16)),
    (InputError, "depth must be a whole number", lambda: from_gguf("Q4_K", BLOCKS, 32, BF16)),
    (InputError, "blocks must have shape", lambda: from_gguf("Q4_0", BLOCKS, 2**40, BF16)),
    (InputError, "blocks must be uint8", lambda: from_gguf("Q4_0", BLOCKS.int(), 32, BF16)),
    (InputError, "dtype must be", lambda: from_gguf("F16", BLOCKS, 9, torch.int8)),
    (UnsupportedError, "bits of 7", lambda: from_mlx(WORDS, SCALES, SCALES, 7, 64, BF16)),
    (UnsupportedError, "group_size of 16", lambda: from_mlx(WORDS, SCALES, SCALES, 4, 16, BF16)),
    (InputError, "not whole groups", lambda: from_mlx(WORDS, SCALES, SCALES, 3, 64, BF16)),
    (InputError, "scales must have shape", lambda: from_mlx(WORDS, SCALES, SCALES, 4, 32, BF16)),
    (InputError, "biases must be float32", lambda: from_mlx(WORDS, SCALES, SCALES.half(), 4, 64, BF16)),
    (InputError, "one depth", lambda: concatenate([torch.ones(1, 2), torch.ones(1, 3)])),
    (InputError, "more than the 3 rows", lambda: concatenate([SCALES, SCALES], rows=3)),
    (InputError, "4 of the 5 rows", lambda: concatenate([SCALES, SCALES], rows=5)),
    (InputError, "is empty", lambda: concatenate([])),
]


@pytest.mark.parametrize(("error", "words", "call"), REFUSALS, ids=[words for _, words, _ in REFUSALS])
def test_bad_input_is_named(error, words, call):
    with pytest.raises(error, match=words):
        call()
