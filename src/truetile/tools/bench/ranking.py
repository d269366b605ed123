"""List the workloads of the result files by the time that they lose, and the targets and aims that are not met."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from truetile.errors import InputError
from truetile.tools.bench import command, results
from truetile.tools.bench.console import figure, fine_figure, table, verdict_line
from truetile.tools.bench.limits import Limit, limit_of, our_microseconds
from truetile.tools.bench.results import Results
from truetile.tools.bench.suites import COMPETING_NAMES, MODEL_NAMES, NAMES

_HEADER = ("Workload", "Ours, us", "Lost to the limit, us", "Share of the limit", "Ratio", "Lost to the peer, us")


class Standing(NamedTuple):
    name: str
    microseconds: float
    ratio: float | None
    limit: Limit | None

    @property
    def lost(self) -> float:
        return -math.inf if self.limit is None else self.microseconds - self.limit.microseconds

    def cells(self) -> tuple[str, ...]:
        own, limit = self.microseconds, self.limit
        to_limit = ("-", "-") if limit is None else (figure(self.lost), f"{limit.microseconds / own:.0%} {limit.name}")
        to_peer = own * (1 - self.ratio) if self.ratio is not None and self.ratio < 1 else None
        return self.name, figure(own), *to_limit, fine_figure(self.ratio), figure(to_peer)


def ranking(suites: Mapping[str, Results], each: int | None = None) -> str:
    """A table of each suite's worst workloads, or of all, by how much longer they take than the card's limit allows.

    It is empty if nothing was timed.
    """
    kept: list[Standing] = []
    for name in (name for name in suites if name in COMPETING_NAMES):
        runs, rows = suites[name]["runs"], suites[name]["rows"]
        standings = [
            Standing(f"{name}: {row['name']}", own, row["ratio"], limit_of(row, runs[row["run"]]))
            for row in rows
            if (own := our_microseconds(row)) is not None
        ]
        kept += _worst_first(standings)[:each]
    return table(_HEADER, map(Standing.cells, _worst_first(kept))) if kept else ""


def _worst_first(standings: Sequence[Standing]) -> list[Standing]:
    return sorted(standings, key=lambda standing: -standing.lost)


@command.reporting_errors
def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m truetile.tools.bench.ranking", description=__doc__)
    parser.add_argument("--results", type=Path, default=command.RESULTS)
    parser.add_argument("--each", type=int, metavar="N", help="only the N worst workloads of each suite")
    options = parser.parse_args(arguments)
    command.expect_positive(vars(options), "each")
    suites = results.read_all(options.results, names := (*NAMES, *MODEL_NAMES))
    if not suites:
        raise InputError(f"--results {options.results} holds no suite's result file: run a suite first")
    print(ranking(suites, options.each) or "No workload was timed.", end="\n\n")
    verdicts = [(name, verdict) for name, suite in suites.items() for verdict in suite["verdicts"]]
    for state in ("missed", "incomplete"):
        for name, verdict in (pair for pair in verdicts if pair[1]["state"] == state):
            print(verdict_line(verdict | {"target": f"{name}: {verdict['target']}"}))
    print(f"{sum(verdict['state'] == 'met' for _, verdict in verdicts)} of {len(verdicts)} targets and aims are met.")
    if missing := [name for name in names if name not in suites]:
        print(f"There is no result file for: {', '.join(missing)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
