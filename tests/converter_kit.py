"""Running llama.cpp's programs, and comparing logits with a peer's."""

import shutil
import subprocess
from pathlib import Path

import pytest

TEXT = Path(__file__).parents[1] / "LICENSE"
SHORT = 64  # the tokens of a run
needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ("convert_hf_to_gguf.py", "llama-quantize", "llama-perplexity", "llama-tokenize"))),
    reason="needs llama.cpp's programs and convert_hf_to_gguf.py on PATH: see .ci/install-converters",
)


def run(*command):
    finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=1800)
    assert finished.returncode == 0, finished.stderr[-2000:]
    return finished


def assert_same_predictions(ours, theirs):
    ours, theirs = (logits.double().log_softmax(-1) for logits in (ours, theirs))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    agreement = (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    print(f"\nKL {divergence:.1e}, top-1 {agreement:.2%} over {len(ours)} tokens")
    assert divergence < 1e-6 and agreement == 1
