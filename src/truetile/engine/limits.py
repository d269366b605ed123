"""The sizes that a user may set, and what follows from them for a step."""

from dataclasses import dataclass

from truetile.engine.sampling import expect_integer
from truetile.errors import InputError
from truetile.planning import ceil_power_of_two

# On a slow host, launching even 2,048 tokens of an 8B model takes over twice as long as an H100 takes to run them.
_GRAPHED_TOKENS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
_SCORED_ROWS = 256  # how many prompt tokens get their log-probabilities in one step
LEAST_SLOTS = 2  # a sequence's own, and the snapshot that it starts from


@dataclass(frozen=True)
class Limits:
    max_batch: int = 64
    chunk_tokens: int = 2048
    cache_tokens: int | None = None
    prefix_cache: bool = True
    draft_tokens: int = 0  # 0 without drafts
    state_slots: int | None = None

    def __post_init__(self) -> None:
        expect_integer("max_batch", self.max_batch, 1, 4096)
        expect_integer("chunk_tokens", self.chunk_tokens, 1, 65536)
        if self.cache_tokens is not None:
            expect_integer("cache_tokens", self.cache_tokens, 1, 2**30)
        if self.state_slots is not None:
            expect_integer("state_slots", self.state_slots, LEAST_SLOTS, 2**20)
        if not isinstance(self.prefix_cache, bool):
            raise InputError(f"prefix_cache must be True or False, and is {self.prefix_cache!r}")

    @property
    def step_chunks(self) -> int:
        """The most chunks in a step. Each drafted token is one."""
        return ceil_power_of_two(min(max(self.max_batch, 1 + self.draft_tokens), self.chunk_tokens))

    @property
    def useful_slots(self) -> int:
        """A state for each row of a decode, and snapshots of a prompt and of a reply for each sequence and one more."""
        rows = self.step_chunks if self.draft_tokens else self.max_batch
        return max(rows + self.prefix_cache * 2 * (self.max_batch + 1), LEAST_SLOTS)

    @property
    def graphed_tokens(self) -> list[int]:
        """The sizes that a short step with a prompt in it is padded to, so that it can replay a graph."""
        return [size for size in _GRAPHED_TOKENS if size <= ceil_power_of_two(self.chunk_tokens)]

    @property
    def step_rows(self) -> int:
        """The most rows of logits in a step."""
        return max(self.step_chunks, ceil_power_of_two(min(self.chunk_tokens, _SCORED_ROWS)))
