"""From a checkpoint's config to the description that the decoder runs."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from truetile.errors import InputError, UnsupportedError
from truetile.models import hybrid
from truetile.models.families import FAMILIES, Mixture, Multipliers
from truetile.models.hybrid import Recurrence
from truetile.models.rotation import DividedRope
from truetile.models.settings import Settings, count, flag, honour, honour_stated, malformed, positive
from truetile.ops.rope.spec import Rope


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
    multipliers: Multipliers = field(default_factory=Multipliers)
    recurrence: Recurrence | None = None
    gated_attention: bool = False  # Q's projection also gives a sigmoid gate for each element of the result
    centred_norms: bool = False  # a norm multiplies by 1 + its weight
    media_tokens: tuple[tuple[int, str], ...] = ()  # each id that stands for something other than text, and for what
    predictor_layers: int = 0  # of the checkpoint's multi-token-prediction head
    predicting: bool = False  # that head is among the weights

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def recurrent(self) -> tuple[bool, ...]:
        """For each layer, whether it keeps a state in place of keys and values."""
        return tuple(self.recurrence is not None and layer in self.recurrence.layers for layer in range(self.layers))

    @property
    def projections(self) -> tuple[int, int, int]:
        """The widths of Q, K and V. Each head of a gated Q is followed by its gate."""
        keys = self.kv_heads * self.head_size
        return (1 + self.gated_attention) * self.q_heads * self.head_size, keys, keys

    def is_sparse(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers

    def with_predictor(self) -> "ModelConfig":
        """This model with its prediction head, which is otherwise left in the checkpoint."""
        if not self.predictor_layers:
            raise InputError(
                "this checkpoint has no multi-token-prediction head: use one that has, or draft with 'lookup'"
            )
        if self.predictor_layers > 1:
            raise UnsupportedError(
                f"a multi-token-prediction head of {self.predictor_layers} layers is not supported: draft with 'lookup'"
            )
        return replace(self, predicting=True)

    def expect_text(self, name: str, token_ids: Collection[int]) -> None:
        for token, medium in self.media_tokens:
            if token in token_ids:
                raise InputError(
                    f"{name} holds the {medium} token {token}, and {medium} input is not supported: remove it"
                )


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
    settings = hybrid.text_part(settings)
    name = settings.get("model_type")
    honour("model_type", name, *FAMILIES)
    family = FAMILIES[str(name)]
    settings = {"rms_norm_eps": 1e-6, **family.defaults, **settings}
    if settings.get("architectures"):
        honour("architectures", settings["architectures"], [family.architecture])
    honour_stated(settings, _HONOURED)
    packed, method = settings.get("quantization") is not None, settings.get("quantization_config")
    # MLX repeats its own record under this key. Every other quantiser names its method there.
    if method is not None and not (packed and isinstance(method, dict) and "quant_method" not in method):
        honour("quantization_config", method)

    hidden, q_heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    kv_heads = count(settings, "num_key_value_heads", q_heads)
    if q_heads % kv_heads:
        malformed("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads, {q_heads}")
    head_size = count(settings, "head_dim", hidden // q_heads)
    if head_size % 2 or head_size > _WIDEST_HEAD:
        malformed("head_dim", head_size, f"even and at most {_WIDEST_HEAD}")
    layers = count(settings, "num_hidden_layers", most=_MOST_LAYERS)
    rope, context = _rope(settings, head_size, family.hybrid)
    if (divisors := settings.get("rope_freqs")) is not None:
        rope = _divided(rope, divisors)
    biased = family.qkv_bias is None and flag(settings, "attention_bias")
    mixture = family.mixture(settings, layers) if family.mixture else None
    config = ModelConfig(
        family=str(name),
        vocabulary=count(settings, "vocab_size"),
        hidden=hidden,
        intermediate=mixture.shared if mixture and mixture.shared else count(settings, "intermediate_size"),
        q_heads=q_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        windows=tuple(family.windows(settings, layers)),
        context=context,
        rope=rope,
        eps=positive("rms_norm_eps", settings["rms_norm_eps"]),
        tied_head=flag(settings, "tie_word_embeddings"),
        qkv_bias=biased or bool(family.qkv_bias),
        output_bias=biased,
        qk_norm=family.qk_norm,
        stored_dtype=settings.get("dtype") or settings.get("torch_dtype"),
        packed=packed,
        mixture=mixture,
        multipliers=family.multipliers(settings) if family.multipliers else Multipliers(),
    )
    if not family.hybrid:
        return config
    return replace(
        config,
        recurrence=hybrid.recurrence(settings, layers),
        gated_attention=True,
        centred_norms=True,
        media_tokens=hybrid.media_tokens(settings),
        predictor_layers=count(settings, "mtp_num_hidden_layers", 0, least=0),
    )


def _rope(settings: Settings, head_size: int, partial: bool) -> tuple[Rope, int]:
    """The rotation, and the number of positions that it is good for."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    given = settings.get(key) or {}
    if not isinstance(given, dict):
        malformed(key, given, "an object")
    scaling = {name: value for name, value in given.items() if value is not None}
    base = positive("rope_theta", scaling.pop("rope_theta", settings.get("rope_theta", 10000.0)))
    fraction = scaling.pop("partial_rotary_factor", settings.get("partial_rotary_factor"))
    size = head_size
    if partial:
        size = int(head_size * min(positive("partial_rotary_factor", fraction), 2))
        if size % 2 or not 0 < size <= head_size:
            malformed(
                "partial_rotary_factor", fraction, f"a fraction that leaves an even part of a head of {head_size}"
            )
        for name in ("mrope_section", "mrope_interleaved"):  # they share pairs among axes, which are equal for text
            scaling.pop(name, None)
    elif fraction is not None:
        honour("partial_rotary_factor", fraction, 1)
    kind = scaling.pop("rope_type", scaling.pop("type", "default"))
    honour(f"{key}.rope_type", kind, "default", "linear", "llama3", "yarn")
    context = count(settings, "max_position_embeddings")
    if kind == "default":
        for name, value in scaling.items():
            honour(f"{key}.{name}", value)
        return Rope(size, base), context
    if kind != "linear":
        trained = "original_max_position_embeddings"
        scaling[trained] = count(settings, trained, count(scaling, trained, context))
        if kind == "yarn":  # Qwen's recipe adds YaRN and leaves max_position_embeddings as it was
            scaling.pop("finetuned", None)  # a note on how the model was trained
            factor = positive(f"{key}.factor", scaling.setdefault("factor", context / scaling[trained]))
            context = max(context, int(min(factor * scaling[trained], 2**31 - 1)))
    return Rope(size, base, scaling={"rope_type": kind, **scaling}), context


def _divided(rope: Rope, divisors: Any) -> Rope:
    if not isinstance(divisors, list) or len(divisors) != len(rope.frequencies):
        malformed("rope_freqs", divisors, f"a list of {len(rope.frequencies)} numbers")
    checked = tuple(positive("rope_freqs", divisor) for divisor in divisors)
    return DividedRope(rope.rotary_size, rope.base, scaling=rope.scaling, divisors=checked)
