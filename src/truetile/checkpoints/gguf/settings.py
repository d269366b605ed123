"""From a GGUF's metadata to the keys of transformers' config.json."""

from typing import Any

from truetile.checkpoints.gguf.file import GgufFile
from truetile.checkpoints.gguf.tensors import ROPE_DIVISORS, GgufTensors
from truetile.errors import CheckpointError, UnsupportedError

# The model type of each architecture, without experts and with them. Mistral and Mixtral are stored as llama.
_FAMILIES = {
    "llama": ("llama", "mixtral"),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": (None, "qwen3_moe"),
    "qwen35": ("qwen3_5", None),
    "qwen35moe": (None, "qwen3_5_moe"),
    "granite": ("granite", "granitemoe"),
    "granitemoe": ("granite", "granitemoe"),
}
HYBRIDS = ("qwen35", "qwen35moe")
_PAIRED_ROWS = ("llama", "granite", "granitemoe")

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}
_YARN = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}

# Keys that change no result, and the value at which each of some others changes none. For the rest that is 0.
_NOTES = (
    "tensor_data_layout",
    "vocab_size",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "expert_shared_feed_forward_length",  # a shared expert that a family lacks is refused by its tensors
)
_NEUTRAL = dict.fromkeys(
    (
        "attention.causal",
        "rope.scaling.attn_factor",
        "rope.scaling.yarn_ext_factor",
        "expert_gating_func",
        "expert_weights_norm",
        "expert_weights_scale",
        "expert_group_count",
        "expert_group_used_count",
    ),
    1,
)


def architecture_of(file: GgufFile) -> str:
    if (name := file.get("general.architecture", str)) not in _FAMILIES:
        raise UnsupportedError(
            f"{file.path} has the architecture {name!r:.60}, which is not supported: use {', '.join(_FAMILIES)}"
        )
    return name


def pairs_rows(architecture: str) -> bool:
    """Whether llama.cpp's converter moves each rotary pair of Q and K into neighbouring rows."""
    return architecture in _PAIRED_ROWS


