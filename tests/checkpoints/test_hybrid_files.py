"""Hybrid models in GGUF and MLX files give the results of a plain checkpoint that holds their decoded weights."""

import numpy as np
import pytest
import torch
from bare_decoder import Session, load_decoder
from tiny_hybrids import DENSE, MOE, hybrid_gguf, write_hybrid_mlx
from tiny_models import PREDICTING, random_tokens
from tiny_quantised import quantised, write_gguf

from truetile.errors import CheckpointError, InputError, UnsupportedError
from truetile.formats.packed import Packed
from truetile.runtime.device import cpu_as

PROMPT = random_tokens(22)


def assert_alike(model, twin, predicting=False):
    def results(path):
        session = Session(load_decoder(path, predicting=predicting))
        hidden = session.hidden(PROMPT[:-1])
        return session.decoder.project(hidden), session.predict(PROMPT[1:], hidden) if predicting else None

    with cpu_as(None):
        torch.testing.assert_close(results(model), results(twin), atol=5e-5, rtol=0)


@pytest.mark.parametrize("settings", [DENSE, MOE], ids=["dense", "moe"])
def test_a_gguf_with_its_prediction_head_loaded_or_left(tmp_path, settings):
    path = write_gguf(tmp_path / "model.gguf", *hybrid_gguf(tmp_path, **settings | PREDICTING))
    assert_alike(path, tmp_path, predicting=True)
    weights = load_decoder(path).weights
    assert weights.predictor is None and len(weights.layers) == 3 and isinstance(weights.layers[0].output, Packed)


def test_a_gguf_with_joined_projections_and_listed_layers(tmp_path):
    kinds = {"layer_types": ["full_attention", "linear_attention", "linear_attention"], "attention_bias": True}
    metadata, tensors = hybrid_gguf(tmp_path, **DENSE | kinds)
    metadata["qwen35.attention.recurrent_layers"] = [False, True, True]
    for joined, halves in {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }.items():
        data = np.concatenate([tensors.pop(f"blk.2.{half}.weight")[1] for half in halves])
        tensors[f"blk.2.{joined}.weight"] = "Q8_0", data
    assert_alike(write_gguf(tmp_path / "model.gguf", metadata, tensors), tmp_path)


def test_an_mlx_folder_has_lost_its_prediction_head(tmp_path):
    recipe = {"in_proj_z": (6, 64), "in_proj_a": None, "shared_expert_gate": (8, 64)}
    folder = write_hybrid_mlx(tmp_path / "mlx", tmp_path, recipe, **MOE | PREDICTING)
    assert_alike(folder, tmp_path)
    with pytest.raises(InputError, match="has no multi-token-prediction head"):
        load_decoder(folder, predicting=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gguf", "mlx"])
def test_the_kernels_run_a_packed_hybrid(tmp_path, device, kind):
    changes = MOE | {"num_experts": 2}  # every expert is used, so that no rounding can change the routing
    if kind == "gguf":
        model = write_gguf(tmp_path / "model.gguf", *hybrid_gguf(tmp_path, **changes))
    else:
        model = write_hybrid_mlx(tmp_path / "mlx", tmp_path, {"shared_expert_gate": (8, 64)}, **changes)
    session = Session(load_decoder(model, torch.float16, device))
    ours = torch.cat((session.logits(PROMPT[:5]), session.logits(PROMPT[5:6]))).cpu()
    with cpu_as(None):
        torch.testing.assert_close(ours, Session(load_decoder(tmp_path)).logits(PROMPT[:6]), atol=0.05, rtol=0)


def test_a_ggufs_faults_and_media_tokens_are_named(tmp_path):
    metadata, tensors = hybrid_gguf(tmp_path, **DENSE)

    def load(keys=None, others=None, **options):
        path = write_gguf(tmp_path / "model.gguf", metadata | (keys or {}), tensors | (others or {}))
        return load_decoder(path, **options)

    wrong = {"ssm.inner_size": 100, "ssm.state_size": None, "rope.dimension_count": 34, "nextn_predict_layers": 3}
    for key, value in (wrong | {"attention.recurrent_layers": [True]}).items():
        with pytest.raises(CheckpointError, match=f"qwen35.{key} in .* must be"):
            load({f"qwen35.{key}": value})
    with pytest.raises(UnsupportedError, match=r"has the tensor blk\.3\.nextn\.enorm\.weight"):
        load(others={"blk.3.nextn.enorm.weight": quantised("F32", torch.ones(64))[0]})
    with pytest.raises(InputError, match="has no multi-token-prediction head"):
        load(predicting=True)
    tokens = [{257: "<|video_pad|>"}.get(index, token) for index, token in enumerate(metadata["tokenizer.ggml.tokens"])]
    assert load({"tokenizer.ggml.tokens": tokens}).config.media_tokens == ((257, "video"),)
