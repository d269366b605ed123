"""Random weights in the shapes of real models, for timing and testing with no download."""

from typing import Any

import torch

from truetile.errors import InputError
from truetile.models.config import ModelConfig, describe
from truetile.models.weights import Weights, build_weights

SHAPES: dict[str, dict[str, Any]] = {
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
}


def named_shape(name: str, **changes: Any) -> ModelConfig:
    """One of `SHAPES`, with any of its config.json keys changed."""
    if name not in SHAPES:
        raise InputError(f"shape must be {' or '.join(SHAPES)}, and is {name!r}")
    return describe(SHAPES[name] | changes)


def random_weights(config: ModelConfig, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Weights:
    """Made on the device. Each matrix keeps its input's scale, so activations stay finite at any depth."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(name: str, place: torch.Tensor) -> None:
        if place.ndim >= 2:
            place.normal_(0.0, place.shape[-1] ** -0.5, generator=generator)
        else:
            place.normal_(1.0 if "norm" in name else 0.0, 0.1, generator=generator)

    return build_weights(config, draw, dtype, device)
