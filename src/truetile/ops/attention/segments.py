"""The segment bounds of `numerics.AttentionNumerics`, on the device."""

import triton
import triton.language as tl


@triton.jit
def segment_of(key: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    segment = key * 0
    for zone in tl.static_range(len(TRAITS.numerics.zones)):
        within = (key - TRAITS.numerics.zones[zone][0]) // TRAITS.numerics.zones[zone][1]
        segment = tl.where(key >= TRAITS.numerics.zones[zone][0], _segments_before(TRAITS, zone) + within, segment)
    return segment


@triton.jit
def segment_start(segment: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    start = segment * 0
    for zone in tl.static_range(len(TRAITS.numerics.zones)):
        within = segment - _segments_before(TRAITS, zone)
        start = tl.where(within >= 0, TRAITS.numerics.zones[zone][0] + within * TRAITS.numerics.zones[zone][1], start)
    return start


@triton.jit
def next_bound(key: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """Where the segment after this key's starts."""
    return segment_start(segment_of(key, TRAITS) + 1, TRAITS)


@triton.jit
def segment_end(start: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """`next_bound` of a key that starts a segment, which needs no division."""
    length = start * 0 + TRAITS.numerics.zones[0][1]
    for zone in tl.static_range(1, len(TRAITS.numerics.zones)):
        length = tl.where(start >= TRAITS.numerics.zones[zone][0], TRAITS.numerics.zones[zone][1], length)
    return start + length


@triton.constexpr_function
def _segments_before(traits: tl.constexpr, zone: int) -> int:
    return traits.numerics.segments(traits.numerics.zones[zone][0])
