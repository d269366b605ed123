"""Broken, odd and unsupported checkpoints."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import SETTINGS, edit_json, write_tiny_model

import truetile
from truetile.errors import CheckpointError, TruetileError, UnsupportedError
from truetile.models.config import describe

pytestmark = pytest.mark.usefixtures("references")

SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
K_PROJECTION = "model.layers.1.self_attn.k_proj.weight"


def refused(model, pattern, kind=TruetileError):
    with pytest.raises(kind, match=pattern) as caught:
        truetile.load(model, device="cpu")
    assert "\n" not in str(caught.value)


def reply(folder):
    return truetile.load(folder, device="cpu").generate("héllo", max_tokens=6)


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", SHARD, INDEX])
def test_a_missing_file_is_named(tmp_path, name):
    (write_tiny_model(tmp_path, shards=2) / name).unlink()
    refused(tmp_path, f"has no .*{name}")
    (tmp_path / name).symlink_to("nowhere")
    refused(tmp_path, f"{name} cannot be read")
    (tmp_path / name).unlink()
    (tmp_path / name).mkdir()
    refused(tmp_path, f"{name} cannot be read")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", SHARD, INDEX])
def test_a_truncated_or_corrupt_file_is_named(tmp_path, name):
    whole = (write_tiny_model(tmp_path, shards=2) / name).read_bytes()
    for data in (b"", whole[:5], whole[:-2], b"[]", b"\xff" * 8 + whole[8:], random.Random(0).randbytes(999)):
        (tmp_path / name).write_bytes(data)
        refused(tmp_path, name, CheckpointError)


def test_a_git_lfs_pointer_is_recognised(tmp_path):
    (write_tiny_model(tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, "git lfs pull")


@pytest.mark.parametrize("homes", [None, [], {"a": 1}, {"a": "../model.safetensors"}, {"a": "/a"}, {"a": "a\0"}])
def test_a_bad_index(tmp_path, homes):
    edit_json(write_tiny_model(tmp_path, shards=2) / INDEX, weight_map=homes)
    refused(tmp_path, INDEX)


@pytest.mark.parametrize(
    ("name", "tensor", "pattern"),
    [
        (K_PROJECTION, None, "lacks the tensor"),
        ("lm_head.weight", None, "lacks the tensor"),
        (K_PROJECTION, torch.zeros(1, 72), r"\(1, 72\) and config.json implies \(24, 72\)"),
        (K_PROJECTION, torch.zeros(24, 72, dtype=torch.int8), "is I8"),
        (K_PROJECTION, torch.zeros(24, 72, dtype=torch.float8_e4m3fn), "is F8_E4M3"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, tensor, pattern):
    edit_tensors(write_tiny_model(tmp_path), {name: tensor})
    refused(tmp_path, f"(?=.*{name}).*{pattern}")


def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(tmp_path):
    untied = reply(write_tiny_model(tmp_path))
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert reply(tmp_path) == untied
    edit_tensors(tmp_path, {"lm_head.weight": load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]})
    weights = truetile.load(tmp_path, device="cpu")._runner.decoder.weights
    assert weights.head is weights.embedding


def test_paths_that_are_no_model(tmp_path):
    for model in (tmp_path / "absent", str(tmp_path / "absent"), "./absent", "absent", "a/b/c", "a b/c\n"):
        refused(model, "neither a folder nor a hub name")
    refused(write_tiny_model(tmp_path) / "config.json", "is a file")
    refused("", "model must be")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    expected = reply(write_tiny_model(tmp_path, shards=2))
    template = json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    (tmp_path / "chat_template.jinja").write_text(template)
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert reply(tmp_path) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gpt2"},
        {"model_type": None},
        {"model_type": ["llama"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"quantization_config": {"quant_method": "gptq"}},
        {"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}},
        {"quantization": {"bits": 4, "group_size": 64, "lm_head": {"bits": 7}}},
        {"rope_traditional": True},
        {"hidden_act": "gelu"},
        {"mlp_bias": True},
        {"rope_interleaved": True},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "longrope"}},
        {"rope_parameters": {"mrope_section": [1, 2, 3]}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"layer_types": ["full_attention", "linear_attention"], "model_type": "qwen3"},
    ],
    ids=str,
)
def test_an_unsupported_option_is_refused_by_name_before_any_other_file_is_needed(tmp_path, change):
    edit_json(tmp_path / "config.json", **SETTINGS | change)
    refused(tmp_path, next(iter(change)), UnsupportedError)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": None},
        {"hidden_size": "72"},
        {"vocab_size": -1},
        {"num_hidden_layers": 10**9},
        {"num_attention_heads": 0},
        {"num_key_value_heads": 4},
        {"head_dim": 7},
        {"rms_norm_eps": float("nan")},
        {"rope_theta": "big"},
        {"rope_scaling": "yarn"},
        {"tie_word_embeddings": "false"},
        {"sliding_window": 0, "model_type": "mistral"},
        {"layer_types": ["full_attention"], "model_type": "qwen2"},
        {"layer_types": ["sliding_attention"] * 2, "model_type": "qwen2"},
    ],
    ids=str,
)
def test_a_malformed_config_names_the_key(tmp_path, change):
    edit_json(tmp_path / "config.json", **SETTINGS | change)
    refused(tmp_path, next(iter(change)), CheckpointError)


def test_yarn_extends_the_context():
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert describe(SETTINGS | {"rope_scaling": scaling}).context == 2048
