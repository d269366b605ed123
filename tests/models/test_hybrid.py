"""Qwen3.5's decoder against transformers, and what its config may not say."""

import shutil

import pytest
import torch
from bare_decoder import Session, load_decoder
from safetensors import safe_open
from tiny_models import HYBRID, HYBRID_MOE, PREDICTING, SETTINGS, random_tokens, write_tiny_model

import truetile
from truetile.errors import CheckpointError, InputError, UnsupportedError
from truetile.models.config import describe
from truetile.models.shapes import named_shape
from truetile.models.weights import parameter_count

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("references")

PROMPT = random_tokens(70, vocabulary=250)  # past the first of transformers' chunks
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "mrope_section": [2, 2, 2]}
VARIANTS = {
    "dense": HYBRID | PREDICTING | {"tie_word_embeddings": True, "head_dim": 256},
    "dense, biases and yarn": HYBRID
    | {"attention_bias": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_conv_kernel_dim": 3},
    "moe": HYBRID_MOE | {"layer_types": None, "full_attention_interval": 2, "num_hidden_layers": 4, "shards": 2},
}


def assert_as_in_transformers(folder, peer):
    with torch.no_grad():
        logits = peer(torch.tensor([PROMPT])).logits[0]
    tokens = peer.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :].tolist()
    session = Session(load_decoder(folder))
    ours = torch.cat([session.logits(PROMPT[start:end]) for start, end in ((0, 2), (2, 3), (3, 70))])
    torch.testing.assert_close(ours, logits, atol=5e-5, rtol=0)
    engine = truetile.load(folder, device="cpu", chunk_tokens=32)
    assert engine.generate([PROMPT, PROMPT[:9]], max_tokens=8)[0].token_ids == tokens
    return engine


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_greedy_tokens_are_transformers(variant, tmp_path):
    folder = write_tiny_model(tmp_path, **VARIANTS[variant])
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert_as_in_transformers(folder, peer)


def test_the_text_of_a_multimodal_checkpoint_with_experts_one_by_one(tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path / "text", **HYBRID_MOE))
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 72}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text.config.to_dict(), vision_config=vision, image_token_id=261, video_token_id=262
    )
    peer, folder = transformers.Qwen3_5MoeForConditionalGeneration(config).float().eval(), tmp_path / "whole"
    peer.model.language_model.load_state_dict(text.model.state_dict())
    peer.lm_head.load_state_dict(text.lm_head.state_dict())
    peer.save_pretrained(folder)
    names = safe_open(folder / "model.safetensors", "pt").keys()
    assert "model.language_model.layers.2.mlp.experts.4.up_proj.weight" in names
    (folder / "generation_config.json").unlink()
    shutil.copy(tmp_path / "text" / "tokenizer.json", folder)
    engine = assert_as_in_transformers(folder, peer)
    assert engine.tokenizer.stop_tokens == {SETTINGS["eos_token_id"]}
    for token, medium in ((261, "image"), (262, "video")):
        with pytest.raises(InputError, match=f"holds the {medium} token {token}"):
            engine.generate([[*PROMPT, token]])


def test_the_named_shape_has_the_parameters_of_transformers_default():
    with torch.device("meta"):
        peer = transformers.Qwen3_5MoeForCausalLM(transformers.Qwen3_5MoeTextConfig())
    assert parameter_count(named_shape("qwen3.6-35b-a3b")) == peer.num_parameters()


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"linear_num_key_heads": 4}, CheckpointError, "linear_num_key_heads must be a divisor"),
        ({"linear_conv_kernel_dim": 1}, CheckpointError, "linear_conv_kernel_dim"),
        ({"linear_value_head_dim": 512}, CheckpointError, "linear_value_head_dim"),
        ({"partial_rotary_factor": 0.3}, CheckpointError, "partial_rotary_factor"),
        ({"partial_rotary_factor": 1e299}, CheckpointError, "partial_rotary_factor"),
        ({"layer_types": ["linear_attention"]}, CheckpointError, "layer_types"),
        ({"text_config": []}, CheckpointError, "text_config"),
        ({"layer_types": ["sliding_attention"] * 3}, UnsupportedError, "sliding_attention"),
        ({"layer_types": ["linear_attention"] * 3}, UnsupportedError, "all linear_attention"),
        ({"attn_output_gate": False}, UnsupportedError, "attn_output_gate"),
        ({"output_gate_type": "sigmoid"}, UnsupportedError, "output_gate_type"),
        ({"norm_topk_prob": False}, UnsupportedError, "norm_topk_prob"),
        ({"mlp_only_layers": [0]}, UnsupportedError, "mlp_only_layers"),
        ({"architectures": ["Qwen3_5MoeForSequenceClassification"]}, UnsupportedError, "architectures"),
    ],
)
def test_a_config_is_refused_by_name(changes, error, named):
    with pytest.raises(error, match=named):
        describe(SETTINGS | HYBRID_MOE | changes)
