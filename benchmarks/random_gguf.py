"""Writes a Q4_K_M file of a Qwen3 shape with random weights, for speed comparisons only.

Usage: python benchmarks/random_gguf.py {qwen3-8b,qwen3-30b-a3b} OUT.gguf
The file has no tokenizer. It is held in memory until it is written.
"""

import math
import sys
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# Layers, hidden size, MLP width, KV heads and experts.
SHAPES = {"qwen3-8b": (36, 4096, 12288, 8, 0), "qwen3-30b-a3b": (48, 2048, 768, 4, 128)}
HEADS, HEAD_SIZE, POOL_BLOCKS = 32, 128, 65536


class RandomFile:
    """Its matrices repeat one pool of blocks for each type, since drawing them all would take minutes."""

    def __init__(self, path: str, architecture: str, settings: dict[str, Any]) -> None:
        self.out, self.rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
        self.pools = {Type.Q4_K: self._pool(144, 0, [1e-4, 7.5e-4]), Type.Q6_K: self._pool(210, 208, [1.5e-5])}
        for name, value in settings.items():
            getattr(self.out, f"add_{name}")(value)

    def matrix(self, name: str, kind: Type, *shape: int, shift: int = 0) -> None:
        pool = np.roll(self.pools[kind], shift, 0)
        blocks = np.resize(pool, (math.prod(shape) // 256, pool.shape[1]))
        self.out.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=kind)

    def floats(self, name: str, mean: float, spread: float, *shape: int) -> None:
        self.out.add_tensor(name, self.rng.normal(mean, spread, shape).astype(np.float32))

    def ones(self, name: str, size: int) -> None:
        self.out.add_tensor(name, np.ones(size, np.float32))

    def save(self) -> None:
        self.out.write_header_to_file()
        self.out.write_kv_data_to_file()
        self.out.write_tensors_to_file()
        self.out.close()

    def _pool(self, size: int, offset: int, scales: list[float]) -> np.ndarray:
        """The blocks' fp16 scales are set so that activations stay finite."""
        blocks = self.rng.integers(0, 256, (POOL_BLOCKS, size), dtype=np.uint8)
        blocks[:, offset : offset + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
        return blocks


def wider_type(layer: int, layers: int) -> Type:
    """Of V and down. Q4_K_M widens them in the outer eighths of the layers, and in every third between."""
    first = layers // 8
    return Type.Q4_K if first <= layer < 7 * layers // 8 and (layer - first) % 3 < 2 else Type.Q6_K


def write(path: str, layers: int, hidden: int, width: int, kv_heads: int, experts: int, words: int = 151936) -> None:
    settings = {
        "block_count": layers,
        "context_length": 40960,
        "embedding_length": hidden,
        "feed_forward_length": width,
        "head_count": HEADS,
        "head_count_kv": kv_heads,
        "key_length": HEAD_SIZE,
        "value_length": HEAD_SIZE,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e6,
        "tokenizer_model": "none",
        "vocab_size": words,
        "file_type": 15,
    }
    if experts:
        settings |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": width}
    file = RandomFile(path, "qwen3moe" if experts else "qwen3", settings)
    file.matrix("token_embd", Type.Q4_K, words, hidden)
    file.matrix("output", Type.Q6_K, words, hidden)
    file.ones("output_norm.weight", hidden)
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for layer in range(layers):
        blk, wider = f"blk.{layer}", wider_type(layer, layers)
        for name, size in (("attn", hidden), ("ffn", hidden), ("attn_q", HEAD_SIZE), ("attn_k", HEAD_SIZE)):
            file.ones(f"{blk}.{name}_norm.weight", size)
        for name, kind, heads in (("q", Type.Q4_K, HEADS), ("k", Type.Q4_K, kv_heads), ("v", wider, kv_heads)):
            file.matrix(f"{blk}.attn_{name}", kind, heads * HEAD_SIZE, hidden)
        file.matrix(f"{blk}.attn_output", Type.Q4_K, hidden, HEADS * HEAD_SIZE)
        for name in ("gate", "up"):
            file.matrix(f"{blk}.ffn_{name}{suffix}", Type.Q4_K, *stack, width, hidden)
        file.matrix(f"{blk}.ffn_down{suffix}", wider, *stack, hidden, width)
        if experts:
            file.floats(f"{blk}.ffn_gate_inp.weight", 0, 0.02, experts, hidden)
    file.save()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in SHAPES:
        sys.exit(__doc__)
    write(sys.argv[2], *SHAPES[sys.argv[1]])
