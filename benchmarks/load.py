"""How long a model takes to load, and how much memory it takes on the way. Run it twice, for warm caches.

Usage: python benchmarks/load.py MODEL
"""

import argparse
import json
import re
import time
from pathlib import Path

import torch

from truetile import load


def private_bytes() -> int:
    """The process's host memory on Linux, without the mapped files."""
    return 1024 * sum(map(int, re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, or a folder of safetensors")
    model = parser.parse_args().model
    files = model.glob("*.safetensors") if model.is_dir() else [model]
    figures: dict[str, float] = {"file_bytes": sum(file.stat().st_size for file in files), "host_peak_bytes": 0}

    def progress(stage: str, done: int, total: int) -> None:
        figures["host_peak_bytes"] = max(figures["host_peak_bytes"], private_bytes())
        figures[f"{stage.split()[-1]}_seconds"] = time.perf_counter() - started  # until that stage's end
        if stage == "loading weights" and torch.cuda.is_available() and done == total:
            figures["gpu_peak_over_file"] = torch.cuda.max_memory_reserved() / figures["file_bytes"]

    started = time.perf_counter()
    engine = load(model, progress=progress)
    figures["seconds"] = time.perf_counter() - started
    print(json.dumps({"model": model.name, "runs": engine.description, **figures}))


if __name__ == "__main__":
    main()
