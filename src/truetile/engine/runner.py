"""Runs steps on the device: decodes and short steps by replaying a graph, and everything else launch by launch."""

from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from truetile.checkpoints.source import Progress
from truetile.engine.draft_head import DraftHead
from truetile.engine.flight import Flight, Outcome, Probe
from truetile.engine.generation import Chunk, is_decode
from truetile.engine.graphs import Capture
from truetile.engine.inputs import Draws, StepInputs
from truetile.engine.limits import Limits
from truetile.engine.pages import PagedCache
from truetile.engine.sampling import Sampling
from truetile.models.decoder import Batch, Decoder
from truetile.ops.linear.tiles import rows_between
from truetile.ops.sample.api import sample
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.autocast import without_autocast

Work = Callable[[], tuple[torch.Tensor, torch.Tensor]]


class Graph(NamedTuple):
    """The launches of a step on these inputs, recorded or not."""

    inputs: StepInputs
    draws: Draws
    forward: Work
    absorb: Callable[[], None] | None  # the prediction head's


class Runner:
    def __init__(self, decoder: Decoder, cache: PagedCache, context: int, limits: Limits) -> None:
        self.decoder, self.cache, self.context, self.device = decoder, cache, context, decoder.angles.device
        self.max_batch, self.max_rows = limits.step_chunks, limits.step_rows
        self.max_tokens = ceil_power_of_two(limits.chunk_tokens)
        self.width = ceil_div(context, cache.page_size)
        self.inputs = self._inputs(self.max_batch, self.max_tokens, self.max_rows)
        self.graphs: dict[int, Graph] = {}  # of decodes, by batch size
        self.drafted_graphs: dict[int, Graph] = {}  # of a hybrid model's decodes with drafts, likewise
        self.mixed_graphs: dict[int, Graph] = {}  # of other steps, by tokens
        self.graphed_tokens = limits.graphed_tokens
        self.drafts_in_order = limits.draft_tokens > 0 and decoder.config.recurrence is not None
        self.probe: Probe | None = None
        self.head: DraftHead | None = None
        if decoder.config.predicting:
            self.head = DraftHead(decoder, cache, self.max_batch, self.max_tokens, self._decode_inputs)

    def run(self, chunks: Sequence[Chunk]) -> Outcome:
        """Run one step, and wait for it."""
        return self.launch(chunks).land()

    def run_eagerly(self, chunks: Sequence[Chunk]) -> Outcome:
        return self._launch(chunks, None, None).land()

    def launch(self, chunks: Sequence[Chunk], last: Flight | None = None) -> Flight:
        """Start a step. If the `last` one has not landed, the tokens that it draws reach this one on the device."""
        return self._launch(chunks, last, self._graph_for(chunks))

    def _graph_for(self, chunks: Sequence[Chunk]) -> Graph | None:
        if is_decode(chunks):
            graphs = self.drafted_graphs if self.inputs.is_drafted(chunks) else self.graphs
            return graphs.get(ceil_power_of_two(len(chunks)))
        if any(chunk.scored for chunk in chunks):
            return None
        tokens = sum(len(chunk.token_ids) for chunk in chunks)
        return next((self.mixed_graphs.get(size) for size in self.graphed_tokens if size >= tokens), None)

    def _launch(self, chunks: Sequence[Chunk], last: Flight | None, graph: Graph | None) -> Flight:
        drawn = None if last is None else last.tokens_on_device()
        if self.head is not None:
            self.head.done.precede()
        (self.inputs if graph is None else graph.inputs).send(chunks, drawn)
        graph = graph or self._unrecorded(self.decoder, self.inputs, *self.inputs.views(chunks))
        tokens, logits = graph.forward()
        flight = Flight(chunks, tokens, logits, graph.draws, self.probe)
        if self.head is not None and graph.absorb is not None:
            self.head.follow(chunks, tokens, graph.absorb)
        return flight

    def compile(self, progress: Progress) -> None:
        """Compile every kernel that a step can launch, and load each onto the GPU. The cache must not be in use."""
        from truetile.runtime.compiling import compiling_ahead

        met: set[Hashable] = set()
        novel = []
        with compiling_ahead(partial(progress, "compiling kernels"), met):
            for step in self._rehearsals():
                before = len(met)
                step()
                if len(met) > before:
                    novel.append(step)
        for step in novel:  # a kernel is loaded by its first launch
            step()

    def rehearse(self) -> None:
        for step in self._rehearsals():
            step()

    def _rehearsals(self) -> Iterator[Callable[[], object]]:
        """A step of every shape that could have a plan of its own, on page 0 and with no state."""
        run = partial(self._rehearse, self.decoder.abridged())
        one = Chunk([0], 0, array("i", [0]) * self.width, Sampling())
        for counts in step_shapes(self.max_batch, self.max_tokens, self.context):
            yield partial(run, [one._replace(token_ids=[0] * count) for count in counts])
        for rows in _row_counts(self.max_rows):  # a scored prompt has more rows of logits than chunks
            yield partial(run, [one], rows)
        for rows in _row_counts(self.max_batch):
            if rows > 1 and self.decoder.config.recurrence is not None:
                yield partial(run, [one._replace(drafted=row > 0) for row in range(rows)])
            if self.head is not None:
                yield partial(self.head.guess, [one] * rows)

    def _rehearse(self, decoder: Decoder, chunks: Sequence[Chunk], rows: int = 0) -> None:
        self.inputs.send(chunks)
        batch, draws = self.inputs.views(chunks)
        if rows:
            batch = replace(batch, logit_rows=torch.zeros(rows, dtype=torch.int32, device=self.device))
        graph = self._unrecorded(decoder, self.inputs, batch, draws)
        graph.forward()
        if graph.absorb is not None:
            graph.absorb()
        self._wait()

    def record(self, recorder: Capture, progress: Progress) -> None:
        """Record a graph for each size of step. The largest goes first, so that the rest reuse its memory."""

        def capture(work: Callable[[], Any]) -> Callable[[], Any]:
            work()  # whatever an op sets up on first use must not happen within a capture
            self._wait()
            return recorder(work)

        batches = _powers_of_two(self.max_batch)[::-1]
        wanted = [(self.mixed_graphs, size) for size in self.graphed_tokens[::-1]]
        wanted += [(self.drafted_graphs, size) for size in batches[:-1] if self.drafts_in_order]
        wanted += [(self.graphs, size) for size in batches]
        for done, (graphs, size) in enumerate(wanted, 1):
            sequences = min(size, self.max_batch)
            inputs = self._inputs(sequences, size, sequences)
            inputs.send([])
            mixed, drafted = graphs is self.mixed_graphs, graphs is self.drafted_graphs
            views = inputs.padded_views() if mixed else inputs.decode_views(size, drafted)
            _, draws, forward, absorb = self._unrecorded(self.decoder, inputs, *views)
            graphs[size] = Graph(inputs, draws, capture(forward), absorb and capture(absorb))
            progress("recording graphs", done, len(wanted))
        if self.head is not None:  # last, so that they spoil no step's results
            for size in batches:
                self.head.record(size, capture)

    def _unrecorded(self, decoder: Decoder, inputs: StepInputs, batch: Batch, draws: Draws) -> Graph:
        absorb = None if self.head is None else partial(self.head.absorb, inputs, batch, draws)
        return Graph(inputs, draws, partial(self._forward, decoder, batch, draws), absorb)

    def _decode_inputs(self, rows: int) -> StepInputs:
        return self._inputs(rows, rows, rows)

    def _inputs(self, sequences: int, tokens: int, rows: int) -> StepInputs:
        return StepInputs(self.decoder.config, sequences, tokens, rows, self.width, self.cache.page_size, self.device)

    @torch.inference_mode()
    @without_autocast
    def _forward(self, decoder: Decoder, batch: Batch, draws: Draws) -> tuple[torch.Tensor, torch.Tensor]:
        caches = self.cache.layers_for(decoder.config)
        logits = decoder.logits(batch, caches) if self.head is None else self.head.logits(decoder, batch, caches)
        return sample(logits[: len(draws.positions)], *draws), logits

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def step_shapes(max_batch: int, max_tokens: int, context: int) -> Iterator[list[int]]:
    """Each sequence's token count, for steps that span the powers of two in sequences, tokens and longest run.

    Plans change only from one of `_row_counts` to the next, so these steps meet every plan.
    """
    for longest in _powers_of_two(min(max_tokens, ceil_power_of_two(context))):
        least, most = longest // 2 + 1, min(longest, context)  # the runs that round up to this one
        for sequences in sorted({min(size, max_tokens - least + 1) for size in _powers_of_two(max_batch)}):
            totals = {min(max(size, least + sequences - 1), most * sequences) for size in _row_counts(max_tokens)}
            for total in sorted(totals):
                first = min(most, total - sequences + 1)
                share, extra = divmod(total - first, max(sequences - 1, 1))
                yield [first] + [share + (index < extra) for index in range(sequences - 1)]


def _row_counts(most: int) -> list[int]:
    return [*_powers_of_two(most), *rows_between(most)]


def _powers_of_two(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]
