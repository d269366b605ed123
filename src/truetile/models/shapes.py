"""Random weights in the shapes of real models, for timing and testing with no download."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from truetile.errors import InputError
from truetile.formats import synthetic
from truetile.formats.weight import Weight
from truetile.models.config import ModelConfig, describe
from truetile.models.parts import EMBEDDING, HEAD, Part
from truetile.models.weights import Weights, build_weights

QUANTISATIONS = ("Q4_K_M", *synthetic.NAMES)
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "qwen3-8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "dtype": "bfloat16",
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "dtype": "bfloat16",
    },
    "qwen3.6-35b-a3b": {
        "model_type": "qwen3_5_moe",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 262144,
        "rope_theta": 1e7,
        "dtype": "bfloat16",
    },
}


def named_shape(name: str, **changes: Any) -> ModelConfig:
    """One of `SHAPES`, with any of its config.json keys changed."""
    if name not in SHAPES:
        raise InputError(f"shape must be {' or '.join(SHAPES)}, and is {name!r}")
    return describe(SHAPES[name] | changes)


def random_weights(
    config: ModelConfig, dtype: torch.dtype, device: torch.device, seed: int = 0, quantisation: str | None = None
) -> Weights:
    """Made on the device. Each matrix keeps its input's scale, so activations stay finite at any depth."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(name: str, place: torch.Tensor) -> None:
        if place.ndim >= 2:
            place.normal_(0.0, place.shape[-1] ** -0.5, generator=generator)
        else:
            place.normal_(1.0 if "norm" in name else 0.0, 0.1, generator=generator)

    def pack(parts: Sequence[Part]) -> Weight:
        name, rows, depth = parts[0].name, sum(part.taken[0] for part in parts), parts[0].shape[-1]
        kind = packed_type(config, str(quantisation), name)
        return synthetic.random_weight(kind, rows, depth, dtype, device, zlib.crc32(f"{seed} {name}".encode()))

    return build_weights(config, draw, dtype, device, None if quantisation is None else pack)


def packed_type(config: ModelConfig, quantisation: str, name: str) -> str:
    """Q4_K_M widens the head, and V and down in the outer eighths of the layers and in every third between."""
    if quantisation != "Q4_K_M":
        return quantisation
    if (found := re.fullmatch(r"model\.layers\.(\d+)\..*\.(v_proj|in_proj_qkv|down_proj)\.weight", name)) is None:
        return "Q6_K" if name == (EMBEDDING if config.tied_head else HEAD) else "Q4_K"
    layer, first, last = int(found[1]), config.layers // 8, 7 * config.layers // 8
    return "Q4_K" if layer in range(first, last) and (layer - first) % 3 < 2 else "Q6_K"
