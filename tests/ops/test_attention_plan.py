"""Attention's planner: properties on every chip, each clause of its rules, and AMD's plans run in the interpreter."""

import math
import random
from dataclasses import replace

import pytest
import torch
from attention_kit import DTYPE, Form, assert_right, interpreted, sequences_of

import truetile
from truetile.arch import CHIPS, Family, lookup
from truetile.numerics import attention_numerics
from truetile.ops.attention.plan import Pipeline, Problem, Traits, candidates, choose, obstacle, shared_bytes
from truetile.ops.case import same_bits
from truetile.planning import Evidence, ceil_div, ceil_power_of_two, choosing
from truetile.runtime import device as devices

HOPPER, GFX1250, GFX1151, GFX1100 = (CHIPS[name] for name in ("sm_90", "gfx1250", "gfx1151", "gfx1100"))
EVERY_CHIP = [*CHIPS.values(), *map(lookup, ("gfx908", "gfx1152", "gfx1251", "gfx1300", "sm_87", "sm_103"))]
RDNA = [chip for chip in CHIPS.values() if chip.family is Family.RDNA]
EXTRAS = ("soft_cap", "bias", "alibi_slopes", "sinks")


def problem_on(arch, sizes=(128, 128), heads=(8, 8), queries=4096, keys=4096, batch=4, head_major=False, **traits):
    if "page_size" in traits:
        traits |= {"paged": True, "listed": True}
    numerics = attention_numerics(arch, traits.get("element_bytes", 2), sizes[1], sizes[0], "page_size" in traits)
    return Problem(
        traits=Traits(numerics=numerics, head_size=sizes[0], value_size=sizes[1], **traits),
        sequences=batch,
        kv_heads=heads[1],
        group=heads[0] // heads[1],
        queries=queries,
        keys=keys,
        head_major=head_major,
    )


def plan_on(arch, **problem):
    return choose(problem_on(arch, **problem), arch)


def offered_on(arch, **problem):
    return candidates(problem_on(arch, **problem), arch)


def random_problem(rng, arch):
    size, kv_heads = rng.choice([*range(32, 257, 8), 64, 128, 256, 512, 1, 59]), rng.randint(1, 8)
    traits = {name: rng.random() < 0.3 for name in ("left", "right", "listed", "head_major")}
    extras = [name for name in EXTRAS if rng.random() < 0.15]
    if rng.random() < 0.5:
        traits |= {"page_size": rng.choice([0, 1, 5, 16, 48, 128, 544]), "shifted": rng.random() < 0.1}
        extras = [name.replace("bias", "fp8") for name in extras]
    return problem_on(
        arch,
        sizes=rng.choice([(size, size)] * 5 + [(192, 128), (64, 512)]),
        heads=(kv_heads * rng.choice([1, 1, 2, 3, 4, 7, 8, 16, 71, 128]), kv_heads),
        queries=int(2 ** rng.uniform(0, 15)),
        keys=int(2 ** rng.uniform(0, 17)),
        batch=int(2 ** rng.uniform(0, 11)),
        element_bytes=rng.choice([2, 2, 2, 4]),
        aligned=rng.random() < 0.9,
        extras=tuple(extras),
        **traits,
    )


def plans_of(arch, run):
    """Run on the CPU as `arch`. Returns the result, and the (problem, plan) of each call."""
    planned = []

    def note(op, problem, plan, candidates):
        if op == "attention":
            planned.append((problem, plan))
        return plan

    with devices.cpu_as(arch), choosing(note):
        return run(), planned


@pytest.mark.parametrize("arch", EVERY_CHIP, ids=lambda arch: arch.name)
def test_every_candidate_is_legal_and_the_rule_picks_one(arch):
    rng = random.Random(arch.name)
    for problem in (random_problem(rng, arch) for _ in range(200)):
        traits, pick, plans = problem.traits, choose(problem, arch), candidates(problem, arch)
        assert pick in plans and len(set(plans)) == len(plans) and pick.why
        assert not arch.is_amd or pick.evidence is Evidence.BORROWED
        assert all(bound % traits.numerics.key_tile == 0 for zone in traits.numerics.zones for bound in zone)
        for plan in plans:
            assert obstacle(plan.pipeline, problem, arch) is None
            assert shared_bytes(traits, plan, arch) <= arch.shared_bytes, (problem, plan)
            assert plan.rows >= 16 and 1 <= plan.pack <= plan.rows and plan.warps >= 1 and plan.stages >= 1
            assert traits.segmented or not plan.split
            assert plan.chiplets == 1 or (plan.chiplets == arch.chiplets and not traits.listed)
            if plan.page_aligned:
                assert traits.paged and not traits.shifted and traits.page_size % traits.numerics.key_tile == 0


