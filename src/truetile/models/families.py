"""How each family departs from Llama. A new family is one row of `FAMILIES`."""

from collections.abc import Callable
from dataclasses import dataclass

from truetile.errors import CheckpointError
from truetile.models import hybrid
from truetile.models.settings import Settings, count, flag, honour_layer_types, honour_stated, malformed, positive
from truetile.ops.moe.plan import MOST_EXPERTS, MOST_SLOTS


@dataclass(frozen=True)
class Mixture:
    """The experts of a model's sparse layers."""

    experts: int
    top_k: int
    intermediate: int  # of one expert
    renormalize: bool
    dense_layers: frozenset[int] = frozenset()
    shared: int = 0  # the width of an expert that every token uses through a sigmoid gate, or 0 for none


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0  # of what each block adds
    attention: float | None = None  # in place of 1 / sqrt(head_size)
    logits: float = 1.0


def _no_windows(settings: Settings, layers: int) -> list[int | None]:
    return [None] * layers


def _window(settings: Settings) -> int | None:
    return None if settings["sliding_window"] is None else count(settings, "sliding_window")


def _mistral_windows(settings: Settings, layers: int) -> list[int | None]:
    if settings.get("layer_types") is not None:
        return _typed_windows(settings, layers, _window(settings))
    return [_window(settings)] * layers


def _qwen_windows(settings: Settings, layers: int) -> list[int | None]:
    window = _window(settings) if flag(settings, "use_sliding_window") else None
    if settings.get("layer_types") is not None:
        return _typed_windows(settings, layers, window)
    first = count(settings, "max_window_layers", least=0) if window else layers
    return [window if layer >= first else None for layer in range(layers)]


def _qwen_moe_windows(settings: Settings, layers: int) -> list[int | None]:
    return [_window(settings) if flag(settings, "use_sliding_window") else None] * layers


def _mixtral_windows(settings: Settings, layers: int) -> list[int | None]:
    return [_window(settings)] * layers


def _typed_windows(settings: Settings, layers: int, window: int | None) -> list[int | None]:
    kinds = settings["layer_types"]
    honour_layer_types(kinds, layers, "full_attention", "sliding_attention")
    if window is None and "sliding_attention" in kinds:
        raise CheckpointError("the config's layer_types has sliding layers and its sliding_window is off: set one")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _mixtral_experts(settings: Settings, layers: int) -> Mixture:
    return Mixture(*_routing(settings), count(settings, "intermediate_size"), renormalize=True)


def _qwen_experts(settings: Settings, layers: int) -> Mixture:
    step, listed = count(settings, "decoder_sparse_step", 1), settings.get("mlp_only_layers") or []
    if not isinstance(listed, list) or any(type(layer) is not int for layer in listed):
        malformed("mlp_only_layers", listed, "a list of layer numbers")
    dense = frozenset(layer for layer in range(layers) if layer in listed or (layer + 1) % step)
    width = count(settings, "moe_intermediate_size", 768)
    return Mixture(*_routing(settings), width, flag(settings, "norm_topk_prob"), dense)


def _hybrid_experts(settings: Settings, layers: int) -> Mixture:
    honour_stated(settings, {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)})
    width, shared = (count(settings, f"{kind}_intermediate_size", 512) for kind in ("moe", "shared_expert"))
    return Mixture(*_routing(settings), width, renormalize=True, shared=shared)


def _routing(settings: Settings) -> tuple[int, int]:
    """How many experts there are, which transformers writes under either name, and how many a token uses."""
    key = "num_experts" if settings.get("num_local_experts") is None else "num_local_experts"
    experts = count(settings, key, most=MOST_EXPERTS)
    return experts, count(settings, "num_experts_per_tok", most=min(experts, MOST_SLOTS))


def _granite_multipliers(settings: Settings) -> Multipliers:
    keys = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
    embedding, residual, attention, divisor = (positive(key, settings.get(key, 1.0)) for key in keys)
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
    hybrid: bool = False  # has what `hybrid` describes


_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_EIGHT_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
_MIXTRAL = _MISTRAL | _EIGHT_EXPERTS | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_QWEN_MOE = _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
_HYBRID = hybrid.DEFAULTS | {"num_key_value_heads": 4}
_HYBRID_MOE = hybrid.DEFAULTS | {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}
_LLAMA = {"max_position_embeddings": 2048}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family("MistralForCausalLM", _MISTRAL, _mistral_windows, qkv_bias=False),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _qwen_windows, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _qwen_windows, qk_norm=True),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN_MOE, _qwen_moe_windows, qk_norm=True, mixture=_qwen_experts),
    "qwen3_5": Family("Qwen3_5ForCausalLM", _HYBRID, qk_norm=True, hybrid=True),
    "qwen3_5_moe": Family("Qwen3_5MoeForCausalLM", _HYBRID_MOE, qk_norm=True, mixture=_hybrid_experts, hybrid=True),
    "mixtral": Family("MixtralForCausalLM", _MIXTRAL, _mixtral_windows, qkv_bias=False, mixture=_mixtral_experts),
    "granite": Family("GraniteForCausalLM", _LLAMA, multipliers=_granite_multipliers),
    "granitemoe": Family(
        "GraniteMoeForCausalLM", _LLAMA | _EIGHT_EXPERTS, mixture=_mixtral_experts, multipliers=_granite_multipliers
    ),
}
