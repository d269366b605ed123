"""Runs steps on the device: decodes by replaying a graph, and everything else launch by launch."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from truetile.checkpoints.source import Progress
from truetile.engine.inputs import Draws, StepInputs, is_decode
from truetile.engine.pages import PagedCache
from truetile.engine.sampling import Sampling
from truetile.engine.scheduler import Chunk
from truetile.models.decoder import Batch, Decoder
from truetile.ops.sample.api import sample
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.autocast import without_autocast

Work = Callable[[], tuple[torch.Tensor, torch.Tensor]]


class Outcome(NamedTuple):
    """A token for each chunk that asked for one, in order, and the logits behind them."""

    tokens: list[int]
    logits: torch.Tensor  # may end in padding rows, and lasts only until the next step


class Runner:
    def __init__(self, decoder: Decoder, cache: PagedCache, context: int, max_batch: int, chunk_tokens: int) -> None:
        self.decoder, self.cache, self.context, self.device = decoder, cache, context, decoder.angles.device
        self.max_batch = ceil_power_of_two(min(max_batch, chunk_tokens))
        self.max_tokens = ceil_power_of_two(chunk_tokens)
        self.width = ceil_div(context, cache.page_size)
        self.inputs = StepInputs(self.max_batch, self.max_tokens, self.width, cache.page_size, self.device)
        self.graphs: dict[int, tuple[StepInputs, Work]] = {}  # by batch size

    def run(self, chunks: Sequence[Chunk]) -> Outcome:
        """Run one step, and wait for it."""
        graph = self.graphs.get(ceil_power_of_two(len(chunks)))
        if graph is None or not is_decode(chunks):
            return self.run_eagerly(chunks)
        inputs, replay = graph
        inputs.send(chunks)
        tokens, logits = replay()
        return Outcome(tokens.tolist()[: len(chunks)], logits)

    def run_eagerly(self, chunks: Sequence[Chunk]) -> Outcome:
        self.inputs.send(chunks)
        tokens, logits = self._forward(self.decoder, *self.inputs.views(chunks))
        self._wait()  # reading no tokens would not
        return Outcome(tokens.tolist(), logits)

    def compile(self, progress: Progress) -> None:
        """Compile every kernel that a step can launch, and load each onto the GPU. The cache must not be in use."""
        from truetile.runtime.compiling import compiling_ahead

        with compiling_ahead(partial(progress, "compiling kernels")):
            self.rehearse()
        self.rehearse()

    def rehearse(self) -> None:
        """Run a step of every shape that could have a plan of its own, on page 0."""
        decoder, sampling = self.decoder.abridged(), Sampling()
        pages = (0,) * self.width
        for counts in step_shapes(self.max_batch, self.max_tokens, self.context):
            chunks = [Chunk([0] * count, 0, pages, sampling) for count in counts]
            self.inputs.send(chunks)
            self._forward(decoder, *self.inputs.views(chunks))
            self._wait()

    def record(self, recorder: Callable[[Work], Work], progress: Progress) -> None:
        """Record a decode step for each batch size. The largest goes first, so that the rest reuse its memory."""
        sizes = _powers_of_two(self.max_batch)[::-1]
        for done, size in enumerate(sizes, 1):
            inputs = StepInputs(size, size, self.width, self.cache.page_size, self.device)
            inputs.send([])
            work = partial(self._forward, self.decoder, *inputs.decode_views(size))
            work()  # whatever an op sets up on first use must not happen within a capture
            self._wait()
            self.graphs[size] = inputs, recorder(work)
            progress("recording graphs", done, len(sizes))

    @torch.inference_mode()
    @without_autocast
    def _forward(self, decoder: Decoder, batch: Batch, draws: Draws) -> tuple[torch.Tensor, torch.Tensor]:
        logits = decoder.logits(batch, self.cache.layers[: decoder.config.layers])
        return sample(logits, *draws), logits

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def step_shapes(max_batch: int, max_tokens: int, context: int) -> Iterator[list[int]]:
    """Each sequence's token count, for steps that span the powers of two in sequences, tokens and longest run.

    Plans change only from one power of two to the next, so these steps meet every plan.
    """
    for longest in _powers_of_two(min(max_tokens, ceil_power_of_two(context))):
        least, most = longest // 2 + 1, min(longest, context)  # the runs that round up to this one
        for sequences in sorted({min(size, max_tokens - least + 1) for size in _powers_of_two(max_batch)}):
            totals = {min(max(size, least + sequences - 1), most * sequences) for size in _powers_of_two(max_tokens)}
            for total in sorted(totals):
                first = min(most, total - sequences + 1)
                share, extra = divmod(total - first, max(sequences - 1, 1))
                yield [first] + [share + (index < extra) for index in range(sequences - 1)]


def _powers_of_two(most: int) -> list[int]:
    return [1 << exponent for exponent in range(most.bit_length())]