@pytest.mark.parametrize("arch", EVERY_CHIP, ids=lambda arch: arch.name)
def test_a_paged_plan_is_one_that_a_power_of_two_of_queries_gets(arch):
    """So that an engine can compile every plan ahead, whatever the batch and the page table come to be."""
    rng = random.Random(arch.name)
    for problem in (random_problem(rng, arch) for _ in range(300)):
        if problem.traits.paged:
            above = ceil_power_of_two(problem.queries)
            warmed = [replace(problem, queries=queries, sequences=1, keys=1) for queries in (above, max(above // 2, 1))]
            assert choose(problem, arch) in [choose(each, arch) for each in warmed]


@pytest.mark.parametrize("name", ["gfx90a", "gfx942", "gfx1100", "gfx1151", "gfx1201"])
@pytest.mark.parametrize("size", [256, 512])
def test_wide_heads_are_planned_within_64_kib(size, name):
    for queries in (1, 2048):
        problem = problem_on(CHIPS[name], (size, size), (8, 1), queries, page_size=16, right=True)
        assert shared_bytes(problem.traits, choose(problem, CHIPS[name]), CHIPS[name]) <= 65536


# The chain of pipelines


@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128)])
@pytest.mark.parametrize("causal", [False, True])
def test_plain_calls_are_scheduled_on_hopper(sizes, causal):
    assert plan_on(HOPPER, sizes=sizes, right=causal).pipeline is Pipeline.SCHEDULED
    assert plan_on(HOPPER, sizes=sizes, right=causal, page_size=16).pipeline is Pipeline.SCHEDULED


@pytest.mark.parametrize("arch", [HOPPER, GFX1250], ids=["sm_90", "gfx1250"])
@pytest.mark.parametrize("option", [*EXTRAS, "window"])
def test_an_extra_or_a_window_takes_the_copy_engine(option, arch):
    plan = plan_on(arch, **({"left": True} if option == "window" else {"extras": (option,)}))
    assert plan.pipeline is Pipeline.DESCRIPTORS
    assert "not scheduled" in plan.why and (option if arch.gluon else "Hopper") in plan.why


@pytest.mark.parametrize("problem", [{"queries": 8}, *({"sizes": (size, size)} for size in (96, 160, 256))], ids=str)
def test_short_queries_and_other_head_sizes_keep_the_copy_engine(problem):
    assert plan_on(GFX1250, **problem).pipeline is Pipeline.DESCRIPTORS
    assert Pipeline.DESCRIPTORS in {plan.pipeline for plan in offered_on(HOPPER, **problem)}


@pytest.mark.parametrize(
    ("chip", "problem", "reason"),
    [
        ("gfx942", {}, "no copy engine"),
        ("sm_90", {"aligned": False}, "aligned"),
        ("sm_90", {"element_bytes": 4}, "16-bit"),
        ("sm_90", {"sizes": (512, 512)}, "wider"),
        ("sm_90", {"page_size": 16, "extras": ("fp8",)}, "16-bit"),
        ("sm_90", {"page_size": 5}, "pages"),
        ("gfx1250", {"page_size": 16}, "paged"),
    ],
)
def test_everything_else_takes_pointers_and_says_why(chip, problem, reason):
    plan = plan_on(CHIPS[chip], **problem)
    assert plan.pipeline is Pipeline.POINTERS
    assert all(words in plan.why for words in ("not scheduled", "not descriptors", reason))


@interpreted
def test_the_key_tile_never_follows_the_shape_and_a_sink_is_its_own_specialisation():
    def run():
        for lengths in ([(1, 20)], [(5, 520)], [(3, 9), (2, 4)]):
            Form("padded" if len(lengths) > 1 else "dense").attend(sequences_of(lengths, "cpu", sizes=(192, 128)))
        Form("dense").attend(sequences_of([(1, 20)], "cpu", sizes=(192, 128)), sinks=torch.zeros(4))

    traits = [problem.traits for problem, _ in plans_of(HOPPER, run)[1]]
    assert len({each.numerics for each in traits}) == 1
    assert traits[0] == traits[1] != traits[3]


# The chiplet remap and the streaming hint


def test_the_remap_is_the_rule_on_gfx1250_and_a_candidate_on_cdna():
    assert plan_on(GFX1250).chiplets == 8
    assert any(plan.chiplets == 1 for plan in offered_on(GFX1250))
    for arch, chiplets in ((CHIPS["gfx942"], 8), (CHIPS["gfx950"], 8), (lookup("gfx942", 80), 4), (GFX1151, 1)):
        assert plan_on(arch).chiplets == 1
        assert {plan.chiplets for plan in offered_on(arch)} == {1, chiplets}


