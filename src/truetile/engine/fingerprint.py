"""A short name for everything that fixes a model's logits."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

import truetile
from truetile import numerics
from truetile.formats.weight import Weight
from truetile.models.decoder import Decoder
from truetile.runtime.device import INTERPRETING, arch_of


def fingerprint(decoder: Decoder) -> str:
    """Of the versions, the chip, the type, the config, and the first and last row of every weight."""
    weights, device = decoder.weights, decoder.angles.device
    arch = arch_of(device)
    kernels = arch and (arch.name, import_module("triton").__version__, INTERPRETING)
    facts = (truetile.__version__, numerics.VERSION, torch.__version__, kernels, weights.embedding.dtype)
    digest = hashlib.sha256(repr((facts, replace(decoder.config, predicting=False))).encode())
    fields = [field for layer in weights.layers for field in vars(layer).values()]
    for rows in _samples((weights.embedding, weights.final_norm, weights.head, *fields), device):
        digest.update(rows.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _samples(value: Any, device: torch.device) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for part in value:
            yield from _samples(part, device)
    elif isinstance(value, Weight):
        yield value.decode(torch.tensor([0, value.shape[0] - 1], device=device))
    elif value is not None:
        yield from (value,) if value.ndim == 1 else (value[0], value[-1])
