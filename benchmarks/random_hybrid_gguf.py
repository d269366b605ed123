"""Writes a Qwen3.6-35B-A3B shaped Q4_K_M file with random weights, for speed comparisons only.

Usage: python benchmarks/random_hybrid_gguf.py OUT.gguf [LAYERS EXPERTS VOCABULARY]
The file has no tokenizer and no prediction head.
"""

import sys

from gguf import GGMLQuantizationType as Type
from random_gguf import POOL_BLOCKS, RandomFile, wider_type

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, WIDTH = 2048, 16, 2, 256, 512
KEY_HEADS, VALUE_HEADS, STATE = 16, 32, 128


def write(path: str, layers: int = 40, experts: int = 256, vocabulary: int = 248320) -> None:
    values = VALUE_HEADS * STATE
    settings = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": HIDDEN,
        "head_count": HEADS,
        "head_count_kv": KV_HEADS,
        "key_length": HEAD_SIZE,
        "value_length": HEAD_SIZE,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e7,
        "rope_dimension_count": 64,
        "rope_dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm_conv_kernel": 4,
        "ssm_state_size": STATE,
        "ssm_group_count": KEY_HEADS,
        "ssm_time_step_rank": VALUE_HEADS,
        "ssm_inner_size": values,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": WIDTH,
        "expert_shared_feed_forward_length": WIDTH,
        "tokenizer_model": "none",
        "vocab_size": vocabulary,
        "file_type": 15,
    }
    file = RandomFile(path, "qwen35moe", settings)

    def matrix(name: str, kind: Type, *shape: int) -> None:
        file.matrix(name, kind, *shape, shift=file.rng.integers(POOL_BLOCKS))

    matrix("token_embd", Type.Q4_K, vocabulary, HIDDEN)
    matrix("output", Type.Q6_K, vocabulary, HIDDEN)
    file.floats("output_norm.weight", 1, 0, HIDDEN)
    for i in range(layers):
        blk, wider = f"blk.{i}", wider_type(i, layers)
        for name in ("attn", "post_attention"):
            file.floats(f"{blk}.{name}_norm.weight", 1, 0, HIDDEN)
        if (i + 1) % 4:
            channels = 2 * KEY_HEADS * STATE + values
            matrix(f"{blk}.attn_qkv", wider, channels, HIDDEN)
            for name, rows in (("attn_gate", values), ("ssm_beta", VALUE_HEADS), ("ssm_alpha", VALUE_HEADS)):
                matrix(f"{blk}.{name}", Type.Q4_K, rows, HIDDEN)
            matrix(f"{blk}.ssm_out", Type.Q4_K, HIDDEN, values)
            file.floats(f"{blk}.ssm_conv1d.weight", 0, 0.5, channels, 4)
            file.floats(f"{blk}.ssm_a", -0.1, 0.01, VALUE_HEADS)
            file.floats(f"{blk}.ssm_dt.bias", 0, 0.1, VALUE_HEADS)
            file.floats(f"{blk}.ssm_norm.weight", 1, 0, STATE)
        else:
            for name in "qk":
                file.floats(f"{blk}.attn_{name}_norm.weight", 1, 0, HEAD_SIZE)
            matrix(f"{blk}.attn_q", Type.Q4_K, 2 * HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{blk}.attn_k", Type.Q4_K, KV_HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{blk}.attn_v", wider, KV_HEADS * HEAD_SIZE, HIDDEN)
            matrix(f"{blk}.attn_output", Type.Q4_K, HIDDEN, HEADS * HEAD_SIZE)
        for suffix, stack in (("exps", (experts,)), ("shexp", ())):
            matrix(f"{blk}.ffn_gate_{suffix}", Type.Q4_K, *stack, WIDTH, HIDDEN)
            matrix(f"{blk}.ffn_up_{suffix}", Type.Q4_K, *stack, WIDTH, HIDDEN)
            matrix(f"{blk}.ffn_down_{suffix}", wider, *stack, HIDDEN, WIDTH)
        file.floats(f"{blk}.ffn_gate_inp.weight", 0, 0.02, experts, HIDDEN)
        file.floats(f"{blk}.ffn_gate_inp_shexp.weight", 0, 0.02, HIDDEN)
    file.save()


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 5 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    write(sys.argv[1], *map(int, sys.argv[2:]))
