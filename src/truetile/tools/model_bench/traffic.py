"""How many bytes a model holds, how many generating must read, and how fast the card can read."""

from typing import Any

import torch

from truetile.engine.api import Engine
from truetile.engine.placement import slot_bytes
from truetile.formats.weight import Weight
from truetile.models.weights import Layer, Predictor
from truetile.tools.bench.timing import memory_bandwidth
from truetile.tools.model_bench.trials import Trial

_EXPERT_FIELDS = ("gate", "up", "down")


def weight_bytes(engine: Engine) -> int:
    weights = engine.weights
    untied = None if weights.head is weights.embedding else weights.embedding
    return _bytes((*weights.layers, weights.predictor, weights.head, weights.final_norm, untied))


def bytes_read(engine: Engine, trial: Trial) -> int | None:
    """The weights, keys and values that a generation test must read, if each step decodes one token a stream.

    Recurrent state counts twice, as each step reads and writes all of it. None where the bytes are unknown: with a
    prompt, or when several streams choose experts.
    """
    config, weights = engine.config, engine.weights
    if trial.prompt or (config.mixture is not None and trial.streams > 1):
        return None
    step = _bytes((weights.head, weights.final_norm))
    for layer in weights.layers:
        for name, field in vars(layer).items():
            if config.mixture is not None and layer.router is not None and name in _EXPERT_FIELDS:
                step += _bytes(field) * config.mixture.top_k // config.mixture.experts
            else:
                step += _bytes(field)
    lengths = range(trial.depth + 1, trial.depth + trial.generated + 1)
    windows = [window for window, recurrent in zip(config.windows, config.recurrent, strict=True) if not recurrent]
    keys = sum(min(length, window or length) for window in windows for length in lengths)
    cached = 2 * keys * config.kv_heads * config.head_size * engine.dtype.itemsize
    states = 2 * trial.generated * slot_bytes(config, engine.dtype)
    return trial.generated * step + trial.streams * (cached + states)


def card_bandwidth(device: torch.device) -> float | None:
    """Bytes a second, on a GPU. It needs 2 GB for a moment, so it is measured before a model loads."""
    if device.type != "cuda":
        return None
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):  # a graph needs a side stream
        return memory_bandwidth(device)


def _bytes(field: Any) -> int:
    if isinstance(field, Weight):
        return _bytes(field.stored)
    if isinstance(field, Layer | Predictor):
        return _bytes(tuple(vars(field).values()))
    if isinstance(field, tuple):
        return sum(map(_bytes, field))
    return field.nbytes if isinstance(field, torch.Tensor) else 0
