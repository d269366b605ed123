"""The host's work in a step does not grow with the context or the queue. It is counted, and never timed."""

import runpy
import sys
import tracemalloc
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import truetile
from truetile.engine.drafts import Lookup
from truetile.engine.generation import Chunk, Generation
from truetile.engine.sampling import Sampling

pytestmark = pytest.mark.usefixtures("references")

scaling = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "scaling.py")))
make = partial(scaling.hollow_engine, 16, vocabulary=256, max_batch=8)
decoding = partial(scaling.decoding, batch=2, steps=24)


def lines_run(work):
    package, before, lines = str(Path(truetile.__file__).parent), sys.gettrace(), 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count if frame.f_code.co_filename.startswith(package) else None

    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before)
    return lines


def scratch_bytes(work):
    """What it allocates and frees again, at most. A copy of a sequence shows here, though it is one line."""
    tracemalloc.start()
    try:
        work()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - kept


STEPS = {
    "plain": lambda size: decoding(make(), size),
    "hybrid": lambda size: decoding(make(hybrid=True), size),
    "stops and log-probabilities": lambda size: decoding(make(), size, stop="w1 x", logprobs=2),
    "penalties": lambda size: decoding(make(), size, sampling=scaling.PENALTIES),
    "a draft model": lambda size: decoding(make(draft="model"), size, steps=12),
    "a long prompt waiting": lambda size: scaling.blocked(make, size, steps=24),
    "many prompts waiting": lambda size: decoding(make(), 16, batch=8, waiting=size // 16),
}


@pytest.mark.parametrize("case", STEPS)
def test_steps_cost_the_same_at_ten_times_the_size(case):
    usual, tenfold = (STEPS[case](size) for size in (1600, 16000))
    assert lines_run(tenfold) < 1.1 * lines_run(usual)
    assert scratch_bytes(tenfold) < scratch_bytes(usual) + 2 * 16000  # half of one sequence as int32


WHOLES = {
    "a prompt": (1000, lambda size: scaling.reading(make(chunk_tokens=64), size)),
    "a hybrid's prompt": (1000, lambda size: scaling.reading(make(hybrid=True, chunk_tokens=64), size)),
    "a reply with lookup": (30, lambda size: scaling.reading(make(draft="lookup"), 8, 1, size)),
    "submitted prompts": (80, lambda size: scaling.reading(make(), 2, size, 2)),
    "generated prompts": (16, lambda size: scaling.generating(make(), size)),
    "cancellations": (50, lambda size: scaling.cancelling(make(), size)),
}


@pytest.mark.parametrize("case", WHOLES)
def test_ten_times_the_size_is_ten_times_the_work(case):
    size, prepare = WHOLES[case]
    assert lines_run(prepare(10 * size)) < 11 * lines_run(prepare(size))


def test_only_the_rows_of_a_page_table_that_changed_are_staged():
    inputs = make()._runner.inputs
    same, growing = Chunk([0], 0, (1, 2), Sampling()), Chunk([0], 0, (3,), Sampling())
    inputs.send([same, growing])
    inputs._host["page_table"][0, 1] = 9
    inputs.send([same, growing._replace(pages=(3, 4))])
    assert inputs.decode_views(2)[0].page_table[:, :2].tolist() == [[1, 9], [3, 4]]


def test_a_lookup_keeps_no_index_of_a_sequence_that_has_ended():
    lookup, (ended, going) = Lookup(), (Generation([1, 2, 3, 4], 4, 9, Sampling()) for _ in range(2))
    lookup.propose({ended: 1, going: 1})
    ended.finish_reason = "stop"
    lookup.propose({})
    assert list(lookup._indexes) == [going]
