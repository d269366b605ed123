"""Which state slots each step of a hybrid model reads and writes, and when one is kept as a snapshot."""

from dataclasses import dataclass, field

from truetile.engine.generation import NO_SLOT, Generation
from truetile.engine.pages import StateSlots


@dataclass
class _Holding:
    own: int  # gets the state after each chunk
    source: int  # what the next chunk starts from: `own`, a snapshot that is held until then, or no slot
    lasting: set[int]  # the lengths at which other prompts are likely to part from this one
    passing: bytes = b""  # the key of its newest snapshot at any other length
    drafts: list[int] = field(default_factory=list)  # the state after each drafted token


class States:
    """A running generation holds one slot, and one more for each drafted token. The others keep snapshots.

    A snapshot is the state at the end of a page, under that page's key. A slot that one sequence writes in a step may
    be touched by no other, so the step holds its snapshots until it is planned whole, and nobody reads a new one.
    """

    def __init__(self, slots: StateSlots, page_size: int, takes_snapshots: bool) -> None:
        self.slots, self.page_size, self.takes_snapshots = slots, page_size, takes_snapshots
        self.forget()

    def forget(self) -> None:
        """For when the cache is cleared."""
        self._holdings: dict[Generation, _Holding] = {}
        self._in_step: list[int] = []
        self._unwritten: set[int] = set()

    def resumable(self, generation: Generation, pages: int) -> int:
        """How many of its first `pages` lie before the last snapshot among them."""
        counts = range(pages, 0, -1)
        return next((count for count in counts if self._key(generation, count * self.page_size) in self.slots), 0)

    def admit(self, generation: Generation, resumed: int, matched: int) -> bool:
        """Start it after `resumed` of the `matched` pages that are cached, unless it has to wait."""
        snapshot = self.slots.share([self._key(generation, resumed * self.page_size)] if resumed else [])
        if self._unwritten.intersection(snapshot) or (own := self.slots.take()) is None:
            self.slots.give_back(snapshot)
            return False
        lasting = {matched * self.page_size, self._page_start(generation.length - 1)}
        self._holdings[generation] = _Holding(own, snapshot[0] if snapshot else NO_SLOT, lasting)
        return True

    def slot_of(self, generation: Generation) -> int:
        return self._holdings[generation].own

    def release(self, generation: Generation) -> None:
        holding = self._holdings.pop(generation)
        self.slots.give_back((*{holding.own, holding.source} - {NO_SLOT}, *holding.drafts))

    def advance(self, generation: Generation, start: int, end: int) -> tuple[int, dict[int, int]]:
        """The slot that its tokens from `start` to `end` read, and the slots that they write, by position.

        The state at `end` becomes a snapshot only with the next chunk, since its last token may not be known yet.
        """
        holding, writes = self._holdings[generation], {}
        source = holding.source
        if source not in (holding.own, NO_SLOT):
            self._in_step.append(source)
        earliest = start if source == holding.own else start + 1
        for length in sorted({*holding.lasting, self._page_start(end - 1)}):
            if earliest <= length < end and self._lacks(generation, length) and (slot := self.slots.take()) is not None:
                if length == start:
                    slot, holding.own = holding.own, slot
                else:
                    writes[length - 1] = slot
                    self._unwritten.add(slot)
                self._publish(generation, length, slot)
                self._in_step.append(slot)
        holding.source = writes[end - 1] = holding.own
        return source, writes

    def draft(self, generation: Generation) -> int | None:
        """A slot for the state after one more drafted token, if any is free."""
        if (slot := self.slots.take()) is not None:
            self._holdings[generation].drafts.append(slot)
        return slot

    def close_step(self) -> None:
        self.slots.give_back(tuple(reversed(self._in_step)))
        self._in_step, self._unwritten = [], set()

    def roll_back(self, generation: Generation, accepted: int) -> None:
        """Go on from the state after the last accepted draft. `generation.cached` already counts those."""
        holding = self._holdings[generation]
        slots, holding.drafts = [holding.own, *holding.drafts], []
        for length, slot in enumerate(slots[:accepted], generation.cached - accepted):
            if length % self.page_size == 0 and self._lacks(generation, length):
                self._publish(generation, length, slot)
        holding.source = holding.own = slots.pop(accepted)
        self.slots.give_back(tuple(slots))

    def _lacks(self, generation: Generation, length: int) -> bool:
        return self.takes_snapshots and self._key(generation, length) not in self.slots

    def _publish(self, generation: Generation, length: int, slot: int) -> None:
        holding, key = self._holdings[generation], self._key(generation, length)
        self.slots.publish(slot, key)
        if length not in holding.lasting:  # or one long reply would push out every other snapshot
            self.slots.demote(holding.passing)
            holding.passing = key

    def _key(self, generation: Generation, length: int) -> bytes:
        return generation.page_key(length // self.page_size - 1, self.page_size)

    def _page_start(self, position: int) -> int:
        return position - position % self.page_size
