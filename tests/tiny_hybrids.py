"""Small hybrid models as llama.cpp and mlx-lm would convert them, each beside a plain twin of its decoded weights."""

import json

import gguf
import torch
from safetensors.torch import load_file, save_file
from tiny_models import HYBRID, HYBRID_MOE
from tiny_quantised import byte_vocabulary, plain_model, quantised, write_tiny_mlx

_BLOCKED = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
DENSE = HYBRID | _BLOCKED
MOE = HYBRID_MOE | _BLOCKED | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}

_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_PREDICTOR = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def is_centred(name):
    return "norm" in name and "linear_attn" not in name


def hybrid_gguf(twin, **changes):
    """The metadata and tensors of a GGUF of `DENSE` or `MOE`, whose matrices are Q8_0."""
    settings, weights = plain_model(twin, changes)
    sparse = "num_experts" in settings
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35MOE if sparse else gguf.MODEL_ARCH.QWEN35, 4)
    tensors = {}
    for name, tensor in weights.items():
        order, spelled = _tiled(name, tensor), _spelled(name, names)
        values = tensor[order].squeeze()
        values = values + 1 if is_centred(name) else -values.exp() if name.endswith("A_log") else values
        if values.ndim == 1 or "conv1d" in name:
            tensors[spelled] = quantised("F32", values)[0]
        else:
            tensors[spelled], tensor[order] = quantised("Q8_0", values)
    save_file(weights, twin / "model.safetensors")
    blocks = 3 + settings.get("mtp_num_hidden_layers", 0)
    metadata = {key: settings.get(name) for key, name in _KEYS.items()} | {
        "block_count": blocks,
        "feed_forward_length": None if sparse else settings["intermediate_size"],
        "full_attention_interval": 2,
        "rope.dimension_count": 8,
        "rope.dimension_sections": [2, 1, 1, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 6 * 32,
    }
    architecture = "qwen35moe" if sparse else "qwen35"
    metadata = {f"{architecture}.{key}": value for key, value in metadata.items()}
    return {"general.architecture": architecture, **metadata, **byte_vocabulary()}, tensors


def _spelled(name, names):
    if name.startswith("mtp.") and "layers" not in name:
        return f"blk.3.nextn.{_PREDICTOR[name.split('.')[1]]}.weight"
    name = name.replace("mtp.layers.0", "model.layers.3").replace("dt_bias", "dt_proj.bias")
    return names.get_name(f"{name}.weight" if name.endswith("_proj") else name, (".weight", ".bias"))


def _tiled(name, tensor):
    """The index that puts the value heads of key heads 0 and 1 by turns."""
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return slice(None)
    heads = torch.tensor([0, 3, 1, 4, 2, 5])
    if len(tensor) == len(heads):
        return heads
    values = (32 * heads[:, None] + torch.arange(32)).flatten()
    if "out_proj" in name:
        return slice(None), values
    keys = len(tensor) - len(values)
    return torch.cat((torch.arange(keys), keys + values))


def write_hybrid_mlx(folder, twin, recipe, **changes):
    write_tiny_mlx(folder, twin, recipe, **changes)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensor = tensor + 1 if is_centred(name) else tensor.transpose(1, 2) if "conv1d" in name else tensor
        if not name.startswith("mtp."):
            tensors[f"language_model.{name}"] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "mlx"})
    text = json.loads((folder / "config.json").read_text())
    record = {f"language_model.{key}" if "." in key else key: each for key, each in text.pop("quantization").items()}
    del text["quantization_config"]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "quantization": record}
    (folder / "config.json").write_text(json.dumps(outer))
    return folder
