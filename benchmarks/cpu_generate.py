"""Greedy generation on the CPU in float32: truetile's references against transformers, interleaved.

Usage: python benchmarks/cpu_generate.py [--model NAME] [--repeats N] [--out FILE]
"""

import argparse
import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import truetile

STORY = "Write a long story about a lighthouse keeper who finds a map."
NOTES = "The tide rose at dawn, the wind turned north, and two boats came in with the catch. " * 24
WORKLOADS = {
    "one prompt": [STORY],
    "long prompt": [f"{NOTES}\n{STORY}"],
    "eight prompts": [f"{STORY} It has {count} chapters." for count in range(2, 10)],  # equal lengths: no padding
}


def measure(engine: Any, peer: Any, texts: list[str], max_tokens: int, repeats: int) -> dict[str, Any]:
    """Both sides get token ids, and are timed from the prompt to the last token."""
    prompts = [completion.prompt_token_ids for completion in engine.generate(texts, max_tokens=0)]
    batch = torch.tensor(prompts)

    def ours() -> list[list[int]]:
        return [completion.token_ids for completion in engine.generate(prompts, max_tokens=max_tokens)]

    @torch.inference_mode()
    def theirs() -> list[list[int]]:
        done = peer.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=max_tokens, do_sample=False)
        return done[:, batch.shape[1] :].tolist()

    if (tokens := ours()) != theirs():
        raise SystemExit("truetile and transformers generated different tokens, so neither was timed")
    sides: dict[str, Callable[[], object]] = {"truetile": ours, "transformers": theirs}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in sorted(sides, reverse=repeat % 2 == 1):
            start = time.perf_counter()
            sides[name]()
            rates[name].append(sum(map(len, tokens)) / (time.perf_counter() - start))
    ratios = [mine / other for mine, other in zip(rates["truetile"], rates["transformers"], strict=True)]
    return {
        "prompts": len(prompts),
        "prompt_tokens": batch.shape[1],
        "new_tokens": sum(map(len, tokens)),
        "tokens_per_second": {name: round(statistics.median(values), 2) for name, values in rates.items()},
        "ratio": round(statistics.median(ratios), 3),
        "ratio_range": [round(min(ratios), 3), round(max(ratios), 3)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "cpu_generate.json")
    options = parser.parse_args()
    engine = truetile.load(options.model, device="cpu", dtype="float32", prefix_cache=False)  # repeats start anew
    peer = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    workloads = {}
    for name, texts in WORKLOADS.items():
        workloads[name] = measure(engine, peer, texts, options.max_tokens, options.repeats)
        print(name, workloads[name], flush=True)
    report = {
        "model": options.model,
        "engine": engine.description,
        "machine": {"processor": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()},
        "versions": {module.__name__: module.__version__ for module in (truetile, torch, transformers)},
        "workloads": workloads,
    }
    options.out.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
