"""How resident programs share out a matmul's tiles, from the kernels' own arithmetic."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from truetile.arch import lookup
from truetile.ops.linear.call import Form
from truetile.ops.linear.kernels import Sizes
from truetile.ops.linear.packed_table import SCHEDULED
from truetile.ops.linear.shares import course_of, share_of
from truetile.ops.linear.tiles import PACKED_STEP, Problem, relay_grain
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs

CHIP = replace(lookup("sm_90"), compute_units=5)
MOST = 12


@triton.jit(do_not_specialize=["rows", "columns", "depth", "grain"])
def list_shares(found, rows, columns, depth, grain, MOST: tl.constexpr, FORM: tl.constexpr, PLAN: tl.constexpr):
    await_inputs()
    sizes = Sizes(rows, rows, columns, depth)
    course = course_of(sizes, grain, FORM, PLAN)
    for nth in range(course.shares):
        share = share_of(nth, course, sizes, FORM, PLAN)
        for field in tl.static_range(4):
            tl.store(found + (tl.program_id(0) * MOST + nth) * 4 + field, share[field])


def shares(problem, plan, device):
    """Each program's (row, column, first slab, end of the slabs), in its order."""
    programs = min(plan.programs(problem), CHIP.compute_units)
    found = torch.full((programs, MOST, 4), -1, dtype=torch.int32, device=device)
    form = Form(None, False, True, segment_depth=problem.segment_depth, segments=plan.sharers(problem))
    sizes = problem.rows, problem.columns, problem.depth, relay_grain(plan.tiles(problem), problem, CHIP)
    launch(list_shares, programs, device, arch_of(device), plan, found, *sizes, MOST, form, plan)
    return [[share for share in own if share[0] >= 0] for own in found.tolist()]


def assert_covers(programs, problem, plan):
    slabs = defaultdict(list)
    for row, column, begin, end in (share for own in programs for share in own):
        assert begin < end and begin * PACKED_STEP % (problem.segment_depth or 256) == 0
        slabs[row, column] += range(begin, end)
    corners = [(row, column) for row in range(0, problem.rows, 128) for column in range(0, problem.columns, 128)]
    assert slabs == {corner: list(range(problem.depth // PACKED_STEP)) for corner in corners}


@pytest.mark.parametrize(("depth", "segment"), [(4096, 512), (1792, 768), (2304, 0)])
@pytest.mark.parametrize("tiles", [3, 5, 6, 7, 9, 10, 13])
def test_a_relay_covers_each_tile_once_and_nobody_waits_for_a_waiter(tiles, depth, segment, device):
    problem = Problem(rows=128, columns=128 * tiles - 16, depth=depth, segment_depth=segment)
    plan, slabs = replace(SCHEDULED[1], relays=True), depth // PACKED_STEP
    programs = shares(problem, plan, device)
    assert_covers(programs, problem, plan)
    for before, own in zip([[], *programs], programs, strict=False):
        assert all(begin == 0 for _, _, begin, _ in own[:-1])
        assert sum(end < slabs for *_, end in own) <= 1
        row, column, begin, end = own[-1]
        assert begin == 0 or (end == slabs and [row, column, 0, begin] in before)
    busiest = max(sum(end - begin for *_, begin, end in own) for own in programs)
    assert busiest <= round(plan.rounds(problem, CHIP) * slabs) <= -(-tiles // CHIP.compute_units) * slabs


def test_a_relay_evens_out_a_nearly_empty_last_round(device):
    problem = Problem(rows=256, columns=384, depth=4096, segment_depth=512)
    programs = shares(problem, replace(SCHEDULED[1], relays=True), device)
    assert [sum(end - begin for *_, begin, end in own) for own in programs] == [36, 40, 36, 40, 40]


def test_a_split_covers_each_tile_once(device):
    problem = Problem(rows=256, columns=256, depth=3840, segment_depth=512)
    plan = replace(SCHEDULED[1], split=True)
    programs = shares(problem, plan, device)
    assert_covers([sorted(share for own in programs for share in own)], problem, plan)
