"""From a checkpoint's config to the description that the decoder runs. A new family is one row of `FAMILIES`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from truetile.errors import CheckpointError, UnsupportedError
from truetile.models.rotation import DividedRope
from truetile.ops.moe.plan import MOST_EXPERTS, MOST_SLOTS
from truetile.ops.rope.spec import Rope

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Mixture:
    """The experts of a model's sparse layers."""

    experts: int
    top_k: int
    intermediate: int  # of one expert
    renormalize: bool
    dense_layers: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds
    attention: float | None = None  # in place of 1 / sqrt(head_size)
    logits: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer: how many keys a query sees, or None for all
    context: int
    rope: Rope
    eps: float
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    stored_dtype: str | None
    packed: bool = False  # the checkpoint is quantised
    mixture: Mixture | None = None
    multipliers: Multipliers = Multipliers()

    @property
    def layers(self) -> int:
        return len(self.windows)

    def is_sparse(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers


def _no_windows(settings: Settings, layers: int) -> list[int | None]:
    return [None] * layers


def _window(settings: Settings) -> int | None:
    return None if settings["sliding_window"] is None else _count(settings, "sliding_window")


def _mistral_windows(settings: Settings, layers: int) -> list[int | None]:
    if settings.get("layer_types") is not None:
        return _typed_windows(settings, layers, _window(settings))
    return [_window(settings)] * layers


def _qwen_windows(settings: Settings, layers: int) -> list[int | None]:
    window = _window(settings) if _flag(settings, "use_sliding_window") else None
    if settings.get("layer_types") is not None:
        return _typed_windows(settings, layers, window)
    first = _count(settings, "max_window_layers", least=0) if window else layers
    return [window if layer >= first else None for layer in range(layers)]


def _qwen_moe_windows(settings: Settings, layers: int) -> list[int | None]:
    return [_window(settings) if _flag(settings, "use_sliding_window") else None] * layers


def _mixtral_windows(settings: Settings, layers: int) -> list[int | None]:
    return [_window(settings)] * layers


def _typed_windows(settings: Settings, layers: int, window: int | None) -> list[int | None]:
    kinds = settings["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers:
        _malformed("layer_types", kinds, f"a list of {layers} entries, one for each layer")
    for kind in kinds:
        _honour("layer_types", kind, "full_attention", "sliding_attention")
    if window is None and "sliding_attention" in kinds:
        raise CheckpointError("the config's layer_types has sliding layers and its sliding_window is off: set one")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _mixtral_experts(settings: Settings, layers: int) -> Mixture:
    return Mixture(*_routing(settings), _count(settings, "intermediate_size"), renormalize=True)


def _qwen_experts(settings: Settings, layers: int) -> Mixture:
    step, listed = _count(settings, "decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        _malformed("mlp_only_layers", listed, "a list of layer numbers")
    dense = frozenset(layer for layer in range(layers) if layer in listed or (layer + 1) % step)
    width = _count(settings, "moe_intermediate_size", 768)
    return Mixture(*_routing(settings), width, _flag(settings, "norm_topk_prob"), dense)


def _routing(settings: Settings) -> tuple[int, int]:
    """How many experts there are, which transformers writes under either name, and how many a token uses."""
    key = "num_experts" if settings.get("num_local_experts") is None else "num_local_experts"
    experts = _count(settings, key, most=MOST_EXPERTS)
    return experts, _count(settings, "num_experts_per_tok", most=min(experts, MOST_SLOTS))


def _granite_multipliers(settings: Settings) -> Multipliers:
    keys = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
    embedding, residual, attention, divisor = (_positive(key, settings.get(key, 1.0)) for key in keys)
    return Multipliers(embedding, residual, attention, 1 / divisor)


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama."""

    architecture: str
    defaults: Settings  # what transformers assumes of a key that is absent
    windows: Callable[[Settings, int], list[int | None]] = _no_windows
    qkv_bias: bool | None = None  # None: attention_bias decides, for the output projection too
    qk_norm: bool = False
    mixture: Callable[[Settings, int], Mixture] | None = None
    multipliers: Callable[[Settings], Multipliers] | None = None


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_EIGHT_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = _MISTRAL | _EIGHT_EXPERTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN_MOE = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_LLAMA = {"max_position_embeddings": 2048}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family("MistralForCausalLM", _MISTRAL, _mistral_windows, qkv_bias=False),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen_windows, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen_windows, qk_norm=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN_MOE, _qwen_moe_windows, qk_norm=True, mixture=_qwen_experts),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL, _mixtral_windows, qkv_bias=False, mixture=_mixtral_experts),
    "granite": Family("GraniteForCausalLM", _LLAMA, multipliers=_granite_multipliers),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", _LLAMA | _EIGHT_EXPERTS, mixture=_mixtral_experts, multipliers=_granite_multipliers
    ),
}

# Options that would change the results, and the values of each that the decoder honours. Any may be absent or null.
_HONOURED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
}
_MOST_LAYERS, _WIDEST_HEAD = 1024, 512


def describe(settings: Settings) -> ModelConfig:
    """Read a config as transformers 4 or 5 writes it, and refuse whatever the decoder would get wrong."""
    name = settings.get("model_type")
    _honour("model_type", name, *FAMILIES)
    family = FAMILIES[str(name)]
    settings = {"rms_norm_eps": 1e-6, **family.defaults, **settings}
    if settings.get("architectures"):
        _honour("architectures", settings["architectures"], [family.architecture])
    for key, values in _HONOURED.items():
        if settings.get(key) is not None:
            _honour(key, settings[key], *values)
    packed, method = settings.get("quantization") is not None, settings.get("quantization_config")
    # MLX repeats its own record under this key. Every other quantiser names its method there.
    if method is not None and not (packed and isinstance(method, dict) and "quant_method" not in method):
        _honour("quantization_config", method)

    hidden, q_heads = _count(settings, "hidden_size"), _count(settings, "num_attention_heads")
    kv_heads = _count(settings, "num_key_value_heads", q_heads)
    if q_heads % kv_heads:
        _malformed("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {q_heads}")
    head_size = _count(settings, "head_dim", hidden // q_heads)
    if head_size % 2 or head_size > _WIDEST_HEAD:
        _malformed("head_dim", head_size, f"even and at most {_WIDEST_HEAD}")
    layers = _count(settings, "num_hidden_layers", most=_MOST_LAYERS)
    rope, context = _rope(settings, head_size)
    if (divisors := settings.get("rope_freqs")) is not None:
        rope = _divided(rope, divisors)
    biased = family.qkv_bias is None and _flag(settings, "attention_bias")
    return ModelConfig(
        family=str(name),
        vocabulary=_count(settings, "vocab_size"),
        hidden=hidden,
        intermediate=_count(settings, "intermediate_size"),
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=tuple(family.windows(settings, layers)),
        context=context,
        rope=rope,
        eps=_positive("rms_norm_eps", settings["rms_norm_eps"]),
        tied_head=_flag(settings, "tie_word_embeddings"),
        qkv_bias=biased or bool(family.qkv_bias),
        output_bias=biased,
        qk_norm=family.qk_norm,
        stored_dtype=settings.get("dtype") or settings.get("torch_dtype"),
        packed=packed,
        mixture=family.mixture(settings, layers) if family.mixture else None,
        multipliers=family.multipliers(settings) if family.multipliers else Multipliers(),
    )


def _rope(settings: Settings, head_size: int) -> tuple[Rope, int]:
    """The rotation, and the number of positions that it is good for."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.get(key) or {}
    if not isinstance(given, dict):
        _malformed(key, given, "an object")
    scaling = {name: value for name, value in given.items() if value is not None}
    base = _positive("rope_theta", scaling.pop("rope_theta", settings.get("rope_theta", 10000.0)))
    fraction = scaling.pop("partial_rotary_factor", settings.get("partial_rotary_factor"))
    if fraction is not None:
        _honour("partial_rotary_factor", fraction, 1)
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    _honour(f"{key}.rope_type", kind, "default", "linear", "llama3", "yarn")
    context = _count(settings, "max_position_embeddings")
    if kind == "default":
        for name, value in scaling.items():
            _honour(f"{key}.{name}", value)
        return Rope(head_size, base), context
    if kind != "linear":
        trained = "original_max_position_embeddings"
        scaling[trained] = _count(settings, trained, _count(scaling, trained, context))
        if kind == "yarn":  # Qwen's recipe adds YaRN and leaves max_position_embeddings as it was
            scaling.pop("finetuned", None)  # a note on how the model was trained
            factor = _positive(f"{key}.factor", scaling.setdefault("factor", context / scaling[trained]))
            context = max(context, int(min(factor * scaling[trained], 2**31 - 1)))
    return Rope(head_size, base, scaling={"rope_type": kind, **scaling}), context


def _divided(rope: Rope, divisors: Any) -> Rope:
    if not isinstance(divisors, list) or len(divisors) != len(rope.frequencies):
        _malformed("rope_freqs", divisors, f"a list of {len(rope.frequencies)} numbers")
    checked = tuple(_positive("rope_freqs", divisor) for divisor in divisors)
    return DividedRope(rope.rotary_size, rope.base, scaling=rope.scaling, divisors=checked)


def _count(settings: Settings, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        _malformed(key, value, f"an integer from {least} to {most:,}")
    return value


def _positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e300:
        _malformed(key, value, "a positive number")
    return float(value)


def _flag(settings: Settings, key: str) -> bool:
    value = settings.get(key)
    if value not in (None, True, False):
        _malformed(key, value, "true or false")
    return bool(value)


def _honour(key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        fix = f"with {' or '.join(map(_spelled, supported))}" if supported else "without it"
        raise UnsupportedError(f"the config's {key} is {_spelled(value)}, which is not supported: use a model {fix}")


def _malformed(key: str, value: Any, wanted: str) -> NoReturn:
    raise CheckpointError(f"the config's {key} must be {wanted}, and is {_spelled(value)}: correct config.json")


def _spelled(value: Any) -> str:
    text = "missing" if value is None else json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
