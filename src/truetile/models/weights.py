"""A model's weights: their shapes, their names in a checkpoint, and loading them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from truetile.checkpoints.source import Progress, Tensors, silent
from truetile.models.config import ModelConfig
from truetile.runtime.device import arch_of

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

# The checkpoint's tensors that make up one of ours, by name and shape. Their rows are stacked in this order.
Parts = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    output: torch.Tensor
    mlp_norm: torch.Tensor
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    qkv_bias: torch.Tensor | None = None
    output_bias: torch.Tensor | None = None
    q_norm: torch.Tensor | None = None
    k_norm: torch.Tensor | None = None


@dataclass(frozen=True)
class Weights:
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_norm: torch.Tensor
    head: torch.Tensor


def layer_parts(config: ModelConfig, index: int) -> dict[str, Parts]:
    """The parts of each field of a `Layer`."""
    layer, hidden, wide = f"model.layers.{index}", config.hidden, config.intermediate
    attention, q_width, kv_width = (
        f"{layer}.self_attn",
        config.q_heads * config.head_size,
        config.kv_heads * config.head_size,
    )
    projections = {f"{attention}.q_proj": q_width, f"{attention}.k_proj": kv_width, f"{attention}.v_proj": kv_width}
    fields: dict[str, Parts] = {
        "attention_norm": {f"{layer}.input_layernorm.weight": (hidden,)},
        "qkv": {f"{name}.weight": (rows, hidden) for name, rows in projections.items()},
        "output": {f"{attention}.o_proj.weight": (hidden, q_width)},
        "mlp_norm": {f"{layer}.post_attention_layernorm.weight": (hidden,)},
        "gate": {f"{layer}.mlp.gate_proj.weight": (wide, hidden)},
        "up": {f"{layer}.mlp.up_proj.weight": (wide, hidden)},
        "down": {f"{layer}.mlp.down_proj.weight": (hidden, wide)},
    }
    if config.qkv_bias:
        fields["qkv_bias"] = {f"{name}.bias": (rows,) for name, rows in projections.items()}
    if config.output_bias:
        fields["output_bias"] = {f"{attention}.o_proj.bias": (hidden,)}
    if config.qk_norm:
        fields |= {norm: {f"{attention}.{norm}.weight": (config.head_size,)} for norm in ("q_norm", "k_norm")}
    return fields


def outer_parts(config: ModelConfig) -> dict[str, Parts]:
    """The parts of the fields of `Weights` that lie outside the layers. A tied head has none."""
    table = (config.vocabulary, config.hidden)
    fields: dict[str, Parts] = {"embedding": {_EMBEDDING: table}, "final_norm": {"model.norm.weight": (config.hidden,)}}
    return fields if config.tied_head else fields | {"head": {_HEAD: table}}


def tensor_shapes(config: ModelConfig) -> Parts:
    """Every tensor that a checkpoint must hold."""
    groups = [outer_parts(config), *(layer_parts(config, index) for index in range(config.layers))]
    return {name: shape for group in groups for parts in group.values() for name, shape in parts.items()}


def parameter_count(config: ModelConfig) -> int:
    return sum(map(math.prod, tensor_shapes(config).values()))


def has_own_head(config: ModelConfig, tensors: Tensors) -> bool:
    """As in transformers, a stored head that differs from the embedding outranks a config that ties them."""
    if not config.tied_head:
        return True
    if _HEAD not in tensors or _EMBEDDING not in tensors:
        return False
    for name in (_EMBEDDING, _HEAD):
        tensors.check(name, (config.vocabulary, config.hidden))
    return not torch.equal(tensors.read(_HEAD), tensors.read(_EMBEDDING))


def load_weights(
    config: ModelConfig, dtype: torch.dtype, device: torch.device, tensors: Tensors, progress: Progress = silent
) -> Weights:
    """Check every tensor, then copy each straight into its place, so the device never holds more than the result."""
    shapes = tensor_shapes(config)
    for name, shape in shapes.items():
        tensors.check(name, shape)
    done = 0

    def copy(name: str, place: torch.Tensor) -> None:
        nonlocal done
        stored = tensors.read(name)
        place.copy_(stored if device.type == "cpu" else stored.to(dtype))  # a GPU would convert through a second copy
        done += 1
        progress("loading weights", done, len(shapes))

    return build_weights(config, copy, dtype, device)


def build_weights(
    config: ModelConfig, fill: Callable[[str, torch.Tensor], None], dtype: torch.dtype, device: torch.device
) -> Weights:
    """Allocate the weights, and have `fill` write the place of each of a checkpoint's tensors."""

    # The CPU's float32 BLAS multiplies a few rows faster by a matrix that is stored column by column.
    by_columns = dtype == torch.float32 and arch_of(device) is None

    def stack(parts: Parts) -> torch.Tensor:
        rows, (_, *columns) = [shape[0] for shape in parts.values()], next(iter(parts.values()))
        if by_columns:
            whole = torch.empty(*columns, sum(rows), dtype=dtype, device=device).t()
        else:
            whole = torch.empty(sum(rows), *columns, dtype=dtype, device=device)
        for name, place in zip(parts, whole.split(rows), strict=True):
            fill(name, place)
        return whole

    def build(fields: dict[str, Parts]) -> dict[str, torch.Tensor]:
        return {field: stack(parts) for field, parts in fields.items()}

    outer = build(outer_parts(config))
    layers = tuple(Layer(**build(layer_parts(config, index))) for index in range(config.layers))
    return Weights(outer["embedding"], layers, outer["final_norm"], outer.get("head", outer["embedding"]))
