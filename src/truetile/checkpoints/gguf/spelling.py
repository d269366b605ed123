"""How a GGUF spells the names that transformers gives a model's tensors."""

import re

_ROLES = ("gate", "up", "down")
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    **{f"mlp.{role}_proj": f"ffn_{role}" for role in _ROLES},
    **{f"mlp.switch_mlp.{role}_proj": f"ffn_{role}_exps" for role in _ROLES},
}
_HYBRID_INNER = _INNER | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{role}_proj": f"ffn_{role}_shexp" for role in _ROLES},
}
_UNSUFFIXED = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
_PREDICTOR = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}


def spelling(name: str, hybrid_layers: int | None = None) -> str:
    """A name as GGUF spells it. Any other is left as it is. A hybrid's prediction head follows its last layer."""
    module, suffix = (name.removesuffix(".bias"), "bias") if name.endswith(".bias") else (name, "weight")
    module, inner = module.removesuffix(".weight"), _INNER
    if hybrid_layers is not None:
        if module in _PREDICTOR:
            return f"blk.{hybrid_layers}.nextn.{_PREDICTOR[module]}.{suffix}"
        module, inner = module.replace("mtp.layers.0.", f"model.layers.{hybrid_layers}."), _HYBRID_INNER
    if module in _OUTER:
        return f"{_OUTER[module]}.{suffix}"
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module):
        if layer[2] in inner:
            return f"blk.{layer[1]}.{inner[layer[2]]}.{suffix}"
        if layer[2] in _UNSUFFIXED:
            return f"blk.{layer[1]}.{_UNSUFFIXED[layer[2]]}"
        if expert := re.fullmatch(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj", layer[2]):  # early Mixtral files
            return f"blk.{layer[1]}.ffn_{expert[2]}.{expert[1]}.{suffix}"
    return name
