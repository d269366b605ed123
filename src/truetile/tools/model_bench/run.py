"""Running the tests on one model, or on two in turn."""

from collections.abc import Iterator, Sequence

from truetile.tools.model_bench.printing import Row
from truetile.tools.model_bench.rows import Subject, compared, row_of
from truetile.tools.model_bench.timing import expect_fit, run_trial
from truetile.tools.model_bench.trials import Trial


def measure(subjects: Sequence[Subject], trials: Sequence[Trial], repetitions: int, warm_up: bool) -> Iterator[Row]:
    """A row for each test. Two subjects alternate within it, since a card slows as it heats."""
    for subject in subjects:
        expect_fit(subject.engine, trials)
    for trial in trials:
        rounds = [
            [run_trial(subject.engine, trial, repetition) for subject in subjects]
            for repetition in range(-1 if warm_up else 0, repetitions)
        ]
        samples = zip(*rounds[-repetitions:], strict=True)
        rows = [row_of(subject, trial, own) for subject, own in zip(subjects, samples, strict=True)]
        yield rows[0] if len(rows) == 1 else compared(*rows)
