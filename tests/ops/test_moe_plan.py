"""How a mixture of experts is planned on every chip, and the tile list that the device builds."""

import random

import pytest
import torch

from truetile.arch import CHIPS, lookup
from truetile.ops.linear import tiles as matmul
from truetile.ops.moe.plan import GROUPING, PRODUCT, ROWS, Problem, product_problem
from truetile.runtime.device import arch_of


def test_the_row_tile_holds_twice_the_mean_tokens_of_an_expert():
    picked = {1: 1, 2: 1, 4: 16, 128: 16, 256: 32, 512: 64, 1024: 128, 4096: 128}
    assert {tokens: GROUPING(Problem(tokens, 8, 128), lookup("gfx1151")).row_tile for tokens in picked} == picked


@pytest.mark.parametrize("chip", CHIPS)
def test_each_rule_picks_a_candidate_and_each_candidate_fits(chip):
    arch, draw = lookup(chip), random.Random(0)
    for _ in range(60):
        experts = draw.randint(1, 300)
        problem = Problem(2 ** draw.randint(0, 14), draw.randint(1, min(experts, 10)), experts)
        size, packed, paired = draw.choice((2, 2, 4)), draw.random() < 0.5, draw.random() < 0.5
        sides = {"columns": 32 * draw.randint(1, 200), "depth": 32 * draw.randint(1, 200)}
        one = matmul.Problem(
            rows=1,
            slabs=packed and paired,
            cheap=packed and draw.random() < 0.5,
            element_bytes=size,
            out_bytes=size,
            packed=packed,
            paired=paired,
            copyable=not packed,
            **sides,
        )
        product = product_problem(problem, GROUPING(problem, arch), one)
        for planner, planned in ((GROUPING, problem), (PRODUCT, product), (ROWS, experts)):
            assert planner(planned, arch) in planner.candidates(planned, arch) and planner(planned, arch).why
        for plan in PRODUCT.candidates(product, arch):
            assert not (plan.split or plan.persistent or plan.copy_out)
            assert plan.shared_bytes(product, arch) <= arch.shared_bytes


@pytest.mark.parametrize(("tokens", "slots", "experts"), [(3, 2, 11), (300, 3, 7), (2100, 2, 3), (70, 1, 1)])
def test_the_list_holds_each_pair_once_under_any_skew(device, poisoned, tokens, slots, experts):
    launcher = pytest.importorskip("truetile.ops.moe.launcher")
    draw = torch.Generator().manual_seed(0)
    for skew in (1, 8, 1 / 8):
        ids = (torch.rand(tokens, slots, generator=draw) ** skew * (experts + 0.2) - 0.1).floor().int()
        work = launcher.list_work(arch_of(device), ids.to(device), experts)
        order, entries = work.order.tolist(), work.tile_list.tolist()
        assert all(0 <= end - first <= work.grouping.row_tile for _, first, end, _ in entries)
        listed = [(expert, pair) for expert, first, end, _ in entries for pair in order[first:end]]
        wanted = [(expert, pair) for pair, expert in enumerate(ids.flatten().tolist()) if 0 <= expert < experts]
        assert listed == sorted(wanted)
