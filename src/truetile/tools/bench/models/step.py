"""One step of a model outside its engine, on a random cache, which can be run again and again."""

from dataclasses import replace

import torch

from truetile.engine.api import Engine
from truetile.engine.pages import PagedCache
from truetile.models.decoder import Batch, Decoder
from truetile.planning import ceil_div
from truetile.tools.model_bench.trials import Trial

# Each is one step. The engine replays a graph for up to 2,048 tokens of a prompt, and cuts a longer one into those.
DECODES = (Trial(0, 1, 256), Trial(0, 1, 16_384), Trial(0, 1, 1024, streams=32))
PREFILLS = (Trial(2048, 0), Trial(512, 0), Trial(128, 0), Trial(512, 0, 16_384))


class Step:
    """A trial's prompts, or else its first token of each stream, on the engine's weights."""

    def __init__(self, engine: Engine, trial: Trial) -> None:
        config, device, streams, page_size = engine.config, engine.device, trial.streams, engine.page_size
        self.queries = trial.prompt or 1
        self.keys = trial.depth + self.queries
        self.decoder = Decoder(config, engine.weights, config.rope.table(self.keys, device))
        pages = streams * ceil_div(self.keys, page_size)
        cache = PagedCache(config, pages, page_size, 2 * streams, engine.dtype, device)
        table = torch.tensor(cache.take(pages * page_size)).view(streams, -1)
        self.caches = cache.layers
        generator = torch.Generator(device).manual_seed(0)
        for tensor in (tensor for layer in self.caches for tensor in layer):
            tensor.normal_(generator=generator)

        def sent(values: torch.Tensor) -> torch.Tensor:
            return values.to(device, torch.int32).contiguous()

        positions, starts = torch.arange(trial.depth, self.keys), torch.arange(streams + 1) * self.queries
        slots = table[:, positions // page_size] * page_size + positions % page_size
        self.batch = Batch(
            token_ids=torch.randint(config.vocabulary, (slots.numel(),), generator=generator, device=device).int(),
            positions=sent(positions.repeat(streams)),
            slots=sent(slots.flatten()),
            page_table=sent(table),
            key_lengths=sent(torch.full((streams,), self.keys)),
            query_starts=sent(starts) if self.queries > 1 else None,
            max_queries=self.queries,
            logit_rows=sent(starts[1:] - 1) if self.queries > 1 else None,
        )
        if config.recurrence is not None:  # it writes other slots than it reads, so that every run is the same
            writes = torch.full((streams, self.queries), -1)
            writes[:, -1] = torch.arange(streams, 2 * streams)
            self.batch = replace(
                self.batch, state_reads=sent(torch.arange(streams)), state_writes=sent(writes.flatten())
            )

    def logits(self) -> torch.Tensor:
        return self.decoder.logits(self.batch, self.caches)
