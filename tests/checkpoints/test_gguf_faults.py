"""Broken and unsupported GGUF files get a quick refusal of one line, before any weight is read."""

import random
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from tiny_quantised import quantised, tiny_gguf, write_gguf

import truetile
from truetile.checkpoints.gguf.file import GgufFile
from truetile.errors import CheckpointError, TruetileError, UnsupportedError

pytestmark = pytest.mark.usefixtures("references")

VECTOR, MATRIX = (quantised("F32", torch.ones(shape))[0] for shape in ((64,), (31, 64)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf(tmp_path_factory.mktemp("twin"), num_hidden_layers=1)


@pytest.fixture
def path(tmp_path, model):
    return write_gguf(tmp_path / "model.gguf", *model)


def refused(path, pattern, kind=CheckpointError):
    stages = []
    with pytest.raises(kind, match=pattern) as caught:
        truetile.load(path, device="cpu", progress=lambda *report: stages.append(report))
    assert str(caught.value).isprintable() and not stages


def patched(data, at, code, value):
    return data[:at] + struct.pack(f"<{code}", value) + data[at + struct.calcsize(code) :]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"general.architecture": "gemma3"}, "architecture 'gemma3'"),
        ({"general.architecture": "clip\n"}, "architecture 'clip"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5'"),
        ({"tokenizer.ggml.pre": "chameleon"}, "pre-tokenizer 'chameleon'"),
        ({"tokenizer.ggml.pre": "default"}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.pre": None}, "names no pre-tokenizer"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count"),
        ({"llama.attention.value_length": 8}, "value_length"),
        ({"llama.rope.scaling.type": "longrope"}, "longrope"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.pooling_type": 3}, "pooling_type"),
        ({"llama.an_option_of_tomorrow": 2.0}, "an_option_of_tomorrow"),
    ],
    ids=str,
)
def test_unsupported_metadata_is_named(tmp_path, model, change, pattern):
    refused(write_gguf(tmp_path / "model.gguf", model[0] | change, model[1]), pattern, UnsupportedError)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"llama.block_count": None}, "llama.block_count.*missing"),
        ({"llama.block_count": 2**31 - 1}, "num_hidden_layers"),
        ({"llama.block_count": 2}, "lacks the tensor blk.1"),
        ({"llama.embedding_length": "64"}, "embedding_length"),
        ({"llama.attention.head_count": 0}, "head_count"),
        ({"llama.attention.head_count_kv": [2, 4]}, "head_count_kv"),
        ({"llama.attention.head_count_kv": 4}, r"attn_k.weight.*\(32, 64\).*\(64, 64\)"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
        ({"tokenizer.ggml.tokens": [1.0]}, "ggml.tokens"),
        ({"tokenizer.ggml.merges": ["q z"]}, "merge 'q z'"),
        ({"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 999}, "bos_token_id"),
        ({"general.alignment": 0}, "alignment"),
        ({"split.count": 2}, "one of 2 shards"),
    ],
    ids=str,
)
def test_malformed_metadata_is_named(tmp_path, model, change, pattern):
    refused(write_gguf(tmp_path / "model.gguf", model[0] | change, model[1]), pattern)


@pytest.mark.parametrize(
    ("name", "tensor", "pattern"),
    [
        ("blk.0.ffn_up.weight", ("IQ2_XXS", np.zeros((96, 66), np.uint8)), "type IQ2_XXS"),
        ("blk.0.ffn_up.weight", None, "lacks"),
        ("blk.0.ffn_up.weight", MATRIX, "has shape"),
        ("blk.0.ffn_up.bias", VECTOR, "not supported"),
        ("output_norm.weight", quantised("Q8_0", torch.ones(64))[0], "has type Q8_0"),
        ("token_embd.weight", MATRIX, "more tokens"),
        ("rope_freqs.weight", VECTOR, "has shape"),
        ("rope_freqs.weight", quantised("F32", torch.zeros(8))[0], "positive"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, model, name, tensor, pattern):
    path = write_gguf(tmp_path / "model.gguf", model[0], model[1] | {name: tensor})
    refused(path, f"(?=.*{name.removesuffix('.weight')}).*{pattern}", TruetileError)


def test_shards_that_are_missing_or_do_not_go_together(tmp_path, model):
    write_gguf(tmp_path / "m.gguf", *model, split_max_tensors=4)
    first, second, third = sorted(tmp_path.glob("m-*"))
    second.write_bytes(second.read_bytes()[:-40])
    refused(first, f"{second.name} is truncated")
    second.write_bytes(third.read_bytes())
    refused(first, f"split.no in .*{second.name}")
    write_gguf(second, {"split.no": 1}, {"output_norm.weight": VECTOR})
    refused(first, "repeat or lack tensors")
    second.unlink()
    refused(first, f"has no {second.name}")
    first.unlink()
    refused(third, f"has no {first.name}")


def test_files_that_are_no_gguf(path):
    whole = path.read_bytes()
    for data, pattern in (
        (b"", "does not start with GGUF"),
        (b"<!DOCTYPE html>", "does not start with GGUF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (patched(whole, 4, "I", 1), "version 1"),
        (patched(whole, 4, "I", 3 << 24), "big-endian"),
        (whole.replace(b"blk.0.attn_k.", b"blk.0.attn_v."), "corrupt.*attn_v"),
        (whole.replace(b"ggml.bos_", b"ggml.eos_"), "corrupt.*eos_token_id"),
    ):
        path.write_bytes(data)
        refused(path, pattern, TruetileError)
    refused(path.with_name("absent.gguf"), "does not exist")
    refused("models/absent.gguf", "does not exist")
    refused(path.parent, "for a GGUF, give the path of the file")


def test_a_file_cut_anywhere(path):
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for length in [*range(30), *random.Random(0).sample(range(header), 100), header, len(whole) - 32]:
        path.write_bytes(whole[:length])
        refused(path, "corrupt")


def test_absurd_counts_and_sizes_cost_neither_time_nor_memory(path):
    whole = path.read_bytes()

    def after(name):
        return whole.index(name.encode()) + len(name)

    tensor = after("blk.0.attn_q.weight")
    places = [8, 16, 24, after("general.architecture") + 4, tensor + 4, tensor + 12, tensor + 24]
    places += [after("ggml.tokens") + 8, after("ggml.tokens") + 16, after("ggml.token_type") + 8]
    changes = [(at, "Q", value) for at in places for value in (2**31, 2**40, 2**63, 2**64 - 1)]
    changes += [(at, "I", 2**32 - 1) for at in (tensor, tensor + 20, after("ggml.tokens"), after("ggml.tokens") + 4)]
    changes += [(after("ggml.tokens") + 4, "I", gguf.GGUFValueType.ARRAY), (tensor + 12, "Q", 0), (tensor + 24, "Q", 0)]
    truetile.load(path, device="cpu")  # imports everything
    tracemalloc.start()
    try:
        for change in changes:
            with path.open("wb") as file:
                file.write(patched(whole, *change))
                file.truncate(2**30)  # a hole, so that the file's size is no help
            started = time.process_time()
            refused(path, "corrupt|has type 4294967295", TruetileError)
            assert time.process_time() - started < 1
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_seeded_corruptions_are_refused_or_harmless(path):
    whole, reader, draw = path.read_bytes(), gguf.GGUFReader(path), random.Random(0)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    spans = [(field.offset, min(sum(part.nbytes for part in field.parts), 80)) for field in fields]
    del reader, fields
    refusals = 0
    for _ in range(400):
        data = bytearray(whole)
        for start, length in draw.choices(spans, k=draw.randint(1, 2)):
            at = start + draw.randrange(length)
            data[at] = draw.choice([0, 255, data[at] ^ 1 << draw.randrange(8)])
        path.write_bytes(data)
        try:
            truetile.load(path, device="cpu", cache_tokens=64).generate("hi", max_tokens=1)
        except TruetileError as error:
            assert "\n" not in str(error)
            refusals += 1
    assert 200 < refusals < 400


def test_a_large_vocabulary_is_read_quickly(tmp_path):
    tokens = [f"token {index}" for index in range(150_000)]
    path = write_gguf(tmp_path / "model.gguf", {"tokens": tokens, "after": 7})
    started = time.process_time()
    metadata = GgufFile(path).metadata
    assert time.process_time() - started < 1
    assert metadata["tokens"] == tokens and metadata["after"] == 7
