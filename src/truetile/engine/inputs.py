"""A step's indices and sampling parameters, packed so that one copy takes them to the device."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from truetile.engine.generation import NO_SLOT, Chunk, is_decode
from truetile.engine.sampling import Sampling
from truetile.engine.transfers import Marker
from truetile.models.config import ModelConfig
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
        self,
        config: ModelConfig,
        sequences: int,
        tokens: int,
        rows: int,
        width: int,
        page_size: int,
        device: torch.device,
    ) -> None:
        self.page_size, self._recurs, self._predicts = page_size, config.recurrence is not None, config.predicting
        self._copied = Marker(device)
        counts = (
            {"state_reads": sequences, "state_starts": sequences + 1, "state_writes": tokens} if self._recurs else {}
        )
        counts |= {"following": tokens} if self._predicts else {}
        layout = {
            **dict.fromkeys(("token_ids", "positions", "slots"), (torch.int32, tokens)),
            **dict.fromkeys(("key_lengths", "draw_positions"), (torch.int32, sequences)),
            "logit_rows": (torch.int32, rows),
            "query_starts": (torch.int32, sequences + 1),
            **{name: (torch.int32, count) for name, count in counts.items()},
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
        self._members: list[tuple[Sequence[int], Sampling | None]] | None = None

    def send(self, chunks: Sequence[Chunk], drawn: torch.Tensor | None = None) -> None:
        """Start the copy of a step's inputs. `drawn` holds the last step's tokens, for the chunks that await one.

        Sequences and tokens beyond the chunks become padding, which reads and writes no page and no state.
        """
        host, page_size = self._host, self.page_size
        self._copied.wait()  # the last copy reads the same host memory
        members = [(chunk.pages, chunk.sampling) for chunk in chunks]
        same_members = members == self._members
        if not same_members:
            staged, self._members = self._members or [], None  # stays so if this call is interrupted
            self._stage_members(chunks, [pages for pages, _ in staged])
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
        if self._recurs:
            self._stage_states(chunks)
        if self._predicts:
            columns["following"] = _following(chunks)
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

    def _stage_members(self, chunks: Sequence[Chunk], staged: Sequence[Sequence[int]]) -> None:
        """`staged` is what the first rows of the page table already hold."""
        host = self._host
        host["slots"][:], host["key_lengths"][:], host["temperature"][:], host["top_p"][:] = -1, 0, 0.0, 1.0
        for row, chunk in enumerate(chunks):
            if row >= len(staged) or chunk.pages is not staged[row]:
                host["page_table"][row, : len(chunk.pages)] = chunk.pages
        for row, sampling in enumerate(chunk.sampling for chunk in chunks if chunk.sampling is not None):
            host["temperature"][row], host["top_k"][row] = sampling.temperature, sampling.top_k
            host["top_p"][row], host["seeds"][row] = sampling.top_p, sampling.seed

    def _stage_states(self, chunks: Sequence[Chunk]) -> None:
        """A chunk and the drafts that follow it are one run of the recurrence."""
        reads, starts, writes = (self._host[f"state_{name}"] for name in ("reads", "starts", "writes"))
        reads[:], writes[:] = NO_SLOT, NO_SLOT
        run = place = 0
        for chunk in chunks:
            if not chunk.drafted:
                reads[run], starts[run], run = chunk.reads, place, run + 1
            for position, slot in chunk.writes.items():
                writes[place + position - chunk.start] = slot
            place += len(chunk.token_ids)
        starts[run:] = place

    @property
    def following(self) -> torch.Tensor:
        """For a prediction head: the token after each token, or ~row where that row's draw is."""
        return self._device["following"]

    def is_drafted(self, chunks: Sequence[Chunk]) -> bool:
        """Whether some rows of a decode go on from the recurrent state of the row before."""
        return self._recurs and any(chunk.drafted for chunk in chunks)

    def decode_views(self, sequences: int, drafted: bool = False) -> tuple[Batch, Draws]:
        """What was sent, for a step in which each chunk runs one token and draws the next."""
        names = ("token_ids", "positions", "slots", "page_table", "key_lengths")
        token_ids, positions, slots, page_table, lengths = (self._device[name][:sequences] for name in names)
        batch = self._with_states(Batch(token_ids, positions, slots, page_table, lengths, None, 1, None))
        if drafted:
            batch = replace(batch, state_starts=self._device["state_starts"][: sequences + 1])
        return batch, self._draws(lengths)

    def padded_views(self) -> tuple[Batch, Draws]:
        """What was sent, for any step that fits, is no decode and scores no prompt."""
        sent = self._device
        names = ("token_ids", "positions", "slots", "page_table", "key_lengths", "query_starts")
        token_ids, positions, slots, page_table, lengths, starts = (sent[name] for name in names)
        batch = Batch(token_ids, positions, slots, page_table, lengths, starts, len(token_ids), sent["logit_rows"])
        return self._with_states(batch), self._draws(sent["draw_positions"])

    def views(self, chunks: Sequence[Chunk]) -> tuple[Batch, Draws]:
        """What was sent for these chunks."""
        if is_decode(chunks):
            return self.decode_views(len(chunks), self.is_drafted(chunks))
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
        return self._with_states(batch), self._draws(sent["draw_positions"][:drawn])

    def _with_states(self, batch: Batch) -> Batch:
        if not self._recurs:
            return batch
        reads, writes = self._device["state_reads"], self._device["state_writes"]
        return replace(batch, state_reads=reads[: len(batch.key_lengths)], state_writes=writes[: len(batch.token_ids)])

    def _draws(self, positions: torch.Tensor) -> Draws:
        temperature, top_k, top_p, seeds = (self._device[name][: len(positions)] for name in Draws._fields[:-1])
        return Draws(temperature, top_k, top_p, seeds, positions)


def _following(chunks: Sequence[Chunk]) -> list[int]:
    following: list[int] = []
    row = 0
    for chunk in chunks:
        following += [*chunk.token_ids[1:], chunk.following if chunk.sampling is None else ~row]
        row += chunk.sampling is not None
    return following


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
