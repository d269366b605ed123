"""Drafts from a checkpoint's own multi-token-prediction head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from truetile.engine.drafts import ROW_COST
from truetile.engine.generation import Chunk, Generation
from truetile.engine.graphs import Capture
from truetile.engine.inputs import Draws, StepInputs
from truetile.engine.pages import PagedCache
from truetile.engine.transfers import Marker, upload
from truetile.models.decoder import Batch, Decoder, LayerCache
from truetile.ops.sample.api import sample
from truetile.planning import ceil_power_of_two
from truetile.runtime.autocast import without_autocast

_GUESS_COST = 0.15  # of one layer and the vocabulary's matrix, as a share of a step


class DraftHead:
    """From the model's output at a position and the next token, the head predicts the token after that.

    It is an attention layer, so it follows every step to fill its own layer of the same pages. A draft starts from its
    output at the last token that was kept, feeds on itself, and draws with the sequence's own seed and positions.
    """

    cost = ROW_COST + _GUESS_COST

    def __init__(
        self, decoder: Decoder, cache: PagedCache, rows: int, tokens: int, make_inputs: Callable[[int], StepInputs]
    ) -> None:
        self._decoder, self._cache, self._make_inputs = decoder, cache, make_inputs
        like = torch.empty(0, dtype=decoder.weights.embedding.dtype, device=decoder.angles.device)
        hidden = decoder.config.hidden
        self._outputs = like.new_zeros(tokens, hidden)  # the model's, for each token of the last step
        self._drawn = like.new_zeros(rows, dtype=torch.int32)
        self._followed = like.new_zeros(rows, hidden)  # the head's, for each draw of the last step
        self._chains = like.new_zeros(rows, hidden)  # the head's, for each sequence that is being drafted
        self._rows: dict[tuple[int, int], int] = {}  # of `_followed`, by the page and the position of the token
        self._inputs = make_inputs(rows)
        self._graphs: dict[int, tuple[StepInputs, Callable[[], torch.Tensor]]] = {}
        self.done = Marker(like.device)

    def logits(self, decoder: Decoder, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """As `Decoder.logits`, keeping the output of every token."""
        outputs = decoder.hidden(replace(batch, logit_rows=None), caches)
        self._outputs[: len(outputs)] = outputs
        return decoder.project(outputs if batch.logit_rows is None else outputs.index_select(0, batch.logit_rows))

    def follow(self, chunks: Sequence[Chunk], drawn: torch.Tensor, work: Callable[[], None]) -> None:
        """After a step and its edits have been launched. `work` is `absorb` on that step's inputs, or its graph."""
        self._drawn[: len(drawn)] = drawn
        work()
        self.done.place()
        drawing = (chunk for chunk in chunks if chunk.sampling is not None)
        ends = ((chunk.pages, chunk.start + len(chunk.token_ids) - 1) for chunk in drawing)
        self._rows = {self._place(*end): row for row, end in enumerate(ends)}

    @torch.inference_mode()
    @without_autocast
    def absorb(self, inputs: StepInputs, batch: Batch, draws: Draws) -> None:
        tokens, count = len(batch.token_ids), len(draws.positions)
        following = inputs.following[:tokens]
        following = torch.where(following < 0, self._drawn.index_select(0, (~following).clamp_(min=0)), following)
        rows = None if batch.logit_rows is None else batch.logit_rows[:count]
        batch = replace(batch, token_ids=following, logit_rows=rows)
        self._followed[:count] = self._decoder.predict(batch, self._outputs[:tokens], self._cache.paged[-1])

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        """A draft ends with its sequence's pages, and a sequence that the last step did not draw for gets none."""
        rows, counts = {}, {}
        for each, count in wanted.items():
            if each.length > 1 and (row := self._rows.get(self._place(each.pages, each.length - 2))) is not None:
                rows[each] = row
                counts[each] = min(count - each.ahead, len(each.pages) * self._cache.page_size - each.length + 1)
        if not rows:
            return {}
        longest_first = sorted(rows, key=counts.__getitem__, reverse=True)
        self.done.precede()
        starts = upload([rows[each] for each in longest_first], torch.int64, self._chains.device)
        self._chains[: len(starts)] = self._followed.index_select(0, starts)
        guesses = self._drawn.new_zeros(len(starts), max(counts.values()))
        for step in range(guesses.shape[1]):
            going = (each for each in longest_first if counts[each] > step)
            chunks = [Chunk([0], each.length - 1 + step, each.pages, each.sampling) for each in going]
            guesses[: len(chunks), step] = self.guess(chunks)[: len(chunks)]
        # The head has seen a token that is still awaited, and the host has not.
        listed = zip(longest_first, guesses.tolist(), strict=True)
        return {each: [0] * each.ahead + tokens[: counts[each]] for each, tokens in listed}

    def guess(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """Draw the token after each chunk's position, and move the first chains on by it."""
        inputs, replay = self._graphs.get(ceil_power_of_two(len(chunks)), (self._inputs, None))
        inputs.send(chunks)
        return self._guess(*inputs.decode_views(len(chunks))) if replay is None else replay()

    def record(self, size: int, capture: Capture) -> None:
        inputs = self._make_inputs(size)
        inputs.send([])
        self._graphs[size] = inputs, capture(partial(self._guess, *inputs.decode_views(size)))

    @torch.inference_mode()
    @without_autocast
    def _guess(self, batch: Batch, draws: Draws) -> torch.Tensor:
        chains = self._chains[: len(batch.token_ids)]
        tokens = sample(self._decoder.project(chains), *draws)
        chains.copy_(self._decoder.predict(replace(batch, token_ids=tokens), chains, self._cache.paged[-1]))
        return tokens

    def _place(self, pages: Sequence[int], position: int) -> tuple[int, int]:
        return pages[position // self._cache.page_size], position
