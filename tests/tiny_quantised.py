"""Small GGUF and MLX checkpoints, each with a plain float32 twin that holds its decoded weights."""

import json
import re

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, TokenType
from safetensors.torch import load_file, save_file
from tiny_models import END, START, TEMPLATE, byte_tokenizer, edit_json, write_tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": {"model_type": "qwen3_moe", "moe_intermediate_size": 32, "norm_topk_prob": True, **EXPERTS},
    "mixtral": {"model_type": "mixtral", **EXPERTS},
    "granitemoe": {
        "model_type": "granitemoe",
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.125,
        "logits_scaling": 2.0,
        **EXPERTS,
    },
}

_ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
# The gguf package cannot write these types, so their blocks are random: the offset and values of their fp16 scales.
_DRAWN = {"Q4_K": (0, [4e-4, 3e-3]), "Q6_K": (208, [6e-5])}


def byte_vocabulary():
    codec = byte_tokenizer()
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*map(codec.id_to_token, range(259)), "zq"],
        "tokenizer.ggml.token_type": [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * 3 + [TokenType.NORMAL],
        "tokenizer.ggml.merges": ["z q"],
        "tokenizer.ggml.bos_token_id": START,
        "tokenizer.ggml.eos_token_id": END,
        "tokenizer.chat_template": TEMPLATE,
    }


def piece_vocabulary():
    """For SentencePiece. The runs of spaces tie, as they do in Llama's."""
    scores = {"bc": -1, "▁a": -2, "ab": -3, "▁▁": -9, "▁▁▁": -9, "▁▁▁▁": -9, **dict.fromkeys("▁abc", -20)}
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        "tokenizer.ggml.token_type": kinds + [TokenType.NORMAL] * len(scores),
        "tokenizer.ggml.scores": [0.0] * len(kinds) + list(map(float, scores.values())),
    }


