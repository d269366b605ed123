"""Which of a checkpoint's tensors make up each of a model's weights."""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from truetile.models.config import ModelConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PREDICTOR = "mtp.fc.weight"


class Form(Enum):
    """How a small tensor becomes a weight that stays in float32. A converter may have done the arithmetic already."""

    SAME = auto()
    PLUS_ONE = auto()
    MINUS_EXP = auto()


class Part(NamedTuple):
    """One of a checkpoint's tensors, or half of it if it holds each expert's gate rows and then its up rows."""

    name: str
    shape: tuple[int, ...]
    half: int | None = None
    form: Form | None = None  # None for a weight of the activation type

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
    "qwen3_5_moe": ("mlp", "gate.weight", _FUSED),
    "mixtral": ("block_sparse_moe", "gate.weight", _MIXTRAL),
    "granitemoe": ("block_sparse_moe", "router.layer.weight", _GRANITE),
}


def all_fields(config: ModelConfig, present: Present) -> Iterator[Fields]:
    """The fields of `Weights` that lie outside the layers, then those of each `Layer`. A tied head has no parts.

    A prediction head adds two groups: the fields of its `Predictor`, and those of its layer.
    """
    table = (config.vocabulary, config.hidden)
    outer = {"embedding": [Part(EMBEDDING, table)], "final_norm": _norm(config, "model.norm")}
    yield outer if config.tied_head else outer | {"head": [Part(HEAD, table)]}
    for index, recurrent in enumerate(config.recurrent):
        yield _layer(config, f"model.layers.{index}", recurrent, config.is_sparse(index), present)
    if config.predicting:
        yield {
            "embedding_norm": _norm(config, "mtp.pre_fc_norm_embedding"),
            "hidden_norm": _norm(config, "mtp.pre_fc_norm_hidden"),
            "joining": [Part(PREDICTOR, (config.hidden, 2 * config.hidden))],
            "final_norm": _norm(config, "mtp.norm"),
        }
        yield _layer(config, "mtp.layers.0", False, config.mixture is not None, present)


def _layer(config: ModelConfig, layer: str, recurrent: bool, sparse: bool, present: Present) -> Fields:
    return {
        "attention_norm": _norm(config, f"{layer}.input_layernorm"),
        **(_delta_net(config, f"{layer}.linear_attn") if recurrent else _attention(config, f"{layer}.self_attn")),
        "mlp_norm": _norm(config, f"{layer}.post_attention_layernorm"),
        **(_experts(config, layer, present) if sparse else _mlp(config, f"{layer}.mlp", config.intermediate)),
    }


def _norm(config: ModelConfig, module: str, width: int | None = None) -> list[Part]:
    return [Part(f"{module}.weight", (width or config.hidden,), form=Form.PLUS_ONE if config.centred_norms else None)]


def _attention(config: ModelConfig, block: str) -> Fields:
    hidden, projections = config.hidden, dict(zip("qkv", config.projections, strict=True))
    fields = {
        "qkv": [Part(f"{block}.{name}_proj.weight", (rows, hidden)) for name, rows in projections.items()],
        "output": [Part(f"{block}.o_proj.weight", (hidden, config.q_heads * config.head_size))],
    }
    if config.qkv_bias:
        fields["qkv_bias"] = [Part(f"{block}.{name}_proj.bias", (rows,)) for name, rows in projections.items()]
    if config.output_bias:
        fields["output_bias"] = [Part(f"{block}.o_proj.bias", (hidden,))]
    if config.qk_norm:
        fields |= {norm: _norm(config, f"{block}.{norm}", config.head_size) for norm in ("q_norm", "k_norm")}
    return fields


def _delta_net(config: ModelConfig, block: str) -> Fields:
    assert config.recurrence is not None
    sizes, hidden = config.recurrence, config.hidden
    projections = zip(("qkv", "z", "b", "a"), sizes.projections, strict=True)
    return {
        "qkv": [Part(f"{block}.in_proj_{name}.weight", (rows, hidden)) for name, rows in projections],
        "convolution": [Part(f"{block}.conv1d.weight", (sizes.channels, 1, sizes.width), form=Form.SAME)],
        "decay": [Part(f"{block}.A_log", (sizes.value_heads,), form=Form.MINUS_EXP)],
        "step_bias": [Part(f"{block}.dt_bias", (sizes.value_heads,), form=Form.SAME)],
        "delta_norm": [Part(f"{block}.norm.weight", (sizes.value_size,), form=Form.SAME)],
        "output": [Part(f"{block}.out_proj.weight", (hidden, sizes.value_heads * sizes.value_size))],
    }


def _mlp(config: ModelConfig, block: str, width: int, prefix: str = "") -> Fields:
    widening = (width, config.hidden)
    shapes = {"gate": widening, "up": widening, "down": widening[::-1]}
    return {prefix + field: [Part(f"{block}.{field}_proj.weight", shape)] for field, shape in shapes.items()}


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

    fields = {
        "router": [Part(f"{block}.{router}", (count, hidden))],
        "gate": parts(names.gate, wide, hidden, 0),
        "up": parts(names.up, wide, hidden, 1),
        "down": parts(names.down, hidden, wide),
    }
    if shared := config.mixture.shared:
        fields["shared_router"] = [Part(f"{block}.shared_expert_gate.weight", (1, hidden))]
        fields |= _mlp(config, f"{block}.shared_expert", shared, "shared_")
    return fields
