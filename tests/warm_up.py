"""Warms an engine up through Triton's own launcher, with binaries that do nothing. Run it without the interpreter.

Prints the steps of the warm-up and the binaries compiled and launched by then, and the same after every shape has run.
"""

import json

import torch
import triton.compiler

from truetile.arch import lookup
from truetile.checkpoints.source import silent
from truetile.engine.limits import Limits
from truetile.engine.loading import build_runner
from truetile.engine.placement import Budget
from truetile.models.shapes import named_shape
from truetile.models.weights import build_weights
from truetile.runtime.compiling import targeting

compiled, launched = [], set()


class Idle:
    function = metadata = packed_metadata = None

    def __init__(self, source, **options):
        compiled.append(self)

    def __getitem__(self, grid):
        return self.run

    def launch_metadata(self, *arguments):
        return None

    def run(self, *arguments):
        launched.add(self)


def unwritten(config, dtype, device):
    return build_weights(config, lambda name, place: None, dtype, device)


triton.compiler.compile = Idle
sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 1024, "max_position_embeddings": 2048}
config, limits = named_shape("qwen3-8b", num_hidden_layers=1, **sizes), Limits(4, 128, 2048)
with targeting(lookup("sm_90")):
    runner = build_runner(Budget(config, torch.bfloat16, torch.device("cpu"), limits), unwritten, silent)
    steps, rehearse = [], runner._rehearse
    runner._rehearse = lambda *arguments: steps.append(1) or rehearse(*arguments)
    runner.compile(silent)
    warm = {"steps": len(steps), "compiled": len(compiled), "launched": len(launched)}
    steps.clear()
    runner.rehearse()
    print(json.dumps([warm, {"steps": len(steps), "compiled": len(compiled), "launched": len(launched)}]))