def test_no_remap_with_lengths_for_each_sequence():
    assert {plan.chiplets for plan in offered_on(GFX1250, listed=True, head_major=True)} == {1}


def test_a_token_major_remap_needs_more_than_one_tile_a_head():
    tokens = plan_on(GFX1250).tokens
    assert [plan_on(GFX1250, queries=queries).chiplets for queries in (tokens, tokens + 1)] == [1, 8]
    assert plan_on(GFX1250, queries=tokens, head_major=True).chiplets == 8


def test_a_token_major_masked_remap_needs_as_many_groups_a_chiplet_as_a_group_has_tiles():
    lost = {"batch": 1, "heads": (4, 4), "queries": 16384, "keys": 16384}
    assert [plan_on(GFX1250, **lost, right=causal).chiplets for causal in (False, True)] == [8, 1]
    assert plan_on(GFX1250, **lost, right=True, head_major=True).chiplets == 8
    tiles = ceil_div(4096, plan_on(GFX1250).tokens)
    assert [plan_on(GFX1250, batch=batch, right=True).chiplets for batch in (tiles - 1, tiles)] == [1, 8]


@pytest.mark.parametrize("chip", ["gfx942", "gfx1151", "gfx1201", "sm_80"])
def test_only_short_query_tiles_stream_their_keys(chip):
    arch = CHIPS[chip]
    for queries in (8, 32, 64):
        plan = plan_on(arch, queries=queries)
        assert plan.stream_hint == arch.stream_hint != "" and "stream" in plan.why
        assert (plan.cache_modifier or plan.eviction_policy) == arch.stream_hint
    assert plan_on(arch, queries=128).stream_hint == ""
    assert plan_on(replace(arch, stream_hint=""), queries=8).stream_hint == ""


# The page-aligned path


