"""The clauses of docs/dispatch.md that show only in a launch, or that span ops. Each op's plan tests have the rest."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from attention_kit import interpreted
from planned_calls import launches_of, questions_of

import truetile
from truetile.arch import CHIPS, lookup
from truetile.ops.attention import softmax
from truetile.planning import choosing
from truetile.runtime.device import cpu_as
from truetile.tools.explain.calls import Attention, Linear, Moe

GFX1151, GFX1250 = CHIPS["gfx1151"], CHIPS["gfx1250"]


def plans(call, arch):
    return {question.launch: question.planner(question.problem, arch) for question in call.questions(arch)}


@pytest.mark.parametrize("source", ["table", "positions"])
def test_rope_crosses_over_wherever_its_angles_come_from(source):
    spec, grids = truetile.Rope(128), []
    for tokens in (632, 633):  # 79 and 80 blocks of 8, on 40 compute units
        q, k = (torch.empty(tokens, heads, 128, dtype=torch.bfloat16) for heads in (32, 8))
        given = q, k, torch.zeros(tokens, dtype=torch.int32), spec
        table = spec.table(1) if source == "table" else None
        ((_, _, plan),) = questions_of(partial(truetile.rope, *given, table=table), GFX1151)
        grids.append(plan.grid)
    assert grids == ["heads", "tokens"]


def test_keys_a_step_on_gfx1250():
    def key_tile(head_size, value_size):
        call = Attention(queries=4096, q_heads=8, head_size=head_size, value_size=value_size)
        return next(call.questions(GFX1250)).problem.traits.numerics.key_tile

    assert [key_tile(*sizes) for sizes in ((64, 64), (128, 128), (192, 128))] == [64, 128, 64]


def test_head_192_on_gfx1250_loads_further_ahead_only_for_long_keys_on_a_small_dense_grid():
    def stages(arch=GFX1250, **changes):
        sizes = {"queries": 512, "q_heads": 2, "head_size": 192, "value_size": 128}
        plan = plans(Attention(**sizes | changes), arch)["attention"]
        return plan.stages, plan.tokens

    deep, tokens = stages()
    filling = 256 * tokens // 1024
    for changes in ({"causal": True}, {"keys": 4096}, {"batch": filling}):
        assert stages(**changes)[0] == deep
    for changes in (
        {"keys": 511},
        {"padded": True},
        {"batch": filling + 1},
        {"causal": True, "keys": 1024},
        {"window": 256},
        {"value_size": 192},
    ):
        assert stages(**changes)[0] == deep - 1, changes
    assert stages(CHIPS["sm_120"]) == stages(CHIPS["sm_120"], keys=511)


def test_on_gfx1250_short_queries_stream_wherever_loads_are_by_pointer():
    short = {"queries": 8, "keys": 532, "q_heads": 2, "head_size": 128}
    assert plans(Attention(**short, page_size=128), GFX1250)["attention"].cache_modifier == ".cs"
    assert plans(Attention(**short), GFX1250)["attention"].stream_hint == ""  # a descriptor's load takes no hint


def test_one_kernel_serves_every_paged_call_aligned_or_not():
    calls = [
        Attention(batch=2, queries=queries, keys=96, q_heads=4, head_size=64, page_size=page_size, layout=layout)
        for queries, layout in ((1, "bshd"), (40, "ragged"))
        for page_size in (16, 24)
    ]
    arch = CHIPS["gfx1100"]
    assert [plans(call, arch)["attention"].page_aligned for call in calls] == [True, False] * 2
    launched = {tuple(kernel for kernel, *_ in launches_of(call, arch)) for call in calls}
    assert launched == {("list_work", "attend", "merge_segments")}


def attend_on_rdna(cache, table, keys):
    q, lengths = torch.ones(1, 1, 16, dtype=torch.bfloat16), torch.tensor([keys])
    with cpu_as(lookup("gfx1151", 4)):
        return truetile.paged_attention(q, torch.zeros_like(cache), cache, torch.tensor([table]), lengths)


@interpreted
def test_the_page_aligned_path_looks_a_page_up_once_a_tile():
    """Forced onto pages of half a tile, it runs on into the next page in memory and never reads the second entry."""
    cache = torch.tensor([0.0, 2.0, 8.0], dtype=torch.bfloat16).repeat_interleave(8 * 16).view(3, 8, 1, 16)
    assert attend_on_rdna(cache, [0, 2], 16).unique().tolist() == [4.0]
    with choosing(lambda op, problem, plan, _: replace(plan, page_aligned=True) if op == "attention" else plan):
        assert attend_on_rdna(cache, [0, 2], 16).unique().tolist() == [1.0]


@interpreted
def test_the_page_aligned_path_masks_unused_values_as_it_loads_them(monkeypatch):
    """A NaN that got through would be repaired by a second, careful pass, so the result alone cannot tell."""
    steps, step = [], softmax.step
    monkeypatch.setattr(softmax, "step", lambda *arguments: steps.append(1) or step(*arguments))
    cache = torch.ones(1, 16, 1, 16, dtype=torch.bfloat16)
    cache[:, 13:] = float("nan")
    assert attend_on_rdna(cache, [0], 13).unique().tolist() == [1.0] and len(steps) == 1


@pytest.mark.parametrize("format", ["dense", "affine4"])
def test_few_rows_on_gfx1151_take_the_widest_tile_that_launches_3000_waves(format):
    def tile(columns, arch=GFX1151):
        return plans(Linear(rows=4, columns=columns, depth=2048, format=format), arch)["product"].column_tile

    assert [tile(16 * 2992), tile(16 * 3000)] == [16, 128]
    assert tile(16 * 2992, replace(GFX1151, few_row_waves=16)) == 128


@pytest.mark.parametrize("chip", ["gfx1150", "gfx1151", "gfx1152", "gfx1153"])
def test_every_matmul_on_rdna35_follows_the_one_rule(chip):
    head = {"rows": 2, "columns": 248_320, "depth": 2048, "format": "affine4"}
    experts = Moe(tokens=1, experts=256, top_k=8, hidden=8192, intermediate=8192, format="affine4")
    asked = [
        each for call in (Linear(**head), Linear(**head, paired=True)) for each in questions_of(call, lookup(chip))
    ]
    asked += [each for each in questions_of(experts, lookup(chip)) if each[0] == "moe_product"]
    assert len(asked) == 4
    assert all(plan.column_tile == 16 and "RDNA 3.5" in plan.why for _, _, plan in asked)
