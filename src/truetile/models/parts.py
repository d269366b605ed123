"""Which of a checkpoint's tensors make up each of a model's weights."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truetile.models.config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Part(NamedTuple):
    """One of a checkpoint's tensors, or half of it if it holds each expert's gate rows and then its up rows."""

    name: str
    shape: tuple[int, ...]
    half: int | None = None

    @property
    def taken(self) -> tuple[int, ...]:
        """The shape of what is used, with the rows of all experts on one axis."""
        *outer, depth = self.shape
        return (math.prod(outer) // (1 if self.half is None else 2), depth) if outer else self.shape


# The parts of each field of a dataclass of weights. Their rows are stacked in this order.
Fields = dict[str, list[Part]]

# Whether a checkpoint holds a tensor.
Present = Callable[[str], bool]


class _Experts(NamedTuple):
    """Names within a block. A name with {} is one tensor for each expert, and gate and up may share a name."""

    gate: str
    up: str
    down: str


_STACKED = _Experts("switch_mlp.gate_proj.weight", "switch_mlp.up_proj.weight", "switch_mlp.down_proj.weight")
_FUSED = _Experts("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj")
_GRANITE = _Experts("input_linear.weight", "input_linear.weight", "output_linear.weight")
_QWEN = _Experts("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight", "experts.{}.down_proj.weight")
_MIXTRAL = _Experts("experts.{}.w1.weight", "experts.{}.w3.weight", "experts.{}.w2.weight")
_LAYOUTS = (_STACKED, _FUSED, _GRANITE, _QWEN, _MIXTRAL)
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.layer.weight", "router.weight")

# The block, router and experts as a family's makers publish them. They are assumed where no others are found.
_PUBLISHED = {
    "qwen3_moe": ("mlp", "gate.weight", _QWEN),
    "mixtral": ("block_sparse_moe", "gate.weight", _MIXTRAL),
    "granitemoe": ("block_sparse_moe", "router.layer.weight", _GRANITE),
}


def all_fields(config: ModelConfig, present: Present) -> Iterator[Fields]:
    """The fields of `Weights` that lie outside the layers, then those of each `Layer`. A tied head has no parts."""
    table = (config.vocabulary, config.hidden)
    outer = {"embedding": [Part(EMBEDDING, table)], "final_norm": [Part("model.norm.weight", (config.hidden,))]}
    yield outer if config.tied_head else outer | {"head": [Part(HEAD, table)]}
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        mlp = _experts(config, layer, present) if config.is_sparse(index) else _mlp(config, layer)
        yield _attention(config, layer) | mlp


def _attention(config: ModelConfig, layer: str) -> Fields:
    block, hidden = f"{layer}.self_attn", config.hidden
    q_width, kv_width = config.q_heads * config.head_size, config.kv_heads * config.head_size
    projections = {f"{block}.q_proj": q_width, f"{block}.k_proj": kv_width, f"{block}.v_proj": kv_width}
    fields = {
        "attention_norm": [Part(f"{layer}.input_layernorm.weight", (hidden,))],
        "qkv": [Part(f"{name}.weight", (rows, hidden)) for name, rows in projections.items()],
        "output": [Part(f"{block}.o_proj.weight", (hidden, q_width))],
        "mlp_norm": [Part(f"{layer}.post_attention_layernorm.weight", (hidden,))],
    }
    if config.qkv_bias:
        fields["qkv_bias"] = [Part(f"{name}.bias", (rows,)) for name, rows in projections.items()]
    if config.output_bias:
        fields["output_bias"] = [Part(f"{block}.o_proj.bias", (hidden,))]
    if config.qk_norm:
        fields |= {norm: [Part(f"{block}.{norm}.weight", (config.head_size,))] for norm in ("q_norm", "k_norm")}
    return fields


def _mlp(config: ModelConfig, layer: str) -> Fields:
    widening = (config.intermediate, config.hidden)
    shapes = {"gate": widening, "up": widening, "down": widening[::-1]}
    return {field: [Part(f"{layer}.mlp.{field}_proj.weight", shape)] for field, shape in shapes.items()}


def _experts(config: ModelConfig, layer: str, present: Present) -> Fields:
    assert config.mixture is not None
    count, wide, hidden = config.mixture.experts, config.mixture.intermediate, config.hidden
    block, router, names = _PUBLISHED[config.family]
    routers = ((each, name) for each in _BLOCKS for name in _ROUTERS if present(f"{layer}.{each}.{name}"))
    block, router = next(routers, (block, router))
    block = f"{layer}.{block}"
    names = next((each for each in _LAYOUTS if present(f"{block}.{each.gate.format(0)}")), names)

    def parts(name: str, rows: int, depth: int, half: int | None = None) -> list[Part]:
        if "{}" in name:
            return [Part(f"{block}.{name.format(expert)}", (rows, depth)) for expert in range(count)]
        if half is not None and names.gate == names.up:
            return [Part(f"{block}.{name}", (count, 2 * rows, depth), half)]
        return [Part(f"{block}.{name}", (count, rows, depth))]

    return {
        "router": [Part(f"{block}.{router}", (count, hidden))],
        "gate": parts(names.gate, wide, hidden, 0),
        "up": parts(names.up, wide, hidden, 1),
        "down": parts(names.down, hidden, wide),
    }
