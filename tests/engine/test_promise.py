"""A token's logits are the same bits every way, on a model small enough for the interpreter."""

import pytest
import torch
from tiny_models import chunk_ends, logits_by_length, random_tokens, write_tiny_model

import truetile
from truetile.runtime.device import cpu_as

PROMPT = random_tokens(140)  # past the first segment bound


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 48, "intermediate_size": 64, "head_dim": 16, "num_attention_heads": 2}
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), model_type="qwen3", num_key_value_heads=1, **sizes)


@pytest.fixture(scope="module")
def engine(folder, device):
    return truetile.load(folder, device=device, max_batch=4, chunk_tokens=256)


@pytest.fixture(scope="module")
def whole(engine):
    return logits_by_length(engine, PROMPT, [140])[140]


def test_the_kernels_run_in_the_checkpoints_type_and_match_the_references(folder, engine, whole):
    assert engine.description.startswith("qwen3 in bfloat16, running the kernels")
    with cpu_as(None):
        exact, rounded = (
            logits_by_length(truetile.load(folder, device="cpu", dtype=dtype), PROMPT, [140])[140]
            for dtype in ("float32", "bfloat16")
        )
    assert (whole.cpu() - exact).norm() <= 2 * (rounded - exact).norm()


@pytest.mark.parametrize(("ends", "company"), [(chunk_ends(140, 75), 0), ([132, 139, 140], 2)])
def test_chunks_decodes_and_company_change_no_bit(engine, whole, ends, company):
    assert torch.equal(logits_by_length(engine, PROMPT, ends, company=company)[140], whole)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_autocast_changes_no_bit_on_the_references(folder, dtype, references):
    def logits():
        return logits_by_length(truetile.load(folder, device="cpu", dtype=dtype), PROMPT[:9], [8, 9])[9]

    plain = logits()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(logits(), plain)


@pytest.mark.gpu
def test_autocast_changes_no_bit_on_a_gpu(folder, device, whole):
    with torch.autocast("cuda", torch.float16):
        engine = truetile.load(folder, device=device, max_batch=4, chunk_tokens=256)
        assert torch.equal(logits_by_length(engine, PROMPT, [139, 140])[140], whole)
