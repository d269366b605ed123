"""What the programs of an attention launch are given to do: the work list, the dense order and the chiplet remap."""

import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
import triton
import triton.language as tl
from attention_kit import DTYPE, integers, running, starts, visible

import truetile
from truetile.ops.attention import dispatch, items, kernels, work
from truetile.ops.attention.arguments import Results, Sizes, revealed
from truetile.ops.attention.hopper.plan import LONE_PACE
from truetile.ops.attention.items import from_ranges, locate, to_ranges
from truetile.planning import Plan, ceil_div
from truetile.runtime.device import arch_of
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs

pytestmark = pytest.mark.usefixtures("poisoned")


@dataclass
class Launches:
    """What a call would have run. Only its work list is built."""

    lists: int = 0
    arguments: tuple = ()
    as_on_hopper: bool = False  # list for its scheduled kernel, which does not run in the interpreter

    def argument(self, kind):
        return next(value for value in self.arguments if isinstance(value, kind))


@pytest.fixture
def launches(monkeypatch, device):
    seen = Launches()

    def noting(kernel, programs, device, arch, plan, *arguments):
        if kernel is work.list_work:
            seen.lists += 1
            named = dict(zip(kernel.arg_names, arguments, strict=True))
            named |= {"units": 132, "PACE": LONE_PACE} if seen.as_on_hopper else {}
            launch(kernel, programs, device, arch, plan, *named.values())
        elif kernel is kernels.attend:
            seen.arguments, seen.plan = arguments, plan
            seen.work = arguments[kernel.arg_names.index("work")]
            seen.traits = arguments[kernel.arg_names.index("TRAITS")]

    monkeypatch.setattr(dispatch, "launch", noting)
    with running("pointers", device):
        yield seen


def entries_of(listed):
    header, width = items.HEADER.value, items.ENTRY.value
    rows = listed[header : header + width * listed[0].item()].view(-1, width).tolist()
    assert len(rows) == listed[0]
    return [items.Item(*row, None, None) for row in rows]


def list_paged(lengths, device, **options):
    queries, keys = map(list, zip(*lengths, strict=True))
    q, cache = (torch.zeros(shape, dtype=DTYPE, device=device) for shape in ((sum(queries), 4, 64), (1, 16, 1, 64)))
    table = torch.zeros((len(keys), ceil_div(max(keys), 16)), dtype=torch.int32, device=device)
    lists = truetile.WorkLists()
    truetile.paged_attention(
        q, cache, cache, table, integers(keys, device), starts(queries, device), work=lists, **options
    )
    (built,) = lists._built.values()
    return built


def skewed(rng, count):
    lengths = [(rng.choice([0, 1, 1, 1, 5, 40]), rng.choice([0, 1, 128, rng.randrange(400)])) for _ in range(count)]
    lengths += [(1, 50000), (3, rng.randrange(30000, 40000)), (20, 40000)][: rng.randint(1, 3)]
    rng.shuffle(lengths)
    return lengths


MASKS = [{"causal": True}, {"causal": False}, {"causal": True, "window": 3000}, {"causal": "top_left"}]


@pytest.mark.parametrize("seed", range(8))
def test_each_query_meets_each_key_that_it_sees_exactly_once(seed, launches, device):
    lengths, mask = skewed(random.Random(seed), 270 if seed == 0 else 3 * seed), MASKS[seed % 4]
    built = list_paged(lengths, device, **mask)
    firsts = starts([queries for queries, _ in lengths], "cpu").tolist()
    met = [torch.zeros(shape, dtype=torch.int8) for shape in lengths]
    finished, parts = Counter(), {}
    for item in entries_of(built.entries):
        (queries, keys), row = lengths[item.sequence], item.first_query - firsts[item.sequence]
        assert 0 <= row < row + item.queries <= min(queries, row + launches.plan.tokens)
        assert 0 <= item.begin <= item.end <= keys
        assert item.position == row + (0 if mask["causal"] == "top_left" else keys - queries)
        met[item.sequence][row : row + item.queries, item.begin : item.end] += 1
        for offset in range(item.queries):
            if item.slot == items.WHOLE.value:
                finished[item.first_query + offset] += 1
            else:
                parts.setdefault(item.first_query + offset, []).append((item.slot + offset, item.begin, item.end))
    for count, (queries, keys) in zip(met, lengths, strict=True):
        seen = visible(queries, keys, "cpu", **mask)
        assert (count[seen] == 1).all() and (count <= 1).all()

    merges = built.merges[: built.entries[1].item() * work.MERGE.value].view(-1, work.MERGE.value).tolist()
    assert merges or mask["causal"] == "top_left" or "window" in mask
    segments = launches.traits.numerics.segments
    for sequence, query, slot, step, count in merges:
        finished[query] += 1
        assert firsts[sequence] <= query < firsts[sequence + 1]
        slots, begins, ends = zip(*sorted(parts[query]), strict=True)
        assert slots == tuple(range(slot, slot + count * step, step))
        held = [(segments(begin + 1), segments(end)) for begin, end in zip(begins, ends, strict=True) if begin < end]
        assert held == [(held[0][0] + nth,) * 2 for nth in range(len(held))]  # one segment each, from left to right
    assert finished == Counter(range(firsts[-1]))
    slots = [slot for each in parts.values() for slot, *_ in each]
    assert len(set(slots)) == len(slots) and set(slots) <= set(range(len(launches.argument(Results).partial_values)))


