"""The segment bounds that kernels work out, against the numerics' own count."""

import torch
import triton
import triton.language as tl

from truetile.numerics import CACHE_ZONES, AttentionNumerics
from truetile.ops.attention.records import Traits
from truetile.ops.attention.segments import next_bound, segment_end
from truetile.planning import Plan
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs


@triton.jit
def find_ends(starts, ends, TRAITS: tl.constexpr):
    await_inputs()
    start = tl.load(starts + tl.program_id(0))
    tl.store(ends + 2 * tl.program_id(0), segment_end(start, TRAITS))
    tl.store(ends + 2 * tl.program_id(0) + 1, next_bound(start, TRAITS))


def test_a_segment_ends_where_the_next_one_starts(device):
    numerics = AttentionNumerics(128, CACHE_ZONES)
    bounds = [key for key in range(0, 72_000, 128) if numerics.segments(key + 1) > numerics.segments(key)]
    starts = torch.tensor(bounds[:-1], dtype=torch.int32, device=device)
    ends, traits = starts.new_zeros(len(starts), 2), Traits(numerics=numerics, head_size=128, value_size=128)
    launch(find_ends, len(starts), device, arch_of(device), Plan(warps=1), starts, ends, traits)
    assert ends.T.tolist() == [bounds[1:]] * 2 and bounds[-2] > CACHE_ZONES[-1][0]
