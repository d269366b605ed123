"""Tiny hybrid models that llama.cpp and mlx-lm converted themselves, against those programs' own results.

These need the tools that .ci/install-converters installs, and are skipped without them. `-s` shows the figures.
"""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from bare_decoder import Session, load_decoder
from converter_kit import SHORT, TEXT, assert_same_predictions, needs_llama_cpp, run
from tiny_hybrids import DENSE, MOE
from tiny_models import PREDICTING, REAL_MODEL, edit_json, write_tiny_model
from tiny_quantised import SIZES

from truetile.checkpoints.locate import open_checkpoint

pytestmark = pytest.mark.usefixtures("references")

# llama.cpp has one size for keys and values, and mlx-lm reads only an interval and its own rope_parameters.
ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
CHANGES = {
    "linear_key_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 2,
    "rope_parameters": ROPE,
}
MODELS = {
    "dense": (DENSE | {"intermediate_size": 128, "tie_word_embeddings": True}, "Qwen3_5"),
    "moe": (MOE | {"moe_intermediate_size": 64}, "Qwen3_5Moe"),
}


def source(model, folder):
    """With a real model's tokenizer, since the converter knows a tokenizer by its hash."""
    real, (settings, stem) = open_checkpoint(REAL_MODEL), MODELS[model]
    token_ids = real.tokenizer().encode(TEXT.read_text(), raw=True)[:SHORT]
    write_tiny_model(folder, **SIZES | settings | CHANGES | PREDICTING, vocab_size=real.config()["vocab_size"])
    outer = {
        "model_type": settings["model_type"].removesuffix("_text"),
        "architectures": [f"{stem}ForConditionalGeneration"],
    }
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real.folder.root / name, folder / name)
    return folder, token_ids


def llama_cpp_logits(path, saved):
    """What llama-perplexity scores, which is the second half of a chunk. It saves 16 bits of each value."""
    sizes, exact = ("-c", SHORT, "-b", SHORT, "--chunks", 1), ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    run("llama-perplexity", "-m", path, "-f", TEXT, *sizes, *exact, "-t", 1, "--no-warmup", "--save-all-logits", saved)
    rows = np.fromfile(saved, np.uint16, offset=20 + 4 * SHORT).reshape(SHORT // 2 - 1, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    return torch.from_numpy(least + scale * rows[:, 4:])


def results(path, token_ids):
    session = Session(load_decoder(path, predicting=True))
    hidden = session.hidden(token_ids[:-1])
    return [session.decoder.project(each) for each in (hidden, session.predict(token_ids[1:], hidden))]


@needs_llama_cpp
@pytest.mark.parametrize("model", MODELS)
def test_llama_cpp(model, tmp_path):
    folder, token_ids = source(model, tmp_path / "source")
    original = results(folder, token_ids)
    whole, packed, decoded = (tmp_path / f"{name}.gguf" for name in ("whole", "packed", "decoded"))
    # Given the model's type, transformers would hand the converter Qwen's pre-tokenizer. Given a quantization_config,
    # the converter leaves a dense model's projections apart, which build 9222 needs.
    for changes in [{"model_type": ""}, {"quantization_config": {"bits": 32}}][: 2 if model == "dense" else 1]:
        edit_json(folder / "config.json", **changes)
        run(sys.executable, shutil.which("convert_hf_to_gguf.py"), folder, "--outfile", whole, "--outtype", "f32")
        torch.testing.assert_close(results(whole, token_ids), original, atol=5e-5, rtol=0)

    run("llama-quantize", whole, packed, "Q4_K_M", 1)
    run("llama-quantize", "--allow-requantize", packed, decoded, "F32", 1)  # or it would round the activations too
    ours = Session(load_decoder(packed)).logits(token_ids)[SHORT // 2 : -1]
    assert_same_predictions(ours, llama_cpp_logits(decoded, tmp_path / "logits"))


@pytest.mark.parametrize("model", MODELS)
def test_mlx_lm(model, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm", reason="needs mlx-lm: see .ci/install-converters")
    import mlx.core as mx

    (folder, token_ids), path = source(model, tmp_path / "source"), tmp_path / "mlx"
    mlx_lm.convert(str(folder), str(path), quantize=True)
    peer, _ = mlx_lm.utils.load_model(path)
    peer.set_dtype(mx.float32)
    theirs = mlx_lm.utils.dequantize_model(peer)(mx.array([token_ids]))[0]
    assert_same_predictions(Session(load_decoder(path)).logits(token_ids), torch.from_numpy(np.array(theirs)))