@pytest.mark.parametrize("cap", [0, 2**12, 2**17, 2**19, 2**28])
def test_the_workspace_keeps_to_its_cap_and_beyond_it_sequences_fold(cap, launches, device):
    built = list_paged([(1, 60000), (1, 9), (4, 29000)], device, workspace_bytes=cap)
    results = launches.argument(Results)
    slots = len(results.partial_values)
    assert results.partial_values.nbytes + results.partial_softmax.nbytes <= cap or slots == 1
    split = [item for item in entries_of(built.entries) if item.slot != items.WHOLE.value]
    assert all(item.slot + item.queries <= slots for item in split)
    assert not split if cap <= 2**12 else split or cap < 2**19


def test_a_skewed_batch_is_balanced_and_an_even_one_is_not_split(launches, device):
    spans = [item.end - item.begin for item in entries_of(list_paged([(1, 32000)] + [(1, 100)] * 20, device).entries)]
    assert max(spans) <= 2048
    count = 8 * arch_of(device).compute_units
    assert len(entries_of(list_paged([(1, 2000)] * count, device).entries)) == count


@pytest.mark.parametrize(
    ("rounds", "keys", "others", "split"),
    [
        (0.97, 4000, [], False),
        (1.9, 4000, [], False),
        (0.97, 4000, [(0, 0)] * 20, False),  # a graph's padding
        (0.05, 200, [], False),
        (0.05, 4000, [], True),
        (1.1, 4000, [], True),  # the second round would leave memory idle
        (0.9, 4000, [(1, 30000)], True),
        (0.9, 4000, [(100, 100)], True),
    ],
)
def test_decodes_stay_whole_where_they_keep_memory_busy(rounds, keys, others, split, launches, device):
    launches.as_on_hopper = True
    built = list_paged([(1, keys)] * int(rounds * 132) + others, device)
    assert (built.entries[1].item() > 0) == split


def test_a_list_runs_long_tiles_first(launches, device):
    listed = entries_of(list_paged([(40, 40), (100, 100), (70, 70)], device).entries)
    assert list(dict.fromkeys(item.sequence for item in listed)) == [1, 2, 0]
    for sequence in range(3):
        ends = [item.end for item in listed if item.sequence == sequence]
        assert ends == sorted(ends, reverse=True)


def test_the_tiles_of_a_prompt_alternate_with_decodes(launches, device):
    order = [item.sequence for item in entries_of(list_paged([(1, 90), (100, 100), (1, 99)], device).entries)]
    assert order == [1, 2, 1, 0] + [1] * (ceil_div(100, launches.plan.tokens) - 2)


def test_tiles_outside_a_window_are_skipped(launches, device):
    for item in entries_of(list_paged([(100, 5000)], device, window=64, workspace_bytes=0).entries):
        assert (item.begin, item.end) == (item.position - 63, item.position + item.queries)


def test_padding_is_given_to_no_program(launches, device):
    q, k = (torch.zeros((3, 500, heads, 64), dtype=DTYPE, device=device) for heads in (4, 1))
    lengths = [500, 0, 17]
    truetile.attention(q, k, k, query_lengths=integers(lengths, device), key_lengths=integers(lengths, device))
    listed = entries_of(launches.work)
    assert len(listed) == sum(ceil_div(length, launches.plan.tokens) for length in lengths)
    assert all(item.first_query + item.queries <= item.end == lengths[item.sequence] for item in listed)


def test_layers_share_a_list_only_when_it_is_the_same(launches, device):
    q, cache = (torch.zeros(shape, dtype=DTYPE, device=device) for shape in ((2, 4, 64), (1, 16, 1, 64)))
    table, lengths, lists = integers([[0], [0]], device), integers([5, 9], device), truetile.WorkLists()
    for given, window, built in ((lengths, None, 1), (lengths, None, 1), (lengths, 4, 2), (lengths + 1, None, 3)):
        truetile.paged_attention(q, cache, cache, table, given, window=window, work=lists)
        assert launches.lists == built


