"""What the config of a Qwen3.5 or Qwen3.6 says of its Gated DeltaNet layers, and of the inputs that are not text."""

from dataclasses import dataclass
from typing import Any

from truetile.errors import UnsupportedError
from truetile.models.settings import Settings, count, flag, honour_layer_types, honour_stated, malformed
from truetile.ops.delta_net.plan import LARGEST_HEAD, WIDEST_CONVOLUTION

DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "image_token_id": 248056,
    "video_token_id": 248057,
}

_MODEL_TYPES = ("qwen3_5", "qwen3_5_moe")
_HONOURED: dict[str, tuple[Any, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
    "mtp_use_dedicated_embeddings": (False,),
}


@dataclass(frozen=True)
class Recurrence:
    """A model's Gated DeltaNet layers."""

    layers: frozenset[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    width: int  # of the convolution
    tiled_heads: bool = False  # value head h uses key head h % key_heads, as in a GGUF

    @property
    def channels(self) -> int:
        """Of the convolution: those of Q, K and V."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def projections(self) -> tuple[int, int, int, int]:
        """The widths of what a layer makes of its input: Q, K and V together, the gate, the strength and the step."""
        return self.channels, self.value_heads * self.value_size, self.value_heads, self.value_heads


def text_part(settings: Settings) -> Settings:
    """One flat config for the language model, whether it was saved alone or beside a vision tower."""
    name = settings.get("model_type")
    if not isinstance(name, str) or (name := name.removesuffix("_text")) not in _MODEL_TYPES:
        return settings
    flat = dict(settings)
    if (text := flat.pop("text_config", None)) is not None:
        if not isinstance(text, dict):
            malformed("text_config", text, "an object")
        flat |= {key: value for key, value in text.items() if value is not None and key != "architectures"}
        flat["tie_word_embeddings"] = any(flag(each, "tie_word_embeddings") for each in (settings, text))
    if isinstance(listed := flat.get("architectures"), list):
        flat["architectures"] = [str(each).replace("ForConditionalGeneration", "ForCausalLM") for each in listed]
    return flat | {"model_type": name}


def recurrence(settings: Settings, layers: int) -> Recurrence:
    honour_stated(settings, _HONOURED)
    key_heads, value_heads = count(settings, "linear_num_key_heads", 16), count(settings, "linear_num_value_heads", 32)
    if value_heads % key_heads:
        malformed("linear_num_key_heads", key_heads, f"a divisor of linear_num_value_heads, {value_heads}")
    return Recurrence(
        _recurrent_layers(settings, layers),
        key_heads,
        value_heads,
        key_size=count(settings, "linear_key_head_dim", 128, most=LARGEST_HEAD),
        value_size=count(settings, "linear_value_head_dim", 128, most=LARGEST_HEAD),
        width=count(settings, "linear_conv_kernel_dim", 4, least=2, most=WIDEST_CONVOLUTION),
        tiled_heads=flag(settings, "linear_tiled_heads"),
    )


def media_tokens(settings: Settings) -> tuple[tuple[int, str], ...]:
    stated = (medium for medium in ("image", "video") if settings.get(f"{medium}_token_id") is not None)
    return tuple((count(settings, f"{medium}_token_id", least=0), medium) for medium in stated)


def _recurrent_layers(settings: Settings, layers: int) -> frozenset[int]:
    if (kinds := settings.get("layer_types")) is None:
        interval = count(settings, "full_attention_interval", 4)
        kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]
    honour_layer_types(kinds, layers, "full_attention", "linear_attention")
    if len(set(kinds)) == 1:
        raise UnsupportedError(
            f"the config's layers are all {kinds[0]}, which is not supported: use a model with both kinds"
        )
    return frozenset(layer for layer, kind in enumerate(kinds) if kind == "linear_attention")