def write_gguf(path, metadata, tensors=None, **splitting):
    """`tensors` maps names to a type's name and its bytes. A value of None leaves a key or a tensor out."""
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", "llama"), **splitting)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[1], raw_dtype=GGMLQuantizationType[tensor[0]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantised(type_name, values):
    """A tensor for `write_gguf`, and the values that it decodes to."""
    kind = GGMLQuantizationType[type_name]
    if type_name in _DRAWN:
        (block, size), (offset, scales) = gguf.GGML_QUANT_SIZES[kind], _DRAWN[type_name]
        data = np.random.default_rng(values.numel()).integers(0, 256, (values.numel() // block, size), np.uint8)
        data[:, offset : offset + 2 * len(scales)] = np.float16(scales).view(np.uint8)
        data = data.reshape(*values.shape[:-1], -1)
    else:
        data = gguf.quantize(values.float().numpy(), kind).view(np.uint8)
    return (type_name, data), torch.tensor(gguf.dequantize(data, kind))


def paired(rows, heads):
    """The order in which llama.cpp's converter stores the rows of Q or K."""
    size = rows // heads
    return [head * size + half + pair for head in range(heads) for pair in range(size // 2) for half in (0, size // 2)]


def gguf_places(settings, weights):
    """For each of a GGUF's tensors, the views of `weights` that it stacks, and the order of its rows."""
    architecture = _ARCHITECTURES.get(settings["model_type"], settings["model_type"])
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, places = gguf.get_tensor_name_map(number, settings["num_hidden_layers"]), {}
    for name, tensor in sorted(weights.items(), key=lambda item: len(item[0])):  # expert 2 before expert 10
        if found := re.search(r"(\d+)\.\w+\.experts\.\d+\.(\w+)", name):
            places.setdefault(f"blk.{found[1]}.ffn_{_ROLES[found[2]]}_exps.weight", ([], slice(None)))[0].append(tensor)
        elif found := re.search(r"(\d+)\.\w+\.input_linear", name):
            for role, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                places[f"blk.{found[1]}.ffn_{role}_exps.weight"] = list(half), slice(None)
        else:
            heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(name.split(".")[-2])
            order = paired(len(tensor), settings[heads]) if heads and "qwen" not in architecture else slice(None)
            places[names.get_name(name, (".weight", ".bias"))] = list(tensor) if tensor.ndim == 3 else [tensor], order
    return architecture, places


def overwrite(views, order, values):
    for view, rows in zip(views, values.reshape(len(views), *views[0].shape), strict=True):
        view[order] = rows


def tiny_gguf(twin, types=None, **changes):
    """The metadata and tensors of a GGUF. `types` maps parts of names to types, and other matrices are Q8_0."""
    settings, weights = plain_model(twin, changes)
    architecture, places = gguf_places(settings, weights)
    tensors = {}
    for name, (views, order) in places.items():
        values = torch.stack(views) if len(views) > 1 else views[0][order]
        matrix_type = next((kind for part, kind in (types or {}).items() if part in name), "Q8_0")
        tensors[name], decoded = quantised(matrix_type if values.ndim > 1 else "F32", values)
        overwrite(views, order, decoded)
    save_file(weights, twin / "model.safetensors")
    metadata = {f"{architecture}.{key}": settings.get(name) for key, name in _KEYS.items()}
    if settings["head_dim"] * settings["num_attention_heads"] != settings["hidden_size"]:
        metadata[f"{architecture}.attention.key_length"] = settings["head_dim"]
    return {"general.architecture": architecture, **metadata, **byte_vocabulary()}, tensors


def write_tiny_mlx(folder, twin, recipe, **changes):
    """`recipe` maps parts of names to (bits, group size), or to None for a plain module. Others get (4, 32)."""
    _, weights = plain_model(twin, changes)
    write_tiny_model(folder, **SIZES | changes)
    modules, stored, overrides = {}, {}, {}
    for name, tensor in weights.items():
        if found := re.fullmatch(r"(.*)\.experts\.\d+\.(\w+)\.weight", name):
            modules.setdefault(f"{found[1]}.switch_mlp.{_ROLES[found[2]]}_proj", []).append(tensor)
        elif found := re.fullmatch(r"(.*)\.(input_linear.weight|output_linear.weight|experts\.\w+_proj)", name):
            roles = ("gate", "up") if found[2].startswith(("input", "experts.gate")) else ("down",)
            for role, part in zip(roles, tensor.chunk(len(roles), 1), strict=True):
                modules[f"{found[1]}.switch_mlp.{role}_proj"] = list(part)
        elif tensor.ndim == 2:
            modules[name.removesuffix(".weight")] = [tensor]
        else:
            stored[name] = tensor
    for module, views in modules.items():
        values = torch.stack(views) if len(views) > 1 else views[0]
        choice = next((choice for part, choice in recipe.items() if part in module), (4, 32))
        if choice is None:
            stored[f"{module}.weight"], overrides[module] = values, False
            continue
        planes, decoded = _affine(values, *choice)
        stored |= {f"{module}.{name}": plane for name, plane in planes.items()}
        overwrite(views, slice(None), decoded)
        if choice != (4, 32):
            overrides[module] = {"bits": choice[0], "group_size": None if choice[0] == 6 else choice[1]}
    save_file(weights, twin / "model.safetensors")
    save_file(stored, folder / "model.safetensors", {"format": "mlx"})
    record = {"bits": 4, "group_size": 32, "mode": "affine", **overrides}
    edit_json(folder / "config.json", quantization=record, quantization_config=record)
    return folder


def plain_model(folder, changes):
    write_tiny_model(folder, **SIZES | changes)
    weights = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), weights


def _affine(values, bits, group_size):
    groups = values.unflatten(-1, (-1, group_size))
    biases = groups.amin(-1, keepdim=True).half()
    scales = ((groups.amax(-1, keepdim=True) - biases) / (2**bits - 1)).half()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    stream = np.unpackbits(codes.byte().numpy()[..., None], -1, bits, "little").reshape(*values.shape[:-1], -1)
    words = torch.from_numpy(np.packbits(stream, -1, "little").view(np.uint32))
    return {"weight": words, "scales": scales[..., 0], "biases": biases[..., 0]}, (codes * scales + biases).flatten(-2)
