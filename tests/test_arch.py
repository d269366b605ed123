"""Chips as data, and the numerics that follow from them."""

import random
from dataclasses import replace

import pytest

from truetile.arch import CHIPS, Family, lookup
from truetile.errors import UnsupportedError
from truetile.numerics import CACHE_ZONES, AttentionNumerics, attention_numerics


def test_a_card_brings_its_own_count_and_features_are_dropped():
    assert lookup("gfx942:sramecc+:xnack-") == CHIPS["gfx942"]
    assert lookup("sm_90", 114) == replace(CHIPS["sm_90"], compute_units=114)
    assert (lookup("gfx942", 304).chiplets, lookup("gfx942", 80).chiplets) == (8, 4)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("gfx908", Family.CDNA),
        ("gfx1032", Family.RDNA2),
        ("gfx1103", Family.RDNA),
        ("gfx1150", Family.RDNA),
        ("gfx1200", Family.RDNA),
        ("gfx1251", Family.GFX125),
        ("sm_87", Family.AMPERE),
        ("sm_103", Family.BLACKWELL),
        ("sm_121", Family.AMPERE),
    ],
)
def test_an_unknown_chip_gets_the_least_of_its_family(name, family):
    chip = lookup(name)
    assert (chip.name, chip.family, chip.known) == (name, family, False)
    assert not (chip.copy_engine or chip.gluon or chip.stream_hint)
    assert chip.shared_bytes == min(known.shared_bytes for known in CHIPS.values() if known.family is family)
    assert chip.is_rdna35 == (name == "gfx1150")
    assert (chip.few_row_waves == CHIPS["gfx1151"].few_row_waves) == chip.is_rdna35


@pytest.mark.parametrize("name", ["sm_75", "gfx803", "", "H100", "sm_90 ", "gfx"])
def test_an_unsupported_chip_is_named(name):
    with pytest.raises(UnsupportedError, match=repr(name)):
        lookup(name)


def test_segments_agree_with_a_walk_over_the_keys():
    numerics, bounds = AttentionNumerics(64, CACHE_ZONES), [0]
    while bounds[-1] < 100_000:
        bounds.append(bounds[-1] + next(length for start, length in reversed(CACHE_ZONES) if start <= bounds[-1]))
    assert {start for start, _ in CACHE_ZONES} <= set(bounds)
    for count, bound in enumerate(bounds):
        assert (numerics.segments(bound), numerics.segments(bound + 1)) == (count, count + 1)


def test_without_zones_all_keys_are_one_segment():
    assert [AttentionNumerics(64).segments(keys) for keys in (0, 1, 10**6)] == [0, 1, 1]


@pytest.mark.parametrize("chip", CHIPS.values(), ids=CHIPS)
def test_key_tiles_never_straddle_a_segment_or_follow_the_card(chip):
    chance = random.Random(0)
    for _ in range(100):
        sizes = (chance.choice([2, 4]), chance.randrange(8, 513, 8), chance.randrange(8, 513, 8))
        numerics = attention_numerics(chip, *sizes, cached=True)
        assert numerics.zones
        assert all(start % numerics.key_tile == length % numerics.key_tile == 0 for start, length in numerics.zones)
        assert numerics == attention_numerics(lookup(chip.name, chance.randint(1, 400)), *sizes, cached=True)
