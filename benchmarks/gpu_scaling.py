"""How a model's time and GPU memory grow at ten times the context, the batch and the prompts.

Usage: python benchmarks/gpu_scaling.py [MODEL] [--shrink N]

Time is by the wall clock, in one run after a short one. The cache and the states are allocated at load, so memory is
the most that torch held beyond what it held then. --shrink divides every size, to try the script on a CPU.
"""

import argparse

import torch

from truetile.engine.api import Engine
from truetile.tools.model_bench.timing import run_trial
from truetile.tools.model_bench.trials import Trial
from truetile.tools.named_models import load_named

CONTEXT, BATCH, PROMPTS, STEPS = 12_800, 32, 100, 32


def measure(engine: Engine, trial: Trial) -> tuple[float, float]:
    """Milliseconds and MiB."""
    if engine.device.type != "cuda":
        return run_trial(engine, trial, 0).nanoseconds / 1e6, float("nan")
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return run_trial(engine, trial, 0).nanoseconds / 1e6, (torch.cuda.max_memory_allocated() - held) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="random:qwen3.6-35b-a3b:Q4_K_M")
    parser.add_argument("--shrink", type=int, default=1)
    given = parser.parse_args()
    context, batch, prompts = (max(size // given.shrink, 1) for size in (CONTEXT, BATCH, PROMPTS))
    cases = {
        "a prompt, by length": (context, lambda n: Trial(n, 0)),
        f"{STEPS} steps of one stream, by depth": (context, lambda n: Trial(0, STEPS, n)),
        f"{STEPS} steps, by batch": (batch, lambda n: Trial(0, STEPS, streams=n)),
        "prompts of 32 tokens with replies of 8, by count": (prompts, lambda n: Trial(32, 8, streams=n)),
    }
    engine = load_named(given.model, max_batch=10 * batch, cache_tokens=20 * context + 2560 * batch)
    run_trial(engine, Trial(context, 2), 1)
    print(torch.cuda.get_device_name() if engine.device.type == "cuda" else "CPU")
    print("| Case | Usual size | ms | At ten times | MiB | At ten times |\n|---|---|---|---|---|---|")
    for name, (size, trial) in cases.items():
        (time, memory), (longer, more) = (measure(engine, trial(n)) for n in (size, 10 * size))
        print(f"| {name} | {size:,} | {time:,.0f} | {longer:,.0f} | {memory:,.1f} | {more:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
