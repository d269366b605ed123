"""truetile inside transformers, on random bf16 models: prefill against sdpa, and a MoE layer against built-in experts.

Usage: python benchmarks/in_transformers.py [--layers 4] [--rounds 15] [--tiny]

Calls are eager and timed on the host from an idle GPU to an idle GPU. A ratio is the fastest peer's median over ours.
The targets are 1.0 for prefill and 1.2 for the layer. --tiny shrinks everything, to try the script on a CPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from truetile.integrations.transformers import register
from truetile.models.shapes import SHAPES
from truetile.ops.case import relative_error

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPTS = ((1, 512, False), (1, 2048, False), (1, 8192, False), (8, 1024, False), (8, 1024, True))  # True: left padding
TOKENS = (1, 16, 128, 512, 4096)
BUILT_IN = ("grouped_mm", "batched_mm", "eager")
MOST_COPIED_BYTES = 2**35  # batched_mm copies an expert for each slot
TINY = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "vocab_size": 256}


def build(shape: str, changes: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | changes)
    with DEVICE:
        return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def seconds(call: Callable[[], Any]) -> float:
    synchronize = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def contest(name: str, choose: Callable[[str], Any], call: Callable[[], Any], peers: list[str], rounds: int) -> None:
    """The contenders take turns. The first round, which compiles, gives the results that are compared."""
    results, times = {}, {each: [] for each in ("truetile", *peers)}
    for each in times:
        choose(each)
        results[each] = call()
    for _ in range(rounds):
        for each, samples in times.items():
            choose(each)
            samples.append(seconds(call))
    medians = {each: statistics.median(samples) * 1e3 for each, samples in times.items()}
    best, error = min(peers, key=medians.__getitem__), relative_error(results["truetile"], results[peers[0]])
    ours, theirs = medians["truetile"], medians[best]
    print(f"| {name} | {ours:.3f} | {best} | {theirs:.3f} | {theirs / ours:.2f} | {error:.1e} |", flush=True)


def prefill(model: Any, batch: int, length: int, padded: bool) -> Callable[[], torch.Tensor]:
    ids = torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)
    pads = torch.arange(batch, device=DEVICE)[:, None] * (length // (2 * batch))
    mask = torch.arange(length, device=DEVICE) >= pads if padded else None
    return lambda: model(ids, attention_mask=mask).last_hidden_state[:, -length // 2 :]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    register()
    torch.manual_seed(0)
    shrink = 64 if given.tiny else 1
    print(
        f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'CPU'}, transformers {transformers.__version__}"
    )
    print("| Workload | Ours, ms | Fastest peer | Its ms | Ratio | Relative difference |\n|---|---|---|---|---|---|")
    for shape in ("qwen3-8b", "qwen3-30b-a3b"):
        model = build(shape, {"num_hidden_layers": given.layers} | (TINY if given.tiny else {}))
        for batch, length, padded in PROMPTS:
            name = f"{shape}, prefill of {batch} x {length // shrink}{', padded on the left' if padded else ''}"
            call = prefill(model, batch, length // shrink, padded)
            contest(name, model.set_attn_implementation, call, ["sdpa"], given.rounds)
    layer = model.layers[0].mlp
    slot_bytes = layer.experts.gate_up_proj[0].nbytes + layer.experts.down_proj[0].nbytes
    for tokens in dict.fromkeys(max(tokens // shrink, 1) for tokens in TOKENS):
        x = torch.randn(1, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=DEVICE)
        fits = tokens * model.config.num_experts_per_tok * slot_bytes <= MOST_COPIED_BYTES
        peers = [each for each in BUILT_IN if fits or each != "batched_mm"]
        name = f"{shape}, MoE layer at {tokens} tokens"
        contest(name, model.set_experts_implementation, partial(layer, x), peers, given.rounds)


if __name__ == "__main__":
    main()