def test_a_list_is_rebuilt_after_its_lengths_change_in_place(device):
    q, cache = (torch.zeros(shape, dtype=DTYPE, device=device) for shape in ((1, 4, 64), (1, 16, 1, 64)))
    cache[0, 0] = 8
    table, lengths, lists = integers([[0]], device), integers([2], device), truetile.WorkLists()
    for mean in (4, 2, 1):
        assert (truetile.paged_attention(q, cache, cache, table, lengths, work=lists) == mean).all()
        lengths *= 2
    assert len(lists._built) == 1


@torch.inference_mode()
def test_inference_tensors_share_a_list_though_they_have_no_version(launches, device):
    q, cache = (torch.zeros(shape, dtype=DTYPE, device=device) for shape in ((1, 4, 64), (1, 16, 1, 64)))
    table, lengths, lists = integers([[0]], device), integers([2], device), truetile.WorkLists()
    for _ in range(2):
        truetile.paged_attention(q, cache, cache, table, lengths, work=lists)
    assert launches.lists == 1


@triton.jit
def _locate_each(places, disguised, TRAITS: tl.constexpr, PLAN: tl.constexpr):
    await_inputs()
    item = locate(tl.program_id(0), None, revealed(disguised), TRAITS, PLAN)
    fields = (item.sequence, item.kv_head, item.first_query, item.end)
    for field in tl.static_range(4):
        tl.store(places + 4 * tl.program_id(0) + field, fields[field])


@pytest.mark.parametrize("keys", [50, 15000], ids=["one section", "several sections"])
def test_a_dense_masked_grid_covers_each_tile_once_with_long_ones_first(keys, launches, device):
    q, k = (torch.zeros(shape, dtype=DTYPE, device=device) for shape in ((3, 50, 12, 64), (3, keys, 3, 64)))
    truetile.attention(q, k, k, causal=True)
    plan = launches.plan
    tiles = [(batch, head, first) for batch in range(3) for head in range(3) for first in range(0, 50, plan.tokens)]
    places = torch.zeros((len(tiles), 4), dtype=torch.int32, device=device)
    arguments = places, launches.argument(Sizes), launches.traits, plan
    launch(_locate_each, len(tiles), device, arch_of(device), Plan(warps=1), *arguments)
    order = places.tolist()
    assert sorted(tuple(place[:3]) for place in order) == tiles
    for pair in {tile[:2] for tile in tiles}:
        ends = [end for *place, end in order if tuple(place[:2]) == pair]
        assert len(ends) > 1 and ends == sorted(ends, reverse=True)


def test_a_remapped_grid_keeps_each_heads_tiles_on_one_chiplet(launches, device):
    q = torch.zeros((2, 70, 4, 64), dtype=DTYPE, device=device)
    truetile.attention(q, q, q)
    plan = replace(launches.plan, chiplets=8)
    places = torch.zeros((8 * ceil_div(70, plan.tokens), 4), dtype=torch.int32, device=device)
    arguments = places, launches.argument(Sizes), launches.traits, plan
    launch(_locate_each, len(places), device, arch_of(device), Plan(warps=1), *arguments)
    assert len(places) > 8
    assert [len(places[chiplet::8, :2].unique(dim=0)) for chiplet in range(8)] == [1] * 8


@triton.jit
def _remap_each(there, back, MOST: tl.constexpr):
    """One program takes one count of chiplets, with every block count up to MOST."""
    await_inputs()
    chiplets, ids = tl.program_id(0) + 1, tl.arange(0, MOST)[None, :]
    for first in range(0, MOST, 16):
        programs = first + tl.arange(0, 16)[:, None] + 1
        place = (tl.program_id(0) * MOST + programs - 1) * MOST + ids
        tl.store(there + place, to_ranges(ids, programs, chiplets))
        tl.store(back + place, from_ranges(ids, programs, chiplets))


def test_the_remap_gives_each_chiplet_one_balanced_range_and_has_an_inverse(device):
    there, back = torch.zeros((2, 16, 512, 512), dtype=torch.int32, device=device)
    launch(_remap_each, 16, device, arch_of(device), Plan(warps=4), there, back, 512)
    there, back = there.cpu().long(), back.cpu().long()
    for chiplets in range(1, 17):
        by_chiplet = torch.cat([torch.arange(chiplet, 512, chiplets) for chiplet in range(chiplets)])
        for programs in range(1, 513):
            in_order = by_chiplet[by_chiplet < programs]
            assert torch.equal(there[chiplets - 1, programs - 1, in_order], torch.arange(programs))
            assert torch.equal(back[chiplets - 1, programs - 1, :programs], in_order)
