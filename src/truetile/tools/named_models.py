"""What MODEL may name on the command line: a checkpoint, or random weights of a known shape."""

from dataclasses import replace
from functools import partial
from typing import Any

from truetile.engine.api import Engine, load, load_random
from truetile.errors import InputError
from truetile.models.config import ModelConfig
from truetile.models.shapes import QUANTISATIONS, named_shape, random_weights

_RANDOM = "random:"


def load_named(model: str, **options: Any) -> Engine:
    """`random:qwen3-8b` has plain weights, and `random:qwen3-8b:Q4_K_M` quantised ones. Options are `load`'s."""
    if not model.startswith(_RANDOM):
        return load(model, **options)
    config, quantisation = random_shape(model)
    if (draft := options.get("draft")) not in (None, "lookup", "head"):
        if not draft.startswith(_RANDOM):
            raise InputError(f"a random model's draft must be lookup, head or random:SHAPE, and is {draft!r}")
        options["draft"] = named_shape(draft.removeprefix(_RANDOM))
    return load_random(config, make_weights=partial(random_weights, quantisation=quantisation), **options)


def random_shape(model: str) -> tuple[ModelConfig, str | None]:
    """The config and the quantisation that `random:SHAPE[:TYPE]` names."""
    shape, packed, kind = model.removeprefix(_RANDOM).partition(":")
    config = replace(named_shape(shape), packed=bool(packed))
    if packed and kind.upper() not in QUANTISATIONS:
        raise InputError(f"a random model's type must be one of {', '.join(QUANTISATIONS)}, and is {kind!r}")
    return config, kind.upper() or None
