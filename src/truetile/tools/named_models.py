"""What MODEL may name on the command line: a checkpoint, or random weights of a known shape."""

from typing import Any

from truetile.engine.api import Engine, load, load_random
from truetile.models.shapes import named_shape

_RANDOM = "random:"


def load_named(model: str, **options: Any) -> Engine:
    """`random:qwen3-8b` has plain weights, and `random:qwen3-8b:Q4_K_M` quantised ones. Options are `load`'s."""
    if not model.startswith(_RANDOM):
        return load(model, **options)
    return load_random(named_shape(model.removeprefix(_RANDOM)), **options)
