"""The matmul's planner, on seeded random problems for every chip."""

import random
from dataclasses import replace

import pytest

from truetile.arch import CHIPS, Family, lookup
from truetile.numerics import packed_segment_depth
from truetile.ops.linear.plan import candidates, rule
from truetile.ops.linear.tiles import (
    SCRATCH_BYTES,
    MatmulPlan,
    Problem,
    Scheduled,
    Segmented,
    Streamed,
    StreamedApart,
    Unpacking,
    is_slack,
    rows_between,
)
from truetile.planning import Evidence


def problems(seed):
    draw = random.Random(seed)
    for _ in range(150):
        element_bytes, paired = draw.choice((2, 2, 4)), draw.random() < 0.3
        yield Problem(
            rows=2 ** draw.randrange(17),
            columns=int(2 ** draw.uniform(0, 18)),
            depth=int(2 ** draw.uniform(-1, 15)),
            element_bytes=element_bytes,
            out_bytes=element_bytes if paired else draw.choice((element_bytes, 4)),
            paired=paired,
            residual=not paired and draw.random() < 0.3,
            vectorised=draw.random() < 0.8,
            copyable=draw.random() < 0.7,
            out_copyable=draw.random() < 0.7,
            short=draw.random() < 0.3,
            slack=draw.random() < 0.2,
        )


@pytest.mark.parametrize("chip", [*CHIPS, "gfx1103", "sm_87", "sm_103"])
def test_every_candidate_is_legal_and_the_rule_picks_one(chip):
    arch = lookup(chip)
    for problem in problems(chip):
        plans, picked = candidates(problem, arch), rule(problem, arch)
        assert picked in plans
        assert picked.why
        for plan in plans:
            assert plan.shared_bytes(problem, arch) <= arch.shared_bytes
            assert plan.stages >= 2
            assert all(side & (side - 1) == 0 for side in (plan.row_tile, plan.column_tile, plan.depth_tile))
            assert plan.column_tile <= 256  # a format's prefetch has this many lanes
            assert 0 <= plan.prefetch_depth(problem) <= problem.depth
            assert not plan.copy_engine or (problem.copyable and arch.copy_engine and not arch.is_amd)
            assert not plan.copy_out or problem.out_copyable
            if arch.is_amd:
                assert min(plan.row_tile, plan.column_tile) >= 16
            if arch.family is Family.BLACKWELL and problem.element_bytes == 2:
                assert plan.column_tile >= 64 and plan.row_tile >= 16 and plan.warps in (4, 8)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_more_columns_never_take_a_narrower_tile(chip, rows):
    problems = (Problem(rows=rows, columns=2**power, depth=2048) for power in range(19))
    tiles = [rule(problem, lookup(chip)).column_tile for problem in problems]
    assert tiles == sorted(tiles)


def test_a_head_on_rdna35_takes_the_narrowest_tile_at_one_and_two_rows_only():
    def pick(chip, rows):
        return rule(Problem(rows=rows, columns=248_320, depth=2048), lookup(chip))

    assert [pick("gfx1151", rows).column_tile for rows in (1, 2, 4)] == [16, 16, 128]
    assert pick("gfx1100", 1).column_tile == 128
    assert pick("gfx1151", 1).evidence is Evidence.BORROWED


@pytest.mark.parametrize("chip", ["gfx942", "gfx1201"])
def test_few_rows_on_amd_choose_among_four_widths_and_a_pair_counts_as_one_column(chip):
    for columns in (576, 12_352, 24_576, 248_320):
        single, pair = (Problem(rows=4, columns=columns, depth=2048, paired=paired) for paired in (False, True))
        assert [plan.column_tile for plan in candidates(single, lookup(chip))] == [16, 32, 64, 128]
        assert rule(single, lookup(chip)).column_tile == rule(pair, lookup(chip)).column_tile


def packed(rows, columns, depth, **traits):
    segments = packed_segment_depth(columns, depth)
    traits = {"slabs": True, "up_segment_depth": segments * traits.get("paired", False)} | traits
    return Problem(rows=rows, columns=columns, depth=depth, packed=True, segment_depth=segments, **traits)


