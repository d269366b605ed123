"""Runs a tiny 4-bit mixture of experts wholly as emulated AMD code: python tests/emulated_model.py CHIP..."""

import sys
import tempfile
from pathlib import Path

import torch
from tiny_models import logits_by_length, random_tokens
from tiny_quantised import write_tiny_mlx

import truetile
from truetile.arch import lookup
from truetile.emulator import emulating
from truetile.runtime.compiling import watching_compiles

SETTINGS = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "moe_intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
PROMPT = random_tokens(140)  # past attention's first segment bound


def compare(folder, chip):
    def logits(engine, *ends):
        return logits_by_length(engine, PROMPT, ends)[len(PROMPT)]

    def load(**options):
        return truetile.load(folder, device="cpu", max_batch=1, chunk_tokens=256, **options)

    exact, rounded = (logits(load(dtype=dtype), 140) for dtype in ("float32", "bfloat16"))
    with emulating(lookup(chip)), watching_compiles() as kernels:
        engine = load(dtype="bfloat16")
        prefilled, decoded = logits(engine, 140), logits(engine, 137, 138, 139, 140)
    error, allowed = (((each - exact).norm() / exact.norm()).item() for each in (prefilled, rounded))
    print(f"{engine.description}: {len(kernels)} binaries, error {error:.4f}, the bf16 references' {allowed:.4f}")
    assert {"attend", "matmul", "rope_kernel"} <= {kernel.partition("[")[0] for kernel in kernels}
    assert error <= 2 * allowed < 0.1
    assert torch.equal(prefilled, decoded)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_tiny_mlx(Path(scratch, "packed"), Path(scratch, "plain"), {}, **SETTINGS)
        for chip in sys.argv[1:]:
            compare(Path(scratch, "packed"), chip)
