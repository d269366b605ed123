"""RoPE's planner, on every chip."""

import random
from dataclasses import replace

import pytest

from truetile.arch import CHIPS
from truetile.ops.rope.plan import Grid, Problem, candidates, rule
from truetile.planning import Evidence, ceil_power_of_two

LLAMA = Problem(tokens=1, q_heads=32, kv_heads=8, head_size=128, rotary_size=128)


def plan_for(tokens, arch):
    return rule(replace(LLAMA, tokens=tokens), arch)


def test_the_crossover_on_mi300x():
    assert plan_for(4096, CHIPS["gfx942"]).grid is Grid.HEADS
    assert plan_for(8192, CHIPS["gfx942"]).grid is Grid.TOKENS


@pytest.mark.parametrize("name", [name for name, arch in CHIPS.items() if arch.is_amd])
def test_amd_goes_token_parallel_at_twice_the_compute_units(name):
    last_short = (2 * CHIPS[name].compute_units - 1) * 8
    below, above = plan_for(last_short, CHIPS[name]), plan_for(last_short + 1, CHIPS[name])
    assert (below.grid, below.tokens, below.heads) == (Grid.HEADS, 8, 1)
    assert (above.grid, above.tokens) == (Grid.TOKENS, 8)
    assert below.evidence is above.evidence is Evidence.BORROWED


@pytest.mark.parametrize("arch", CHIPS.values(), ids=CHIPS)
def test_plans_are_legal_and_met_by_a_warm_up(arch):
    draw = random.Random(0)
    for _ in range(150):
        tokens, head_size = (draw.randint(2, 2 ** draw.randint(1, most)) for most in (17, 12))
        sizes = draw.randint(1, 128), draw.randint(0, 16), head_size, 2 * draw.randint(1, head_size // 2)
        problem = Problem(tokens, *sizes, draw.choice((2, 4)), draw.random() < 0.5)
        picked, legal, above = rule(problem, arch), candidates(problem, arch), ceil_power_of_two(tokens)
        assert picked in legal
        assert picked.why
        assert picked in [rule(replace(problem, tokens=near), arch) for near in (above // 2, above)]
        assert {plan.grid for plan in legal} == set(Grid)
        for plan in legal:
            assert plan.tokens.bit_count() == plan.warps.bit_count() == 1
            assert plan.heads >= 1
            # In place, a warp that repeated another's elements could read them after they were turned.
            assert plan.warps == 1 or plan.warps * arch.wave <= plan.tokens * ceil_power_of_two(sizes[3] // 2)
            assert plan.warps * arch.wave <= 1024