@pytest.mark.parametrize("chip", [*CHIPS, "gfx1103", "sm_87", "sm_103"])
def test_every_packed_candidate_is_legal_and_the_rule_picks_one(chip):
    arch, draw = lookup(chip), random.Random(chip)
    for dense in problems(chip):
        traits = {name: value for name, value in vars(dense).items() if "segment" not in name and name != "packed"}
        traits |= {"depth": 32 * draw.choice((8, 1)) * draw.randrange(1, 120), "slabs": True}
        if dense.paired and draw.random() < 0.3:
            traits |= {"slabs": False, "up_segment_depth": 0}
        problem = packed(**traits)
        plans, picked = candidates(problem, arch), rule(problem, arch)
        assert picked in plans and picked.why and (arch.gluon or picked.evidence is not Evidence.MEASURED)
        for plan in plans:
            if isinstance(plan, Unpacking):
                assert 0 < problem.weights * plan.columns * problem.depth * problem.element_bytes <= SCRATCH_BYTES
                unpacked = replace(problem, packed=False, slabs=False)
                for inner in candidates(unpacked, arch):
                    assert problem.segment_depth % inner.depth_tile == 0 and not inner.split
                    assert inner.shared_bytes(unpacked, arch) <= arch.shared_bytes
                    assert not inner.persistent or inner.totals(unpacked) == 1
                continue
            assert plan.shared_bytes(problem, arch) <= arch.shared_bytes and plan.stages >= 2
            assert problem.segment_depth % plan.depth_tile == 0
            assert not plan.split or problem.up_segment_depth == problem.paired * problem.segment_depth
            assert not plan.split or problem.segments > 1
            assert 0 <= plan.prefetch_depth(problem) <= problem.depth
            if isinstance(plan, Scheduled | Streamed):
                assert arch.gluon and problem.slabs and problem.depth % 256 == 0 and problem.out_copyable
            if arch.is_amd:
                assert min(plan.row_tile, plan.column_tile) >= 16
            if arch.family is Family.BLACKWELL and problem.element_bytes == 2:
                assert plan.column_tile >= 64 and plan.row_tile >= 16 and plan.warps in (4, 8)


def test_a_packed_head_on_rdna35_takes_the_narrowest_tile_at_one_and_two_rows_only():
    assert [rule(packed(rows, 248_320, 2048), lookup("gfx1151")).column_tile for rows in (1, 2, 4)] == [16, 16, 128]


@pytest.mark.parametrize("chip", CHIPS)
def test_a_narrow_packed_matrix_splits_at_few_rows_and_not_at_many(chip):
    few, many = (rule(replace(packed(rows, 4096, 4096), cheap=True), lookup(chip)) for rows in (1, 4096))
    assert few.split and isinstance(few, Streamed) == (chip == "sm_90")
    assert isinstance(many, Scheduled if chip == "sm_90" else Unpacking)
    assert isinstance(rule(packed(4096, 4096, 4096), lookup(chip)), Unpacking)


def test_a_pair_runs_apart_only_where_that_spreads_it_better():
    pairs = (replace(packed(1, columns, 4096), paired=True) for columns in (12_288, 14_336, 3 * 132 * 64))
    assert [type(rule(pair, lookup("sm_90"))) for pair in pairs] == [StreamedApart, StreamedApart, Streamed]


def test_a_dear_format_splits_on_hopper_where_folded_programs_would_be_alone_on_their_units():
    assert rule(packed(128, 4096, 12_288), lookup("sm_90")).split


def test_a_dear_format_streams_its_segments_unless_wide_tiles_fill_one_round():
    shapes = ((64, 4096, 14_336), (64, 5120, 5120), (128, 512, 2048), (128, 2560, 9728), (256, 2560, 9728))
    kinds = [type(rule(packed(*shape), lookup("sm_90"))) for shape in shapes]
    assert kinds == [MatmulPlan, Streamed, Streamed, Scheduled, Scheduled]


def test_a_wide_format_streams_its_segments_where_q4_k_takes_one_round():
    assert type(rule(packed(64, 4096, 12_288, wide=True), lookup("sm_90"))) is Streamed


