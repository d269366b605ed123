"""A step's indices and sampling parameters, packed so that one copy takes them to the device."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from truetile.engine.generation import Chunk, is_decode
from truetile.engine.sampling import Sampling
from truetile.engine.transfers import Marker
from truetile.models.decoder import Batch
from truetile.planning import ceil_div

# Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 16


class Draws(NamedTuple):
    """The arguments of `sample` after the logits."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    seeds: torch.Tensor
    positions: torch.Tensor


class StepInputs:
    """Room for so many sequences, tokens and rows of logits, at addresses and strides that never change."""

    def __init__(
        self, sequences: int, tokens: int, rows: int, width: int, page_size: int, device: torch.device
    ) -> None:
        self.page_size = page_size
        self._copied = Marker(device)
        layout = {
            **dict.fromkeys(("token_ids", "positions", "slots"), (torch.int32, tokens)),
            **dict.fromkeys(("key_lengths", "draw_positions"), (torch.int32, sequences)),
            "logit_rows": (torch.int32, rows),
            "query_starts": (torch.int32, sequences + 1),
            # From here on nothing changes, or is sent, until a sequence joins, leaves or gains a page.
            **dict.fromkeys(("temperature", "top_p"), (torch.float32, sequences)),
            "top_k": (torch.int32, sequences),
            "seeds": (torch.int64, sequences),
            "page_table": (torch.int32, sequences * width),
        }
        sizes = [ceil_div(dtype.itemsize * count, _ALIGNMENT) * _ALIGNMENT for dtype, count in layout.values()]
        self._staged = torch.zeros(sum(sizes), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        self._sent = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        changing = sum(sizes[: list(layout).index("temperature")])
        self._staged_head, self._sent_head = self._staged[:changing], self._sent[:changing]

        def fields(buffer: torch.Tensor) -> dict[str, torch.Tensor]:
            pieces = zip(layout.items(), buffer.split(sizes), strict=True)
            views = {name: piece.view(dtype)[:count] for (name, (dtype, count)), piece in pieces}
            return views | {"page_table": views["page_table"].view(sequences, width)}

        self._host = {name: view.numpy() for name, view in fields(self._staged).items()}
        self._device = fields(self._sent)
        self._members: list[tuple[tuple[int, ...], Sampling | None]] | None = None

    def send(self, chunks: Sequence[Chunk], drawn: torch.Tensor | None = None) -> None:
        """Start the copy of a step's inputs. `drawn` holds the last step's tokens, for the chunks that await one.

        Sequences and tokens beyond the chunks become padding, which reads and writes no page.
        """
        host, page_size = self._host, self.page_size
        self._copied.wait()  # the last copy reads the same host memory
        members = [(chunk.pages, chunk.sampling) for chunk in chunks]
        same_members = members == self._members
        if not same_members:
            self._members = None  # stays so if this call is interrupted
            self._stage_members(chunks)
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        lengths: list[int] = []
        for chunk in chunks:
            span = range(chunk.start, chunk.start + len(chunk.token_ids))
            token_ids += chunk.token_ids
            positions += span
            slots += [chunk.pages[position // page_size] * page_size + position % page_size for position in span]
            lengths.append(span.stop)
        columns = {"token_ids": token_ids, "positions": positions, "slots": slots, "key_lengths": lengths}
        if not is_decode(chunks):
            ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
            drawing = [row for row, chunk in enumerate(chunks) if chunk.sampling is not None]
            columns["query_starts"] = [0, *ends]
            host["query_starts"][len(ends) :], host["slots"][len(slots) :] = len(slots), -1
            columns["logit_rows"] = [ends[row] - 1 for row in drawing]
            for chunk, end in zip(chunks, ends, strict=True):
                stop = end - (chunk.sampling is not None)
                columns["logit_rows"] += range(stop - len(chunk.scored), stop)
            columns["draw_positions"] = [lengths[row] for row in drawing]
        for name, column in columns.items():
            host[name][: len(column)] = column
        if same_members:
            self._sent_head.copy_(self._staged_head, non_blocking=True)
        else:
            self._sent.copy_(self._staged, non_blocking=True)
            self._members = members
        self._copied.place()
        if drawn is not None:
            for place, row, count in _awaited_runs(chunks):
                self._device["token_ids"][place : place + count].copy_(drawn[row : row + count])

    def _stage_members(self, chunks: Sequence[Chunk]) -> None:
        host = self._host
        host["slots"][:], host["key_lengths"][:], host["temperature"][:], host["top_p"][:] = -1, 0, 0.0, 1.0
        for row, chunk in enumerate(chunks):
            host["page_table"][row, : len(chunk.pages)] = chunk.pages
        for row, sampling in enumerate(chunk.sampling for chunk in chunks if chunk.sampling is not None):
            host["temperature"][row], host["top_k"][row] = sampling.temperature, sampling.top_k
            host["top_p"][row], host["seeds"][row] = sampling.top_p, sampling.seed

    def decode_views(self, sequences: int) -> tuple[Batch, Draws]:
        """What was sent, for a step in which each sequence runs one token and draws the next."""
        names = ("token_ids", "positions", "slots", "page_table", "key_lengths")
        token_ids, positions, slots, page_table, lengths = (self._device[name][:sequences] for name in names)
        return Batch(token_ids, positions, slots, page_table, lengths, None, 1, None), self._draws(lengths)

    def padded_views(self) -> tuple[Batch, Draws]:
        """What was sent, for any step that fits, is no decode and scores no prompt."""
        sent = self._device
        names = ("token_ids", "positions", "slots", "page_table", "key_lengths", "query_starts")
        token_ids, positions, slots, page_table, lengths, starts = (sent[name] for name in names)
        batch = Batch(token_ids, positions, slots, page_table, lengths, starts, len(token_ids), sent["logit_rows"])
        return batch, self._draws(sent["draw_positions"])

    def views(self, chunks: Sequence[Chunk]) -> tuple[Batch, Draws]:
        """What was sent for these chunks."""
        if is_decode(chunks):
            return self.decode_views(len(chunks))
        sent, counts = self._device, [len(chunk.token_ids) for chunk in chunks]
        sequences, tokens, drawn = len(chunks), sum(counts), sum(chunk.sampling is not None for chunk in chunks)
        batch = Batch(
            token_ids=sent["token_ids"][:tokens],
            positions=sent["positions"][:tokens],
            slots=sent["slots"][:tokens],
            page_table=sent["page_table"][:sequences],
            key_lengths=sent["key_lengths"][:sequences],
            query_starts=sent["query_starts"][: sequences + 1] if tokens > sequences else None,
            max_queries=max(counts),
            logit_rows=sent["logit_rows"][: drawn + sum(len(chunk.scored) for chunk in chunks)],
        )
        return batch, self._draws(sent["draw_positions"][:drawn])

    def _draws(self, positions: torch.Tensor) -> Draws:
        temperature, top_k, top_p, seeds = (self._device[name][: len(positions)] for name in Draws._fields[:-1])
        return Draws(temperature, top_k, top_p, seeds, positions)


def _awaited_runs(chunks: Sequence[Chunk]) -> list[list[int]]:
    """(place in this step, row of the last, count) for each run of awaited tokens. Usually there is one."""
    runs: list[list[int]] = []
    place = 0
    for chunk in chunks:
        if chunk.awaits is not None:
            if runs and place - runs[-1][0] == chunk.awaits - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([place, chunk.awaits, 1])
        place += len(chunk.token_ids)
    return runs
