"""Tuning tables: which plan a planner takes from one, and which files it ignores."""

import json
import random
from dataclasses import replace

import pytest

from truetile import tables
from truetile.arch import CHIPS, lookup
from truetile.ops.linear import tiles
from truetile.ops.rope.plan import Grid, Problem, planner
from truetile.planning import Evidence, ceil_power_of_two, reread_tables, without_own_table
from truetile.runtime.device import triton_version
from truetile.tools.explain.calls import Attention, Linear, Rope
from truetile.tools.explain.report import explain_call

ARCH = CHIPS["gfx942"]
PROBLEM = Problem(tokens=1024, q_heads=32, kv_heads=8, head_size=128, rotary_size=128)
RULED, OTHER, THIRD = dict.fromkeys([planner.rule(PROBLEM, ARCH), *planner.candidates(PROBLEM, ARCH)[:2]])

pytestmark = pytest.mark.usefixtures("own_tables")


def store(*choices, arch=ARCH, op="rope"):
    rows = (tables.Row(op, tables.record(problem), tables.record(plan), 1.25) for problem, plan in choices)
    kept = tables.update(arch, {row.key: row for row in rows})
    reread_tables()
    return kept


def test_a_row_serves_the_sizes_that_round_to_it_on_its_own_card():
    store((PROBLEM, OTHER))
    plan = planner(PROBLEM, ARCH)
    assert (plan, plan.evidence) == (OTHER, Evidence.MEASURED) and "1.25 times" in plan.why
    served = [planner(replace(PROBLEM, tokens=tokens), ARCH) == OTHER for tokens in (512, 513, 1024, 1025)]
    assert served == [False, True, True, False]
    assert planner(replace(PROBLEM, q_heads=16), ARCH) == planner(PROBLEM, lookup("gfx942", 228)) == RULED
    with without_own_table():
        assert planner(PROBLEM, ARCH) == RULED
    said = explain_call(Rope(tokens=1000, q_heads=32, kv_heads=8, head_size=128), ARCH)
    assert (said["plan"], said["evidence"]) == (tables.record(OTHER), "measured")
    assert [other["plan"] for other in said["others"] if "rule's" in other["why"]] == [tables.record(RULED)]


def test_a_size_below_the_rules_crossover_follows_the_row_below():
    """Or its plan would be one that no power of two has, and that an engine has therefore not compiled."""
    store((replace(PROBLEM, tokens=4096), OTHER))
    assert planner(replace(PROBLEM, tokens=4500), ARCH) == OTHER
    assert planner(replace(PROBLEM, tokens=5000), ARCH) == planner.rule(replace(PROBLEM, tokens=8192), ARCH)
    assert planner.rule(replace(PROBLEM, tokens=4500), ARCH).grid is Grid.HEADS


@pytest.mark.parametrize("chip", ["gfx942", "gfx1151", "sm_90"])
def test_under_any_table_an_engines_plans_are_those_of_powers_of_two(chip):
    arch, draw, heads = CHIPS[chip], random.Random(chip), {"q_heads": 12, "kv_heads": 4, "head_size": 128}

    def questions(sequences, queries, keys=4096):
        paged = Attention(batch=sequences, queries=queries, keys=keys, layout="ragged", page_size=128, **heads)
        return [next(call.questions(arch)) for call in (paged, Rope(tokens=queries, cache=True, **heads))]

    powers = [(2**a, 2**b) for a in range(3) for b in range(14)]
    rows = {}
    for _, asked, problem in (question for sizes in powers for question in questions(*sizes)):
        plan = draw.choice(asked.candidates(problem, arch))
        row = tables.Row(asked.op, tables.record(asked.tuned_as(problem, arch)), tables.record(plan), 1.5)
        rows[row.key] = row if draw.random() < 0.7 else None
    tables.update(arch, rows)
    reread_tables()
    tuned = 0
    for _ in range(150):
        sequences, queries = draw.randint(1, 4), int(2 ** draw.uniform(1, 13))
        above = ceil_power_of_two(queries)
        met = (question for size in (above, above // 2) for question in questions(ceil_power_of_two(sequences), size))
        compiled = [asked(problem, arch) for _, asked, problem in met]
        for _, asked, problem in questions(sequences, queries, keys=draw.randint(1, 9999)):
            assert asked(problem, arch) in compiled
            tuned += "truetile tune" in asked(problem, arch).why
    assert tuned > 150


def test_a_repeated_call_touches_no_table(monkeypatch):
    store((PROBLEM, OTHER))
    planner(PROBLEM, ARCH)
    for name in ("key_of", "record", "read"):
        monkeypatch.setattr(tables, name, None)
    assert planner(replace(PROBLEM), ARCH) == OTHER


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-9], "corrupt"),
        (lambda text: "", "corrupt"),
        (lambda text: "[]", "corrupt"),
        (lambda text: "[" * 100_000, "corrupt"),
        (lambda text: text.replace("1.25", '"fast"'), "corrupt"),
        (edited(rows=[{"op": "rope"}]), "corrupt"),
        (edited(rows=None), "corrupt"),
        (edited(format=2), "stale (its format"),
        (edited(triton="3.1"), "stale (its triton"),
        (edited(truetile="0.0.1"), "stale (its truetile"),
        (edited(chip="gfx950"), "another chip"),
        (edited(compute_units=80), "another chip"),
    ],
)
def test_an_unusable_table_is_ignored_with_one_warning_and_never_overwritten(spoil, cause, caplog):
    store((PROBLEM, OTHER))
    path, kept = tables.own_path(ARCH), []
    spoiled = spoil(path.read_text())
    for _ in range(2):
        path.write_text(spoiled)
        reread_tables()
        caplog.clear()
        assert planner(PROBLEM, ARCH) == planner(replace(PROBLEM, tokens=1000), ARCH) == RULED
        (warning,) = caplog.messages
        assert cause in warning and str(path) in warning
        kept.append(store((PROBLEM, THIRD)))
        assert planner(PROBLEM, ARCH) == THIRD
    assert len(set(kept)) == 2 and all(each.read_text() == spoiled for each in kept)


