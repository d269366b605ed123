"""Models that llama.cpp and mlx-lm converted themselves, against float32 runs of the same decoded weights.

These need the tools that .ci/install-converters installs, and are skipped without them. `-s` shows the figures.
"""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from converter_kit import SHORT, TEXT, assert_same_predictions, needs_llama_cpp, run
from safetensors.torch import load_file
from tiny_models import REAL_MODEL, write_tiny_model
from tiny_quantised import MIXTURES, SIZES, gguf_places, overwrite, piece_vocabulary, write_gguf

import truetile
from truetile.checkpoints.gguf.file import GgufFile
from truetile.checkpoints.gguf.vocabulary import read_tokenizer
from truetile.checkpoints.locate import open_checkpoint
from truetile.models.decoder import Batch
from truetile.models.families import FAMILIES

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("references")

CHUNK, CHUNKS = 256, 2  # llama-perplexity's
ODD_PIECES = [
    *"abcXZ0129 \n\t\r.,!'/<>|_\x04\x1c\x85\xa0\u2003\u200bé²٣▁😀",
    *("   ", "\n\n", "'s", "'LL", " the", "HTTPServer", "e\u0301", "日本語", "Привет", "a  1\n\n  23"),
    *("<s>", "</s>", "<unk>", "<0x41>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|start_of_role|>"),
]


def source(model, folder):
    """The real model, or a tiny one that borrows its tokenizer, since the converter knows a tokenizer by its hash."""
    real = open_checkpoint(REAL_MODEL)
    real.tokenizer()
    if model == "real":
        real.tensors()
        return real.folder.root
    changes = {"vocab_size": real.config()["vocab_size"], "architectures": [FAMILIES[model].architecture]}
    changes |= {"intermediate_size": 128, "moe_intermediate_size": 64, "num_local_experts": 12, "num_experts": 12}
    spelled_out = {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "attention_bias": False,
        "tie_word_embeddings": True,
    }
    write_tiny_model(folder, **SIZES | MIXTURES[model] | changes | spelled_out)  # mlx-lm has no defaults for those
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real.folder.root / name, folder / name)
    return folder


def all_logits(engine, token_ids):
    runner, count = engine._runner, len(token_ids)
    pages, size = runner.cache.take(count), runner.cache.page_size
    slots = [pages[position // size] * size + position % size for position in range(count)]
    parts = (token_ids, range(count), slots, [pages], [count], [0, count])
    batch = Batch(*(torch.tensor(part, dtype=torch.int32) for part in parts), count, None)
    return runner.decoder.logits(batch, runner.cache.layers)


def assert_same_tokens(path, scratch):
    text = "".join(["x", *random.Random(0).choices(ODD_PIECES, k=5000), TEXT.read_text(), "x"])
    scratch.write_bytes(text.encode())
    theirs = run("llama-tokenize", "-m", path, "-f", scratch, "--ids", "--no-escape", "--log-disable").stdout
    assert read_tokenizer(GgufFile(path)).encode(text, raw=True) == json.loads(theirs)


def decoded_peer(folder, path):
    """The original model in transformers, with the GGUF's weights as the gguf package decodes them."""
    files = folder.glob("*.safetensors")
    weights = {name: torch.zeros(tensor.shape) for file in files for name, tensor in load_file(file).items()}
    _, places = gguf_places(json.loads((folder / "config.json").read_text()), weights)
    for tensor in gguf.GGUFReader(path).tensors:
        overwrite(*places.pop(tensor.name), torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    assert not places
    config = transformers.AutoConfig.from_pretrained(folder)
    peer = getattr(transformers, config.architectures[0])
    return peer.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)


@needs_llama_cpp
@pytest.mark.parametrize("model", ["real", *MIXTURES])
def test_llama_cpp(model, tmp_path):
    folder, whole, path = source(model, tmp_path / "source"), tmp_path / "whole.gguf", tmp_path / "model.gguf"
    run(sys.executable, shutil.which("convert_hf_to_gguf.py"), folder, "--outfile", whole, "--outtype", "bf16")
    run("llama-quantize", whole, path, "Q4_K_M", 1)
    engine = truetile.load(path, device="cpu")
    token_ids = engine.tokenizer.encode(TEXT.read_text(), raw=True)
    chunks = torch.tensor(token_ids[: CHUNK * CHUNKS]).view(CHUNKS, CHUNK)
    chunks = chunks if model == "real" else chunks[:1, :SHORT]
    if engine.tokenizer.start:
        chunks[:, 0] = token_ids[0]
    ours = torch.stack([all_logits(engine, chunk.tolist()) for chunk in chunks])
    with torch.no_grad():
        assert_same_predictions(ours[0], decoded_peer(folder, path)(chunks[:1]).logits[0])
    if model != "real":
        return

    # llama-perplexity scores the second half of each chunk.
    loss = torch.nn.functional.cross_entropy(
        ours[:, CHUNK // 2 : -1].flatten(0, 1), chunks[:, CHUNK // 2 + 1 :].flatten()
    )
    sizes = ("-c", CHUNK, "-b", CHUNK, "--chunks", CHUNKS)
    said = run("llama-perplexity", "-m", path, "-f", TEXT, *sizes, "--threads", 1, "--no-warmup")
    theirs = float(re.search(r"PPL = ([\d.]+)", said.stderr + said.stdout)[1])
    print(f"perplexity {loss.exp():.4f}, and llama-perplexity's {theirs:.4f}")
    assert loss.exp().item() == pytest.approx(theirs, rel=0.01)

    assert_same_tokens(path, tmp_path / "text")
    question, original = "What is the capital of France?", open_checkpoint(folder).tokenizer()
    reply = engine.generate(question, max_tokens=4)
    assert reply.prompt_token_ids == original.encode(question, raw=False)
    assert reply.text == original.decode(reply.token_ids) and original.stop_tokens <= engine.tokenizer.stop_tokens


@needs_llama_cpp
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "tiny"])
def test_token_ids_equal_llama_cpps(name, tmp_path):
    path = Path(shutil.which("convert_hf_to_gguf.py")).parent / "models" / f"ggml-vocab-{name}.gguf"
    if name == "tiny":
        path = write_gguf(tmp_path / "tiny.gguf", piece_vocabulary())
    elif not path.exists():
        pytest.skip("needs the vocabularies that lie beside the converter in llama.cpp's source")
    assert_same_tokens(path, tmp_path / "text")


@pytest.mark.parametrize("model", ["real", *MIXTURES])
def test_mlx_lm(model, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm", reason="needs mlx-lm: see .ci/install-converters")
    import mlx.core as mx

    path = tmp_path / "mlx"
    mlx_lm.convert(str(source(model, tmp_path / "source")), str(path), quantize=True)
    engine = truetile.load(path, device="cpu")
    token_ids = engine.tokenizer.encode(TEXT.read_text(), raw=True)[:SHORT]
    peer, _ = mlx_lm.utils.load_model(path)
    peer.set_dtype(mx.float32)
    theirs = mlx_lm.utils.dequantize_model(peer)(mx.array([token_ids]))[0]
    assert_same_predictions(all_logits(engine, token_ids), torch.from_numpy(np.array(theirs)))