@pytest.mark.parametrize("arch", [CHIPS["gfx942"], GFX1100, GFX1250], ids=lambda arch: arch.name)
def test_a_page_is_looked_up_once_when_it_holds_whole_tiles(arch):
    tile = problem_on(arch, page_size=16).traits.numerics.key_tile
    aligned = [plan_on(arch, page_size=size).page_aligned for size in (tile, 3 * tile, tile // 2, tile + 8, 1)]
    assert aligned == [True, True, False, False, False]
    assert not plan_on(arch, page_size=tile, shifted=True).page_aligned
    assert not all(plan.page_aligned for plan in offered_on(arch, page_size=tile))


def test_rdna_has_16_wide_tiles_and_other_chips_keep_wider_ones():
    for size in (64, 128, 256):
        for arch in RDNA:
            assert plan_on(arch, sizes=(size, size), page_size=16).page_aligned
        for arch in (CHIPS["gfx942"], GFX1250, HOPPER):
            assert problem_on(arch, (size, size), page_size=16).traits.numerics.key_tile > 16


@pytest.mark.parametrize("queries", [1, 4, 2048])
def test_decode_and_prefill_may_each_run_whole_or_split(queries):
    for arch in (GFX1100, CHIPS["gfx942"], HOPPER):
        assert {plan.split for plan in offered_on(arch, queries=queries, page_size=16)} == {False, True}


def test_a_lone_prompt_that_cannot_split_launches_no_merge_on_hopper():
    lone = {"batch": 1, "queries": 100, "page_size": 64}
    assert not plan_on(HOPPER, keys=1599, **lone).split
    for change in ({"keys": 1600}, {"keys": 1599, "batch": 2}, {"keys": 1599, "ragged_queries": True}):
        assert plan_on(HOPPER, **lone | change).split
    assert plan_on(HOPPER, sizes=(256, 256), keys=1599, **lone).split


# Head size 256


@pytest.mark.parametrize("arch", [*RDNA, CHIPS["gfx942"], HOPPER], ids=lambda arch: arch.name)
def test_grouped_heads_share_a_tile_and_an_unpacked_one_is_offered(arch):
    problem = {"sizes": (256, 256), "heads": (16, 2), "queries": 512, "page_size": 16}
    assert plan_on(arch, **problem).pack == 8
    assert 1 in {plan.pack for plan in offered_on(arch, **problem)}


def test_at_most_two_queries_take_the_smallest_tile():
    rows = [plan_on(GFX1100, sizes=(256, 256), heads=(16, 2), queries=n, page_size=16).rows for n in (1, 2, 3)]
    assert rows[0] == rows[1] == 16 < rows[2]


def test_rdna_35_overrides_one_row_and_falls_back_to_its_family():
    def tile(arch, size):
        plan = plan_on(arch, sizes=(size, size))
        return plan.rows, plan.warps, plan.stages

    for arch in (GFX1151, lookup("gfx1152")):
        assert [size for size in (64, 128, 256, 512) if tile(arch, size) != tile(GFX1100, size)] == [256]
        assert "RDNA 3.5" in plan_on(arch, sizes=(256, 256)).why


# Registers


@pytest.mark.parametrize("chip", ["gfx1100", "gfx1151", "gfx1201", "sm_80", "sm_100"])
def test_a_running_total_shortens_a_tile_that_would_spill(chip):
    assert plan_on(CHIPS[chip], page_size=16).rows < plan_on(CHIPS[chip]).rows


@pytest.mark.parametrize("chip", ["sm_80", "sm_100"])
def test_a_bias_shortens_a_tile_that_would_spill(chip):
    assert plan_on(CHIPS[chip], extras=("bias",)).rows < plan_on(CHIPS[chip], extras=("sinks",)).rows


def test_rdna_2_never_loads_a_bias_ahead():
    assert {plan.stages for plan in offered_on(CHIPS["gfx1030"], extras=("bias",))} == {1}
    assert 2 in {plan.stages for plan in offered_on(CHIPS["gfx1030"])}


@interpreted
@pytest.mark.parametrize("size", [136, 256])
def test_rdna_scores_a_wide_head_in_steps_and_moves_no_bit(size):
    sequences = sequences_of([(3, 20)], "cpu", sizes=(size, size))

    def run():
        return Form("dense").attend(sequences, causal=True)

    stepped, ((_, plan),) = plans_of(GFX1151, run)
    assert plan.head_step == 64
    with devices.cpu_as(GFX1151), choosing(lambda op, problem, plan, candidates: replace(plan, head_step=0)):
        assert all(map(same_bits, stepped, run()))
    assert_right(*stepped, sequences, causal=True)


@interpreted
@pytest.mark.parametrize("column", [0, 135])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_head_scored_in_steps_keeps_a_bad_value_from_rows_that_do_not_see_it(column, value):
    sequences = sequences_of([(4, 20)], "cpu", sizes=(136, 136))
    with devices.cpu_as(GFX1151):
        clean, _ = Form("dense").attend(sequences, causal=True)
        sequences[0].v[18, :, column] = value
        out, _ = Form("dense").attend(sequences, causal=True)
    assert same_bits(out[:2], clean[:2])
    assert out[2:].isnan().all()


# AMD's plans, run


@interpreted
@pytest.mark.parametrize("size", [64, 256])
def test_rdna_page_aligned_path_masks_unused_slots_and_moves_no_bit(size, poisoned):
    sequences = sequences_of([(3, 140), (1, 13)], "cpu", sizes=(size, size))

    def run():
        return [Form("paged", page_size=page_size).attend(sequences, causal=True) for page_size in (16, 24)]

    (aligned, general), planned = plans_of(lookup("gfx1151", 4), run)
    assert [(problem.traits.numerics.key_tile, plan.page_aligned) for problem, plan in planned] == [
        (16, True),
        (16, False),
    ]
    assert all(map(same_bits, aligned, general))
    assert_right(*aligned, sequences, causal=True)


@interpreted
@pytest.mark.parametrize(("layout", "causal"), [("bshd", False), ("bhsd", True)])
def test_gfx1250_remap_moves_no_bit_on_a_grid_that_does_not_divide(layout, causal, monkeypatch, poisoned):
    monkeypatch.setattr(devices, "_as_triton_sees", lambda arch: arch)  # the interpreter needs no compiler for it
    sequences = sequences_of([(70, 70)] * 3, "cpu", (3, 3), (32, 32), DTYPE)

    def run():
        return Form("dense", layout).attend(sequences, causal=causal)

    remapped, ((_, plan),) = plans_of(GFX1250, run)
    assert plan.chiplets == 8 and 9 * ceil_div(70, plan.tokens) % 8
    assert all(map(same_bits, remapped, plans_of(replace(GFX1250, chiplets=1), run)[0]))
    assert_right(*remapped, sequences, causal=causal)


@interpreted
def test_e4m3_is_refused_on_a_chip_that_cannot_read_it():
    with devices.cpu_as(CHIPS["sm_80"]), pytest.raises(truetile.TruetileError, match="sm_80 cannot read a float8_e4m3"):
        Form("paged", cache_dtype=torch.float8_e4m3fn).attend(sequences_of([(1, 4)], "cpu"))
