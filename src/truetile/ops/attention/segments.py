"""The segment bounds of `numerics.AttentionNumerics`, on the device."""

import triton
import triton.language as tl


@triton.jit
def segment_of(key: tl.tensor, NUMERICS: tl.constexpr) -> tl.tensor:
    segment = key * 0
    for zone in tl.static_range(len(NUMERICS.zones)):
        within = (key - NUMERICS.zones[zone][0]) // NUMERICS.zones[zone][1]
        segment = tl.where(key >= NUMERICS.zones[zone][0], _segments_before(NUMERICS, zone) + within, segment)
    return segment


@triton.jit
def segment_start(segment: tl.tensor, NUMERICS: tl.constexpr) -> tl.tensor:
    start = segment * 0
    for zone in tl.static_range(len(NUMERICS.zones)):
        within = segment - _segments_before(NUMERICS, zone)
        start = tl.where(within >= 0, NUMERICS.zones[zone][0] + within * NUMERICS.zones[zone][1], start)
    return start


@triton.jit
def next_bound(key: tl.tensor, NUMERICS: tl.constexpr) -> tl.tensor:
    """Where the segment after this key's starts."""
    return segment_start(segment_of(key, NUMERICS) + 1, NUMERICS)


@triton.constexpr_function
def _segments_before(numerics: tl.constexpr, zone: int) -> int:
    return numerics.segments(numerics.zones[zone][0])
