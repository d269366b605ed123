"""Putting a runner together: weights, then the cache, then kernels and graphs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from truetile.checkpoints.locate import open_checkpoint
from truetile.checkpoints.source import Progress
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.draft_model import DraftModel
from truetile.engine.drafts import Drafter, Lookup
from truetile.engine.graphs import Recorder
from truetile.engine.limits import Limits
from truetile.engine.pages import PagedCache
from truetile.engine.placement import Budget, default_dtype
from truetile.engine.runner import Runner
from truetile.errors import DeviceError, InputError
from truetile.models.config import ModelConfig, describe
from truetile.models.decoder import Decoder
from truetile.models.weights import Weights, as_stored, device_bytes, load_weights
from truetile.runtime.autocast import without_autocast
from truetile.runtime.device import INTERPRETING

MakeWeights = Callable[[ModelConfig, torch.dtype, torch.device], Weights]


class Blueprint(NamedTuple):
    """A model that is known to fit, with nothing on the device yet."""

    budget: Budget
    make_weights: MakeWeights
    tokenizer: Tokenizer | None


def from_checkpoint(
    model: str | Path,
    dtype: torch.dtype | None,
    device: torch.device,
    limits: Limits,
    progress: Progress,
    head: bool = False,
) -> Blueprint:
    checkpoint = open_checkpoint(model, progress)
    config = describe(checkpoint.config())
    if head and config.recurrence is None:
        config.with_predictor()  # only a hybrid can have one, so this refuses before any weight is downloaded
    budget = Budget(config, dtype or default_dtype(config, device), device, limits)
    budget.cache_pages(loaded=False)  # before any weight is downloaded
    tokenizer, tensors = checkpoint.tokenizer(), checkpoint.tensors()
    config = as_stored(config, tensors)
    config = config.with_predictor() if head else config
    dtype = dtype or default_dtype(config, device)
    budget = Budget(config, dtype, device, limits, device_bytes(config, dtype, tensors))
    return Blueprint(budget, partial(load_weights, tensors=tensors, progress=progress), tokenizer)


def from_shape(
    config: ModelConfig, make_weights: MakeWeights, dtype: torch.dtype | None, device: torch.device, limits: Limits
) -> Blueprint:
    return Blueprint(Budget(config, dtype or default_dtype(config, device), device, limits), make_weights, None)


def build(target: Blueprint, draft: Blueprint | None, progress: Progress) -> tuple[Runner, Drafter | None]:
    """A model's runner and drafter. If the limits allow drafts, and no model or head makes them, lookup does."""
    small = None if draft is None else _draft_model(target, draft, progress)
    runner = build_runner(target.budget, target.make_weights, progress)
    return runner, small or runner.head or (Lookup() if target.budget.limits.draft_tokens else None)


def _draft_model(target: Blueprint, draft: Blueprint, progress: Progress) -> DraftModel:
    large, small = target.budget, draft.budget
    spellings = [each.tokenizer.codec.get_vocab(False) for each in (target, draft) if each.tokenizer is not None]
    if large.config.vocabulary != small.config.vocabulary or spellings[:1] * len(spellings) != spellings:
        raise InputError("draft has another vocabulary than the model: use a smaller model of its family, or 'lookup'")
    # The two caches share what the weights leave, so that each holds about as many tokens.
    limits = replace(large.limits, cache_tokens=None, prefix_cache=True, draft_tokens=0, state_slots=None)
    weights, slots = large.weight_bytes + small.weight_bytes, 0
    if small.slot_bytes:  # its states come after the large model's
        taken = weights + large.working_bytes + large.sizes(loaded=False)[1] * large.slot_bytes
        _, slots = replace(small, limits=limits, stored_bytes=taken).sizes(loaded=False)
    both = replace(large, stored_bytes=weights + small.working_bytes + slots * small.slot_bytes)
    tokens = both.cache_pages(loaded=False) * large.page_size
    if large.limits.cache_tokens is None:
        large_token, small_token = (each.page_bytes / each.page_size for each in (large, small))
        tokens = max(int(tokens * large_token / (large_token + small_token)), 1)
    limits = replace(limits, cache_tokens=tokens, state_slots=slots or None)
    runner = build_runner(replace(small, limits=limits), draft.make_weights, progress)
    return DraftModel(runner, limits, small.weight_bytes / large.weight_bytes, large.limits.prefix_cache)


@torch.inference_mode(False)  # or its buffers could be written only in the mode that the caller loaded in
@without_autocast
def build_runner(budget: Budget, make_weights: MakeWeights, progress: Progress) -> Runner:
    config, device, limits = budget.config, budget.device, budget.limits
    budget.cache_pages(loaded=False)
    try:
        weights = make_weights(config, budget.dtype, device)
        pages, slots = budget.sizes(loaded=True)
        cache = PagedCache(config, pages, budget.page_size, slots, budget.dtype, device)
        context = min(config.context, cache.pages * cache.page_size)
        decoder = Decoder(config, weights, config.rope.table(context, device))
        runner = Runner(decoder, cache, context, limits)
        if device.type == "cuda" and not INTERPRETING:
            runner.compile(progress)
            runner.record(Recorder(device), progress)
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            f"{device} ran out of memory while loading: stop other programs that use it, or set a lower cache_tokens"
        ) from error
    return runner
