"""The references in float32 give transformers' logits and greedy tokens."""

import pytest
import torch
from tiny_models import REAL_MODEL, chunk_ends, logits_by_length, random_tokens, write_tiny_model

import truetile

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("references")

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TRAINED = {"original_max_position_embeddings": 64}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "num_hidden_layers": 3}
VARIANTS = {
    "llama": {"shards": 3},
    "llama, tied, with biases": {"tie_word_embeddings": True, "attention_bias": True, "head_dim": 20},
    "llama 3": {"rope_scaling": LLAMA3 | TRAINED},
    "llama, linear": {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": None},
    "mistral": {"model_type": "mistral", "sliding_window": 11},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None, "head_dim": 16},
    "qwen2": {"model_type": "qwen2", "sliding_window": 5, "tie_word_embeddings": True},
    "qwen2, windows": {"model_type": "qwen2", "shards": 2, **WINDOWED},
    "qwen3": {"model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    "qwen3, windows": {"model_type": "qwen3", "head_dim": 8, "attention_bias": True, **WINDOWED},
    "qwen3, yarn": {"model_type": "qwen3", "rope_scaling": {"rope_type": "yarn", "factor": 8.0, **TRAINED}},
}


def greedy(peer, prompt, count):
    return peer.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_in_old_and_new_files(variant, tmp_path):
    old, new = write_tiny_model(tmp_path / "old", **VARIANTS[variant]), tmp_path / "new"
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(old, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    peer.save_pretrained(new, max_shard_size="150KB")
    (new / "tokenizer.json").write_bytes((old / "tokenizer.json").read_bytes())
    assert (new / "model.safetensors.index.json").exists()
    assert "rope_parameters" in (new / "config.json").read_text()

    prompts = [random_tokens(length, seed=length) for length in (45, 1, 18)]
    tokens = [greedy(peer, prompt, 10) for prompt in prompts]
    with torch.no_grad():
        logits = peer(torch.tensor(prompts[:1])).logits[0]
    for folder in (old, new):
        engine = truetile.load(folder, device="cpu", chunk_tokens=16)
        assert [completion.token_ids for completion in engine.generate(prompts, max_tokens=10)] == tokens
        for length, ours in logits_by_length(engine, prompts[0], chunk_ends(45, 11)).items():
            torch.testing.assert_close(ours, logits[length - 1], atol=5e-5, rtol=0)


def test_a_real_model():
    engine = truetile.load(REAL_MODEL, device="cpu")
    peer = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    questions = ["What is the capital of France?", "Write a haiku about {{ rain }}, 雨."]
    for question, ours in zip(questions, engine.generate(questions, max_tokens=16), strict=True):
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        assert ours.prompt_token_ids == prompt["input_ids"]
        assert ours.token_ids == greedy(peer, ours.prompt_token_ids, 16)
        assert ours.text == tokenizer.decode(ours.token_ids, skip_special_tokens=True)
    assert engine.description == "llama in float32, running the PyTorch references on the CPU"
