"""A step that the device may still be running: what follows its logits there, and its results' way to the host.

Edits and log-probabilities are launched after the model's own work, so a step that has none pays nothing for them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from truetile.engine.generation import Chunk, Logprob
from truetile.engine.inputs import Draws
from truetile.engine.sampling import Sampling
from truetile.engine.tally import History
from truetile.engine.transfers import Marker, download, upload
from truetile.ops.sample import edits
from truetile.ops.sample.api import sample
from truetile.ops.sample.logprobs import logprobs

# Turns each row of logits into an integer, on the device.
Probe = Callable[[torch.Tensor], torch.Tensor]


class Outcome(NamedTuple):
    """A step's rows are its draws, in order, and then its scored prompt tokens."""

    tokens: list[int]  # one a draw
    logits: torch.Tensor  # may end in padding rows, and lasts only until the next step
    logprobs: dict[int, Logprob]  # by row
    probes: dict[int, int]


class Flight:
    def __init__(
        self, chunks: Sequence[Chunk], tokens: torch.Tensor, logits: torch.Tensor, draws: Draws, probe: Probe | None
    ) -> None:
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        self._tokens, self._logits, self._count = tokens, logits, len(drawing)
        _redraw(drawing, tokens, logits, draws)
        scored = [(token, chunk.prompt_logprobs or 0) for chunk in chunks for token in chunk.scored]
        self._tops = {row: chunk.logprobs for row, chunk in enumerate(drawing) if chunk.logprobs is not None}
        self._tops |= {row: top for row, (_, top) in enumerate(scored, self._count)}
        self._scores = self._score([token for token, _ in scored]) if self._tops else ()
        self._probes = None if probe is None else download(probe(logits[: self._count]))
        self._drawn = download(tokens)
        self._done = Marker(logits.device)
        self._done.place()

    def tokens_on_device(self) -> torch.Tensor:
        self._done.precede()
        return self._tokens

    def land(self) -> Outcome:
        """Wait for the step."""
        self._done.wait()
        found = {}
        for (row, top), ids, values in zip(self._tops.items(), *(part.tolist() for part in self._scores), strict=True):
            found[row] = Logprob(ids[0], values[0], tuple(zip(ids[1 : 1 + top], values[1 : 1 + top], strict=True)))
        probes = {} if self._probes is None else dict(enumerate(self._probes.tolist()))
        return Outcome(self._drawn.tolist()[: self._count], self._logits, found, probes)

    @torch.inference_mode()
    def _score(self, given: list[int]) -> tuple[torch.Tensor, ...]:
        logits, tokens = self._logits, self._tokens[: self._count]
        if given:
            tokens = torch.cat([tokens, upload(given, torch.int32, logits.device)])
        rows, top = upload(list(self._tops), torch.int64, logits.device), min(max(self._tops.values()), logits.shape[1])
        return tuple(map(download, logprobs(logits.index_select(0, rows), tokens.index_select(0, rows), top)))


def _redraw(drawing: Sequence[Chunk], tokens: torch.Tensor, logits: torch.Tensor, draws: Draws) -> None:
    """Draw again, from an edited copy of their logits, the rows that have penalties, a bias or min-p."""
    chosen = {
        row: (chunk.sampling, chunk.history)
        for row, chunk in enumerate(drawing)
        if chunk.sampling is not None and chunk.sampling.edits_logits
    }
    if not chosen:
        return
    device, vocabulary = logits.device, logits.shape[1]
    with torch.inference_mode():
        rows = upload(list(chosen), torch.int64, device)
        edited = logits.index_select(0, rows)
        for listing, edit in ((_repeats, edits.penalise), (_counts, edits.shift), (_biases, edits.shift)):
            places, values = _flattened([listing(*each) for each in chosen.values()], vocabulary)
            if len(places):
                edit(edited, upload(places, torch.int64, device), upload(values, torch.float32, device))
        gaps = [_gap(sampling) for sampling, _ in chosen.values()]
        if min(gaps) < math.inf:
            edits.keep_within(edited, upload(gaps, torch.float32, device))
        tokens.index_copy_(0, rows, sample(edited, *(setting.index_select(0, rows) for setting in draws)))


def _flattened(rows: Sequence[tuple[Any, Any]], vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Flat places in the logits and a value for each, from each row's token ids and their values, or one for all."""
    total, start = sum(len(ids) for ids, _ in rows), 0
    places, values = np.empty(total, np.int64), np.empty(total, np.float32)
    for row, (ids, own) in enumerate(rows):
        span, start = slice(start, start + len(ids)), start + len(ids)
        places[span], values[span] = ids, own
        places[span] += row * vocabulary
    return places, values


def _repeats(sampling: Sampling, history: History | None) -> tuple[Any, Any]:
    if history is None or sampling.repetition_penalty == 1:
        return (), ()
    return np.concatenate([history.in_prompt, history.in_reply]), float(sampling.repetition_penalty)


def _counts(sampling: Sampling, history: History | None) -> tuple[Any, Any]:
    if history is None or sampling.presence_penalty == sampling.frequency_penalty == 0:
        return (), ()
    return history.in_reply, -(float(sampling.presence_penalty) + float(sampling.frequency_penalty) * history.counts)


def _biases(sampling: Sampling, history: History | None) -> tuple[Any, Any]:
    return list(sampling.logit_bias), list(sampling.logit_bias.values())


def _gap(sampling: Sampling) -> float:
    """How far below the greatest logit a token has min-p of its probability."""
    return -float(sampling.temperature) * math.log(sampling.min_p) if sampling.min_p > 0 else math.inf