@pytest.mark.parametrize("plan", [replace(OTHER, warps=64), "fastest", None])
def test_an_illegal_plan_is_never_run(plan, caplog):
    larger = replace(PROBLEM, tokens=2048)
    store((PROBLEM, plan), (larger, OTHER))
    assert planner(PROBLEM, ARCH) == planner(replace(PROBLEM, tokens=1000), ARCH) == RULED
    assert planner(larger, ARCH) == OTHER
    (warning,) = caplog.messages
    assert "illegal plan for rope" in warning


def test_a_failed_write_leaves_the_old_table(own_tables, monkeypatch):
    store((PROBLEM, OTHER))

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        store((PROBLEM, THIRD))
    assert planner(PROBLEM, ARCH) == OTHER and len(list(own_tables.iterdir())) == 1


def test_a_shipped_table_lies_between_the_users_and_the_rule(own_tables, monkeypatch, caplog):
    larger = replace(PROBLEM, tokens=2048)
    store((PROBLEM, OTHER), (larger, OTHER))
    monkeypatch.setattr(tables, "SHIPPED", own_tables.rename(own_tables.with_name("shipped")))
    store((PROBLEM, THIRD))
    assert [planner(problem, ARCH) for problem in (PROBLEM, larger)] == [THIRD, OTHER]
    tables.own_path(ARCH).unlink()
    monkeypatch.setattr(tables, "installed_triton", lambda: (3, 1))
    reread_tables()
    assert planner(larger, ARCH) == RULED and not caplog.messages


def test_the_folder_is_the_users_config_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("TRUETILE_TABLES")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert tables.own_path(ARCH) == tmp_path / ".config/truetile/gfx942-304.json"
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other"))
    assert tables.own_path(ARCH).parent == tmp_path / "other/truetile"


def test_tritons_version_is_the_one_that_importing_it_gives():
    assert tables.installed_triton() == triton_version()


def test_a_later_field_at_its_default_leaves_a_rows_key_as_it_was():
    problem = tiles.Problem(rows=128, columns=64, depth=64)
    assert not {"short", "wide"} & set(tables.record(problem))
    assert tables.record(replace(problem, short=True)) == tables.record(problem) | {"short": True}


@pytest.mark.parametrize(
    ("tuned", "other", "shared"),
    [
        (Linear(rows=64, columns=12288, depth=4096), {"rows": 48}, True),
        (Linear(rows=64, columns=4096, depth=4096), {"rows": 48}, False),
        (Linear(rows=1, columns=4096, depth=4096, format="q4_k"), {"format": "q6_k"}, True),
        (Linear(rows=64, columns=4096, depth=4096, format="q4_k"), {"format": "q6_k"}, False),
        (Attention(queries=512, keys=512, q_heads=8, head_size=128, page_size=64), {"queries": 500, "keys": 640}, True),
        (Attention(queries=512, keys=512, q_heads=8, head_size=128, page_size=64), {"keys": 16384}, False),
    ],
)
def test_calls_share_a_row_where_the_rule_gives_them_one_plan(tuned, other, shared):
    arch = lookup("sm_90")
    asked = (next(call.questions(arch)) for call in (tuned, replace(tuned, **other)))
    first, second = (planner.tuned_as(problem, arch) for _, planner, problem in asked)
    assert (first == second) == shared
