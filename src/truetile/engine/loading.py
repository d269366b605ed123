"""Putting a runner together: weights, then the cache, then kernels and graphs."""

from collections.abc import Callable

import torch

from truetile.checkpoints.source import Progress
from truetile.engine.graphs import Recorder
from truetile.engine.pages import PagedCache
from truetile.engine.placement import Budget
from truetile.engine.runner import Runner
from truetile.errors import DeviceError
from truetile.models.config import ModelConfig
from truetile.models.decoder import Decoder
from truetile.models.weights import Weights
from truetile.runtime.autocast import without_autocast
from truetile.runtime.device import INTERPRETING


@torch.inference_mode(False)  # or its buffers could be written only in the mode that the caller loaded in
@without_autocast
def build_runner(
    budget: Budget, make_weights: Callable[[ModelConfig, torch.dtype, torch.device], Weights], progress: Progress
) -> Runner:
    config, device, limits = budget.config, budget.device, budget.limits
    budget.cache_pages(loaded=False)
    try:
        weights = make_weights(config, budget.dtype, device)
        cache = PagedCache(config, budget.cache_pages(loaded=True), budget.page_size, budget.dtype, device)
        context = min(config.context, cache.pages * cache.page_size)
        decoder = Decoder(config, weights, config.rope.table(context, device))
        runner = Runner(decoder, cache, context, limits.max_batch, limits.chunk_tokens)
        if device.type == "cuda" and not INTERPRETING:
            runner.compile(progress)
            runner.record(Recorder(device), progress)
    except torch.OutOfMemoryError as error:
        raise DeviceError(
            f"{device} ran out of memory while loading: stop other programs that use it, or set a lower cache_tokens"
        ) from error
    return runner