def test_a_small_pair_takes_narrow_tiles_at_one_row():
    small, large = (rule(packed(1, columns, 2048, paired=True), lookup("sm_90")) for columns in (512, 4096))
    assert (type(small), small.column_tile, small.split) == (MatmulPlan, 32, True) and type(large) is Streamed


@pytest.mark.parametrize(
    ("rows", "columns", "whole", "short"),
    [
        (64, 2048, (64, True), (32, True)),
        (128, 5888, (128, True), (64, True)),
        (128, 9472, (128, True), (128, False)),
    ],
)
def test_hoppers_copy_engine_is_spared_the_rows_that_a_lone_tile_lacks(rows, columns, whole, short):
    plans = (
        rule(Problem(rows=rows, columns=columns, depth=4096, short=each), lookup("sm_90")) for each in (False, True)
    )
    assert [(plan.row_tile, plan.copy_engine) for plan in plans] == [whole, short]


def test_short_rows_keep_the_copy_engine_where_pointers_could_not_load_vectors():
    assert rule(Problem(rows=128, columns=9472, depth=4104, short=True, vectorised=False), lookup("sm_90")).copy_engine


@pytest.mark.parametrize(
    ("rows", "columns", "kind", "row_tile"),
    [
        (2048, 4096, Segmented, 256),
        (1536, 4096, Segmented, 128),
        (2048, 2048, Segmented, 128),
        (2048, 1024, MatmulPlan, 128),
    ],
)
def test_unpacked_segments_take_the_tile_with_the_fullest_rounds(rows, columns, kind, row_tile):
    plan = rule(Problem(rows=2048, slack=rows < 2048, columns=columns, depth=4096, segment_depth=512), lookup("sm_90"))
    assert (type(plan), plan.row_tile, plan.column_tile) == (kind, row_tile, 128)


def test_folded_segments_keep_a_whole_tile_on_hopper_at_a_depth_that_gluon_does_not_take():
    plan = rule(Problem(rows=2048, columns=2048, depth=4032, segment_depth=768), lookup("sm_90"))
    assert (plan.row_tile, plan.column_tile, plan.warps) == (128, 128, 8)


def test_a_launch_relays_only_where_its_last_round_is_far_from_full():
    problems = (
        packed(512, 6144, 4096),
        packed(512, 12_288, 4096, paired=True, slack=True),
        packed(512, 12_288, 4096, paired=True),
        packed(512, 4096, 4096),
    )
    assert [rule(problem, lookup("sm_90")).relays for problem in problems] == [True, True, False, False]


def test_a_scheduled_split_needs_enough_programs_and_of_a_cheap_format_long_segments():
    problems = (
        packed(128, 4096, 4096),
        packed(128, 4096, 12_288, cheap=True),
        packed(128, 512, 2048),
        packed(128, 4096, 4096, cheap=True),
    )
    plans = (rule(problem, lookup("sm_90")) for problem in problems)
    assert [isinstance(plan, Scheduled) and plan.split for plan in plans] == [True, True, False, False]


def test_a_program_streams_two_segments_only_where_that_saves_a_round():
    shapes = ((6144, 4096), (7168, 4096), (4096, 4096), (5120, 5120))
    plans = (rule(packed(1, *shape), lookup("sm_90")) for shape in shapes)
    assert [(plan.run, plan.registers) for plan in plans] == [(2, 168), (2, 128), (1, 128), (1, 128)]


def test_each_kind_of_slack_rows_is_met_at_load():
    slack = [rows for rows in range(1, 5000) if is_slack(rows, lookup("sm_90"))]
    assert slack[:128] == list(range(257, 385)) and not is_slack(384, lookup("gfx942"))
    assert {rows.bit_length() for rows in slack} == {rows.bit_length() for rows in rows_between(4096) if rows in slack}


def test_segments_are_pinned():
    """A change here moves bits, and must raise the numerics' version."""
    shapes = ((4096, 4096), (4096, 12_288), (4096, 11_008), (576, 1536), (1536, 576), (8191, 2048), (8192, 2048))
    assert [packed_segment_depth(*shape) for shape in shapes] == [512, 1536, 1536, 512, 0, 512, 0]