class _Keys:
    """The keys under the architecture's name. It remembers which were read, so that no other is ignored."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, architecture_of(file)
        self.read = set(_NOTES)

    def get(self, key: str, kind: type, *default: Any) -> Any:
        self.read.add(key)
        return self.file.get(f"{self.architecture}.{key}", kind, *default)

    def positive(self, key: str, kind: type = int, *default: Any) -> Any:
        self.read.add(key)
        return self.file.positive(f"{self.architecture}.{key}", kind, *default)

    def array(self, key: str, kind: type, length: int) -> list[Any] | None:
        self.read.add(key)
        key = f"{self.architecture}.{key}"
        return self.file.array(key, kind, length=length) if key in self.file.metadata else None

    def expect(self, key: str, kind: type, *supported: Any) -> Any:
        """A value that is the first of those supported if it is absent."""
        if (value := self.get(key, kind, supported[0])) not in supported:
            self.refuse(key, f"with {' or '.join(map(repr, supported))}")
        return value

    def expect_no_others(self) -> None:
        for full_key, value in self.file.metadata.items():
            owner, _, key = full_key.partition(".")
            if owner == self.architecture and key not in self.read and value != _NEUTRAL.get(key, 0):
                self.refuse(key, "without it")

    def refuse(self, key: str, fix: str) -> None:
        key = f"{self.architecture}.{key}"
        raise UnsupportedError(
            f"{key} in {self.file.path} is {self.file.spelled(key)}, which is not supported: use a model {fix}"
        )


def read_settings(file: GgufFile, tensors: GgufTensors) -> dict[str, Any]:
    keys = _Keys(file)
    experts = keys.get("expert_count", int, 0)
    if (family := _FAMILIES[keys.architecture][experts != 0]) is None:
        file.refuse(f"{keys.architecture}.expert_count", "0" if experts else "above 0")
    hidden, heads = keys.positive("embedding_length"), keys.positive("attention.head_count")
    head_size = keys.positive("attention.key_length", int, hidden // heads)
    hybrid = keys.architecture in HYBRIDS
    keys.expect("attention.value_length", int, head_size)
    if not hybrid:
        keys.expect("rope.dimension_count", int, head_size)
    settings = {
        "model_type": family,
        "quantization": {},
        "vocab_size": tensors.shape("token_embd.weight")[0],
        "hidden_size": hidden,
        "intermediate_size": keys.positive("feed_forward_length", int, *([None] if hybrid and experts else [])),
        "num_hidden_layers": keys.positive("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.positive("attention.head_count_kv", int, heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.positive("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon", float),
        "rope_theta": keys.positive("rope.freq_base", float, 10000.0),
        "rope_scaling": _rope_scaling(keys),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
    }
    if ROPE_DIVISORS in tensors:
        settings["rope_freqs"] = tensors.find(ROPE_DIVISORS, (head_size // 2,)).planes[0].tolist()
    if experts:
        width = keys.positive("expert_feed_forward_length", int, settings["intermediate_size"])
        settings["moe_intermediate_size" if family.startswith("qwen") else "intermediate_size"] = width
        settings |= {"num_local_experts": experts, "num_experts_per_tok": keys.positive("expert_used_count")}
        settings["norm_topk_prob"] = True
    if hybrid:
        settings |= _hybrid(keys, head_size)
        settings["attention_bias"] = any(name.endswith(".attn_q.bias") for name in tensors.tensors)
    if family.startswith("granite"):
        keys.expect("rope.scaling.finetuned", bool, True)  # Granite's switch for having RoPE at all
        settings["attention_multiplier"] = max(head_size, 1) ** -0.5
        settings |= {name: value for name, key in _MULTIPLIERS.items() if (value := keys.get(key, float, 0))}
    keys.expect_no_others()
    if len(file.array("tokenizer.ggml.tokens", str, [])) > settings["vocab_size"]:
        raise CheckpointError(f"{file.path} has more tokens than token_embd.weight has rows: convert the model again")
    return settings


def _hybrid(keys: _Keys, head_size: int) -> dict[str, Any]:
    file, blocks, predicting = keys.file, keys.positive("block_count"), keys.get("nextn_predict_layers", int, 0)
    if not 0 <= predicting < blocks:
        file.refuse(f"{keys.architecture}.nextn_predict_layers", f"from 0 to {blocks - 1}")
    value_heads, values = keys.positive("ssm.time_step_rank"), keys.positive("ssm.inner_size")
    if values % value_heads:
        file.refuse(f"{keys.architecture}.ssm.inner_size", f"a multiple of ssm.time_step_rank, {value_heads}")
    if (rotary := keys.positive("rope.dimension_count", int, head_size)) % 2 or rotary > head_size:
        file.refuse(f"{keys.architecture}.rope.dimension_count", f"even and at most {head_size}")
    keys.array("rope.dimension_sections", int, 4)  # the pairs of each axis, and text has the same position on all
    settings = {
        "num_hidden_layers": blocks - predicting,
        "mtp_num_hidden_layers": predicting,
        "full_attention_interval": keys.positive("full_attention_interval", int, 4),
        # The half keeps the product with the head size from rounding down.
        "partial_rotary_factor": (rotary + 0.5) / head_size,
        "shared_expert_intermediate_size": keys.positive("expert_shared_feed_forward_length", int, None),
        "linear_conv_kernel_dim": keys.positive("ssm.conv_kernel"),
        "linear_num_key_heads": keys.positive("ssm.group_count"),
        "linear_key_head_dim": keys.positive("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": values // value_heads,
        "linear_tiled_heads": True,
    }
    if (recurrent := keys.array("attention.recurrent_layers", bool, blocks)) is not None:
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        settings["layer_types"] = kinds[: blocks - predicting]
    tokens = file.array("tokenizer.ggml.tokens", str, [])
    for medium in ("image", "video"):
        token = f"<|{medium}_pad|>"
        settings[f"{medium}_token_id"] = tokens.index(token) if token in tokens else None
    return settings


def _rope_scaling(keys: _Keys) -> dict[str, Any] | None:
    kind = keys.expect("rope.scaling.type", str, "linear", "yarn", "none")
    factor = keys.get("rope.scaling.factor", float, keys.get("rope.scale_linear", float, 0))
    if kind == "none" or factor == 0:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = keys.positive("rope.scaling.original_context_length", int, None)
        scaling["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, None)
        scaling |= {name: keys.positive(f"rope.scaling.{key}", float, None) for name, key in _YARN.items()}
    return scaling
