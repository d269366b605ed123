"""What attention's planners are asked, and what they answer."""

import math
from dataclasses import dataclass
from enum import StrEnum

from truetile.numerics import AttentionNumerics
from truetile.planning import Plan, ceil_div, ceil_power_of_two

COPY_COLUMNS = 64  # one 128-byte swizzled copy is this many 16-bit elements wide
SPLIT_KEYS_A_QUERY = 16  # the work list splits no sequence with fewer


class Pipeline(StrEnum):
    """How keys and values reach the matrix unit, from the most specialised to the most general."""

    SCHEDULED = "scheduled"  # Gluon on Hopper: persistent, with loading, scoring and weighing overlapped
    DESCRIPTORS = "descriptors"  # the portable kernel, with TMA or TDM loads
    POINTERS = "pointers"  # the portable kernel, with plain loads


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a kernel is specialised on, apart from its plan."""

    numerics: AttentionNumerics
    head_size: int
    value_size: int
    element_bytes: int = 2
    listed: bool = False  # lengths live on the device, so programs read a work list
    ragged_queries: bool = False
    ragged_keys: bool = False
    paged: bool = False
    page_size: int = 0  # 0 when each sequence has a single page, of any size
    shifted: bool = False  # a paged sequence may start anywhere in its pages
    left: bool = False
    right: bool = False
    top_left: bool = False
    extras: tuple[str, ...] = ()  # the options that need each logit worked out in full, such as "soft_cap"
    far: bool = False  # the keys of one tile or page lie more than 32 bits of offset apart
    aligned: bool = True  # rows of Q, K, V and the output are contiguous and start on 16-byte bounds

    @property
    def head_width(self) -> int:
        return max(ceil_power_of_two(self.head_size), 16)

    @property
    def value_width(self) -> int:
        return max(ceil_power_of_two(self.value_size), 16)

    @property
    def segmented(self) -> bool:
        return bool(self.numerics.zones)

    @property
    def explicit(self) -> bool:
        return bool(self.extras)

    @property
    def soft_cap(self) -> bool:
        return "soft_cap" in self.extras

    @property
    def copied_head(self) -> int:
        """The columns of Q and K that the scheduled kernel holds. Those past the head are zeros."""
        return ceil_div(self.head_size, COPY_COLUMNS) * COPY_COLUMNS

    @property
    def copied_value(self) -> int:
        return max(self.value_width, COPY_COLUMNS)

    @property
    def copied_keys(self) -> int:
        """The longest run of a tile's keys that is sure to lie within one page."""
        return math.gcd(self.page_size, self.numerics.key_tile)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Bounds and hints that the host knows."""

    traits: Traits
    sequences: int
    kv_heads: int
    group: int  # query heads for each KV head
    queries: int  # of the longest sequence; a hint where lengths are on the device
    keys: int  # a bound
    head_major: bool = False

    @property
    def never_splits(self) -> bool:
        """Whether it is a lone prompt that the work list would leave whole. One key stands for a table of any width.

        Wider heads are left out, since Hopper's kernel would spill without its split.
        """
        lone = self.sequences == 1 and not self.traits.ragged_queries and self.traits.copied_value <= 128
        return lone and 1 < self.keys < SPLIT_KEYS_A_QUERY * self.queries


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Plan):
    pipeline: Pipeline
    rows: int  # of a query tile: tokens x packed heads
    pack: int  # query heads of one KV head that share a tile
    split: bool = False  # the work list may run a long sequence's segments side by side
    page_aligned: bool = False  # a key tile lies within one page, which is looked up once
    stream_hint: str = ""
    chiplets: int = 1  # above 1, each chiplet gets one contiguous range of the grid

    @property
    def tokens(self) -> int:
        return self.rows // self.pack

    @property
    def cache_modifier(self) -> str:
        return self.stream_hint if self.stream_hint.startswith(".") else ""

    @property
    def eviction_policy(self) -> str:
        return "" if self.stream_hint.startswith(".") else self.stream_hint


def head_blocks(problem: Problem, plan: AttentionPlan) -> int:
    """How many tiles one run of tokens needs to cover every head."""
    return problem.kv_heads * ceil_div(problem.group, plan.pack)


def tile_count(problem: Problem, plan: AttentionPlan) -> int:
    return problem.sequences * head_blocks(problem, plan) * ceil_div(problem.queries, plan.tokens)
