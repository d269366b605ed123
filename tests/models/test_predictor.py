"""The prediction head against a plain statement of what vLLM's Qwen3_5MultiTokenPredictor computes."""

import pytest
import torch
from bare_decoder import Session, load_decoder
from safetensors.torch import load_file
from tiny_models import HYBRID, HYBRID_MOE, PREDICTING, SETTINGS, edit_json, random_tokens, write_tiny_model
from torch.nn.functional import scaled_dot_product_attention, silu

from truetile.checkpoints.locate import open_checkpoint
from truetile.errors import InputError, UnsupportedError
from truetile.models.weights import device_bytes, parameter_count

pytestmark = pytest.mark.usefixtures("references")


def plain_head(tensors, next_ids, hidden):
    """In float64, from the checkpoint's own tensors, for one sequence that starts at position 0."""
    size, heads = HYBRID["head_dim"], SETTINGS["num_attention_heads"]

    def norm(x, name):
        scale = 1 + tensors[f"mtp.{name}.weight"]
        return x / (x.square().mean(-1, keepdim=True) + SETTINGS["rms_norm_eps"]).sqrt() * scale

    def times(x, name):
        return x @ tensors[f"mtp.{name}.weight"].T

    def turn(x):
        pairs = size // 8
        angles = torch.arange(len(x))[:, None, None] * SETTINGS["rope_theta"] ** -(torch.arange(pairs).double() / pairs)
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles).exp()
        return torch.cat((turned.real, turned.imag, x[..., 2 * pairs :]), -1)

    def mlp(x, name):
        return times(silu(times(x, f"{name}.gate_proj")) * times(x, f"{name}.up_proj"), f"{name}.down_proj")

    def experts(x, name):
        gate, up = torch.einsum("th,ewh->tew", x, tensors[f"mtp.{name}.experts.gate_up_proj"]).chunk(2, -1)
        each = torch.einsum("tew,ehw->teh", silu(gate) * up, tensors[f"mtp.{name}.experts.down_proj"])
        scores = times(x, f"{name}.gate").softmax(-1)
        scores = scores * (scores >= scores.topk(HYBRID_MOE["num_experts_per_tok"]).values[:, -1:])
        routed = torch.einsum("te,teh->th", scores / scores.sum(-1, keepdim=True), each)
        return routed + times(x, f"{name}.shared_expert_gate").sigmoid() * mlp(x, f"{name}.shared_expert")

    embedded = norm(tensors["model.embed_tokens.weight"][next_ids], "pre_fc_norm_embedding")
    stream = times(torch.cat((embedded, norm(hidden.double(), "pre_fc_norm_hidden")), -1), "fc")
    x, block = norm(stream, "layers.0.input_layernorm"), "layers.0.self_attn"
    q, gate = times(x, f"{block}.q_proj").view(len(x), heads, 2, size).unbind(2)
    k, v = (times(x, f"{block}.{name}_proj").view(len(x), -1, size) for name in "kv")
    q, k = turn(norm(q, f"{block}.q_norm")), turn(norm(k, f"{block}.k_norm"))
    mixed = scaled_dot_product_attention(*(each.transpose(0, 1) for each in (q, k, v)), is_causal=True, enable_gqa=True)
    stream = stream + times((mixed.transpose(0, 1) * gate.sigmoid()).flatten(1), f"{block}.o_proj")
    feed = experts if "mtp.layers.0.mlp.gate.weight" in tensors else mlp
    return norm(stream + feed(norm(stream, "layers.0.post_attention_layernorm"), "layers.0.mlp"), "norm")


@pytest.mark.parametrize("settings", [HYBRID, HYBRID_MOE], ids=["dense", "moe"])
def test_a_prompt_and_two_drafts(settings, tmp_path):
    folder = write_tiny_model(tmp_path, **settings | PREDICTING)
    tensors = {name: tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()}
    session, prompt = Session(load_decoder(folder, predicting=True)), random_tokens(20)
    next_ids, given = prompt[1:], session.hidden(prompt[:-1])
    ours = session.predict(next_ids, given)
    for _ in range(2):
        next_ids.append(session.decoder.project(ours[-1:]).argmax().item())
        given = torch.cat((given, ours[-1:]))
        ours = torch.cat((ours, session.predict(next_ids[-1:], given[-1:])))
    logits = plain_head(tensors, next_ids, given) @ tensors["lm_head.weight"].T
    torch.testing.assert_close(session.decoder.project(ours).double(), logits, atol=2e-5, rtol=0)


def test_the_head_is_loaded_and_counted_only_when_asked_for(tmp_path):
    folder = write_tiny_model(tmp_path, **HYBRID | PREDICTING)
    sizes = {name: tensor.numel() for name, tensor in load_file(folder / "model.safetensors").items()}
    for predicting in (False, True):
        decoder = load_decoder(folder, predicting=predicting)
        count = sum(size for name, size in sizes.items() if predicting or not name.startswith("mtp."))
        assert (decoder.weights.predictor is not None) == predicting and parameter_count(decoder.config) == count
        assert device_bytes(decoder.config, torch.float32, open_checkpoint(folder).tensors()) == 4 * count
    edit_json(folder / "config.json", mtp_num_hidden_layers=2)
    with pytest.raises(UnsupportedError, match="head of 2 layers"):
        load_decoder(folder, predicting=True)


def test_a_head_that_only_the_config_states_is_refused(tmp_path):
    edit_json(write_tiny_model(tmp_path, **HYBRID) / "config.json", **PREDICTING)
    with pytest.raises(InputError, match="has no multi-token-prediction head"):
        load_decoder(tmp_path, predicting=True)
