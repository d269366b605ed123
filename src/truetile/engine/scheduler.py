"""Which tokens of which sequences run in each step. It touches no tensor."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from truetile.engine.drafts import Drafter, Drafting
from truetile.engine.flight import Outcome
from truetile.engine.generation import NO_SLOT, Chunk, Generation, is_decode
from truetile.engine.limits import Limits
from truetile.engine.pages import PagedCache
from truetile.engine.states import States
from truetile.planning import ceil_div


@dataclass(frozen=True)
class Counters:
    """The first six hold now, and the rest are totals."""

    running: int
    waiting: int
    pages: int
    free_pages: int  # with those that idle in the prefix cache
    state_slots: int = 0
    free_state_slots: int = 0  # with those that keep snapshots
    steps: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Step(NamedTuple):
    parts: dict[Generation, list[Chunk]]  # a sequence's own chunk, then one for each drafted token
    chunks: list[Chunk]

    @property
    def is_predictable(self) -> bool:
        """Whether the next step can be planned without this one's tokens."""
        return len(self.chunks) == len(self.parts) and all(chunk.history is None for chunk in self.chunks)


class Scheduler:
    """First come, first served. When pages run out, the youngest generation gives up its own and starts again later.

    Steps run in the order that they are planned, so a page may change hands while the last step still uses it.
    """

    def __init__(self, cache: PagedCache, limits: Limits, drafter: Drafter | None = None) -> None:
        self.cache, self.limits = cache, limits
        self.drafting = None if drafter is None else Drafting(drafter, limits.draft_tokens)
        self.states = States(cache.states, cache.page_size, limits.prefix_cache) if cache.states.slots else None
        self.waiting: OrderedDict[Generation, None] = OrderedDict()
        self.running: list[Generation] = []
        self._ended: deque[Generation] = deque()  # since the last sweep
        self._short: Generation | None = None  # it found too few pages, and none has been given back since
        self._totals: Counter[str] = Counter()

    def counters(self) -> Counters:
        cache, slots = self.cache, self.cache.states
        now = (len(self.running), len(self.waiting), cache.pages, cache.free, slots.slots, slots.free)
        return Counters(*now, **self._totals)

    def add(self, generations: Iterable[Generation]) -> None:
        for generation in generations:
            self._totals["prompt_tokens"] += generation.prompt_length
            if generation.finish_reason is None:
                self.waiting[generation] = None

    def cancel(self, generation: Generation) -> None:
        """End it, and leave its pages to the next sweep. Any thread may call this, even during a step."""
        if generation.finish_reason is None:
            generation.finish_reason = "cancelled"
            self._ended.append(generation)

    def next_step(self) -> Step:
        """A chunk for each of the first running generations. Prompts end in order, so decodes come first."""
        self.sweep()
        parts: dict[Generation, list[Chunk]] = {}
        room, rows, preemptions = self.limits.chunk_tokens, self.limits.step_rows, self._totals["preemptions"]
        for index in count():
            if index >= len(self.running) and (self._totals["preemptions"] > preemptions or not self._admit()):
                break
            generation = self.running[index]
            if generation.cached < generation.goal and self._make_room(generation):
                parts[generation] = [chunk := self._next_chunk(generation, room, rows)]
                room, rows = room - len(chunk.token_ids), rows - len(chunk.scored) - (chunk.sampling is not None)
                if room == 0 or rows == 0:
                    break
        self._draft(parts, min(room, self.limits.step_chunks - len(parts)))
        if self.states is not None:
            self.states.close_step()
        row = 0
        for generation, chunks in parts.items():
            if chunks[0].sampling is not None:
                generation.ahead, generation.row, row = generation.ahead + 1, row, row + len(chunks)
        return Step(parts, [chunk for chunks in parts.values() for chunk in chunks])

    def settle(self, step: Step, outcome: Outcome) -> None:
        """Record a step that has run."""
        row, scored_rows, drafts = 0, count(len(outcome.tokens)), {}
        for generation, (chunk, *drafted) in step.parts.items():
            generation.prompt_logprobs += [outcome.logprobs[next(scored_rows)] for _ in chunk.scored]
            if chunk.sampling is not None:
                generation.ahead -= 1
                if generation.finish_reason is None:
                    accepted = self._accept(generation, drafted, outcome, row)
                    if drafted:
                        drafts[generation] = len(drafted), accepted
                row += 1 + len(drafted)
            elif generation.limit == generation.prompt_length == len(generation.prompt_logprobs) + 1:
                generation.finish_reason = generation.finish_reason or "length"
        if drafts and self.drafting is not None:
            self.drafting.learn(drafts, len(step.parts))
        self._totals["steps"] += 1
        self._ended.extend([generation for generation in step.parts if generation.finish_reason])
        self.sweep()

    def sweep(self) -> None:
        """Let go of every generation that has ended."""
        while self._ended:
            self.remove(self._ended.popleft())

    def remove(self, generation: Generation) -> None:
        """Let go of a generation, whether it runs, waits or does neither."""
        self.waiting.pop(generation, None)
        if generation in self.running:
            self._publish(generation)
            self._release(generation)

    def preempt(self, generation: Generation) -> None:
        """Take a running generation's pages, and put it first in line."""
        self.waiting[generation] = None  # first, so that `restart` finds it at any moment
        self.waiting.move_to_end(generation, last=False)
        self._release(generation)
        self._totals["preemptions"] += 1

    def rewind(self, generation: Generation, length: int) -> None:
        """Have it go on from its first `length` tokens, as later ones have changed. It need not have been added."""
        whole = length // self.cache.page_size
        generation.forget_keys(whole)
        if generation not in self.running:
            self.waiting[generation] = None
        elif self.states is not None and length < generation.cached:  # a state cannot go back, except to a snapshot
            self.preempt(generation)
        elif whole < generation.published:  # such pages are never written again
            self.cache.give_back(generation.pages[whole:])
            generation.pages, generation.published, self._short = generation.pages[:whole], whole, None
            generation.cached = whole * self.cache.page_size
        else:
            generation.cached = min(generation.cached, length)

    def restart(self) -> None:
        """After a step has failed, go on from the tokens that reached the host, with an empty cache."""
        known = dict.fromkeys([*self.running, *self.waiting])
        for generation in known:
            generation.recover()
        self.waiting = OrderedDict.fromkeys(generation for generation in known if generation.finish_reason is None)
        self.running, self._short = [], None
        self.cache.clear()
        if self.states is not None:
            self.states.forget()

    def _release(self, generation: Generation) -> None:
        self.running.remove(generation)
        self._short = None
        self.cache.give_back(generation.pages)
        if self.states is not None:
            self.states.release(generation)
        generation.pages, generation.cached, generation.published = (), 0, 0

    def _admit(self) -> bool:
        """Start the first in line, if there are pages for its tokens and one more for each that runs, and a slot."""
        generation, size = next(iter(self.waiting), None), self.cache.page_size
        if generation is None or generation.ahead or len(self.running) >= self.limits.max_batch:
            return False
        if generation is self._short or (self.states is not None and self.cache.states.free == 0):
            return False  # without matching a long prompt's pages in every step that it waits
        # A token whose logits are wanted has to run.
        reusable = generation.scored if generation.is_scoring else generation.length - 1
        full = reusable // size if self.limits.prefix_cache else 0
        matched = self.cache.share(generation.page_key(page, size) for page in range(full))
        shared = matched if self.states is None else matched[: self.states.resumable(generation, len(matched))]
        self.cache.give_back(matched[len(shared) :])
        fits = ceil_div(generation.goal, size) - len(shared) + len(self.running) <= self.cache.free
        if not (fits and (self.states is None or self.states.admit(generation, len(shared), len(matched)))):
            self.cache.give_back(shared)
            self._short = generation if self.running and not fits else None
            return False
        self.running.append(generation)
        del self.waiting[generation]
        generation.add_pages(shared)
        generation.cached, generation.published = len(shared) * size, len(shared)
        if generation.reused is None:
            generation.reused = generation.cached
            self._totals["prefix_hit_tokens"] += generation.cached
        return True

    def _make_room(self, generation: Generation) -> bool:
        """Find pages for all of its tokens, at the cost of younger generations or at last of itself."""
        while not self._extend(generation, generation.goal):
            self.preempt(youngest := self.running[-1])
            if youngest is generation:
                return False
        return True

    def _extend(self, generation: Generation, tokens: int) -> bool:
        if (missing := tokens - len(generation.pages) * self.cache.page_size) > 0:
            if (pages := self.cache.take(missing)) is None:
                return False
            generation.add_pages(pages)
        return True

    def _next_chunk(self, generation: Generation, room: int, rows: int) -> Chunk:
        start, scored = generation.cached, []
        end = min(generation.goal, start + room)
        if generation.is_scoring:
            end = min(end, generation.scored + rows)
            scored = generation.token_ids[generation.scored + 1 : end + 1]
        generation.cached, generation.scored = end, generation.scored + len(scored)
        self._publish(generation)
        draws = end == generation.length
        reads, writes = (NO_SLOT, {}) if self.states is None else self.states.advance(generation, start, end)
        return Chunk(
            token_ids=[0] if generation.ahead else generation.token_ids[start:end],
            start=start,
            pages=generation.pages,
            sampling=generation.sampling if draws else None,
            awaits=generation.row if generation.ahead else None,
            history=generation.history() if draws else None,
            logprobs=generation.wants_logprobs,
            scored=scored,
            prompt_logprobs=generation.wants_prompt_logprobs,
            following=0 if draws else generation.token_ids[end],
            reads=reads,
            writes=writes,
        )

    def _draft(self, parts: dict[Generation, list[Chunk]], room: int) -> None:
        """Fill a decode step's spare rows with drafts, as far as there are free pages and state slots."""
        if self.drafting is None or not parts or not is_decode([chunks[0] for chunks in parts.values()]):
            return
        for generation, draft in self.drafting.propose(list(parts), room).items():
            chunks = parts[generation]
            for index, token in enumerate(draft, 1):
                position = chunks[0].start + index
                if not self._extend(generation, position + 1):
                    break
                if (slot := NO_SLOT if self.states is None else self.states.draft(generation)) is None:
                    break
                own = (generation.pages, generation.sampling)
                chunk = Chunk([token], position, *own, drafted=True, writes={position: slot})
                chunks.append(chunk._replace(history=generation.history(draft[:index]), logprobs=chunks[0].logprobs))

    def _accept(self, generation: Generation, drafted: list[Chunk], outcome: Outcome, first: int) -> int:
        """Keep a generation's draws up to the first that its draft did not foresee. Returns how many it did."""
        for accepted in range(len(drafted) + 1):
            token = outcome.tokens[row := first + accepted]
            generation.accept(token, outcome.logprobs.get(row), outcome.probes.get(row))
            if generation.finish_reason or accepted == len(drafted) or drafted[accepted].token_ids != [token]:
                break
        self._totals["generated_tokens"] += 1 + accepted
        if drafted:
            self._totals.update(drafted_tokens=len(drafted), accepted_tokens=accepted)
            if generation.pages:  # or it was preempted while the step ran
                generation.cached += accepted
                if self.states is not None:
                    self.states.roll_back(generation, accepted)
        return accepted

    def _publish(self, generation: Generation) -> None:
        """Offer its full pages. A later chunk of the same step may read them, as keys are written before attention."""
        full = min(generation.cached, len(generation.token_ids)) // self.cache.page_size
        if self.limits.prefix_cache and full > generation.published:
            for index in range(generation.published, full):
                self.cache.publish(generation.pages[index], generation.page_key(index, self.cache.page_size))
            generation.published = full
