"""LLM-inference kernels whose results never depend on the batch or the launch.

Each name loads on first use, so importing the package loads neither torch nor a GPU runtime.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "TruetileError": "errors",
    "load": "engine.api",
    "attention": "ops.attention.api",
    "paged_attention": "ops.attention.api",
    "ragged_attention": "ops.attention.api",
    "WorkLists": "ops.attention.api",
    "delta_net": "ops.delta_net.api",
    "DeltaWeights": "ops.delta_net.api",
    "embed": "ops.embed.api",
    "gate_up": "ops.linear.api",
    "linear": "ops.linear.api",
    "QuantisedLinear": "ops.linear.module",
    "moe": "ops.moe.api",
    "moe_experts": "ops.moe.api",
    "rms_norm": "ops.norm.api",
    "add_rms_norm": "ops.norm.api",
    "Rope": "ops.rope.api",
    "rope": "ops.rope.api",
    "rope_and_cache": "ops.rope.api",
    "sample": "ops.sample.api",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'truetile' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"truetile.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
