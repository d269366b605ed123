"""Result files, ratios and verdicts.

A file holds `runs` (card, versions, command, bandwidth, matrix rate), `verdicts` and `rows`. A row names its run, and
has an entry for each contender with its `role` and either its median `us` or its `failure`.
"""

import json
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

from truetile.errors import InputError
from truetile.tools.console import abridged

Row = dict[str, Any]
Verdict = dict[str, Any]
Results = Mapping[str, Any]  # what a file holds

OURS = "ours"


class Role(StrEnum):
    OURS = "ours"  # the figure that a row's ratio is about
    ALSO = "also"  # ours, called in another way
    CANDIDATE = "candidate"  # ours, under a plan that the rule did not pick
    PEER = "peer"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {abridged(str(error))}"


def microseconds(row: Row | None, name: str = OURS) -> float | None:
    return (row or {}).get("entries", {}).get(name, {}).get("us")


def tokens_a_second(row: Row, name: str) -> float | None:
    """Of a row that counts a whole model's `tokens`."""
    time = microseconds(row, name)
    return time and 1e6 * row["tokens"] / time


def named(row: Row | None, role: Role) -> list[str]:
    return [name for name, entry in (row or {}).get("entries", {}).items() if entry["role"] == role]


def ratio(row: Row | None, against: Collection[str] | None = None, ours: str = OURS) -> float | None:
    """The fastest rival's time over ours, so that above 1 we win.

    The rivals are the peers that ran, or `against`. If one of those did not run, it might have won: no ratio.
    """
    times = [microseconds(row, name) for name in (named(row, Role.PEER) if against is None else against)]
    known, own = [time for time in times if time is not None], microseconds(row, ours)
    if own is None or not known or (against is not None and len(known) < len(times)):
        return None
    return min(known) / own


def by_group(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """The rows that have a ratio."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row["ratio"] is not None:
            groups.setdefault(row["group"], []).append(row)
    return groups


def lowest(target: str, bound: float, values: Iterable[float | None]) -> Verdict:
    """Whether every value reaches the bound. None stands for a workload that has no figure."""
    return _verdict(f"{target}: lowest", bound, list(values), min)


def geometric_mean(target: str, bound: float, values: Iterable[float | None]) -> Verdict:
    return _verdict(f"{target}: geometric mean", bound, list(values), statistics.geometric_mean)


def _verdict(target: str, bound: float, values: Sequence[float | None], statistic: Any) -> Verdict:
    known = [value for value in values if value is not None]
    value = statistic(known) if known else None
    complete = bool(known) and len(known) == len(values)
    if value is not None and value < bound and (complete or statistic is min):
        state = "missed"
    else:
        state = "met" if complete else "incomplete"
    figures = {"value": value and round(value, 4), "workloads": len(known), "of": len(values)}
    return {"target": target, "bound": bound, "state": state} | figures


def path_of(folder: Path, suite: str, sweep: bool) -> Path:
    return folder / f"{suite}{'-sweep' * sweep}.json"


def read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text())
        return {key: content[key] for key in ("runs", "verdicts", "rows")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a result file ({one_line(error)}): move it away") from None


def read_all(folder: Path, suites: Iterable[str], sweep: bool = False) -> dict[str, Results]:
    """Of the suites that have a file."""
    return {suite: read(path) for suite in suites if (path := path_of(folder, suite, sweep)).exists()}


class ResultFile:
    """A suite's results. New rows replace those of the same name, so a suite can be run in parts.

    It keeps the rows of `names` in that order, or without them every row in the order that it came.
    """

    def __init__(self, path: Path, names: Sequence[str] | None) -> None:
        self.path, self.names = path, names
        old = read(path) if path.exists() else {"runs": [], "rows": []}
        self.rows = {row["name"]: row | {"run": old["runs"][row["run"]]} for row in old["rows"]}

    def add(self, row: Row, run: Mapping[str, Any]) -> None:
        value = ratio(row)
        self.rows[row["name"]] = row | {"ratio": value and round(value, 4), "run": run}

    def write(self, verdicts: Sequence[Verdict]) -> None:
        rows = [self.rows[name] for name in self.names or self.rows if name in self.rows]
        runs: list[Any] = []
        for row in rows:
            if row["run"] not in runs:
                runs.append(row["run"])
        parts = {"runs": runs, "verdicts": verdicts, "rows": [row | {"run": runs.index(row["run"])} for row in rows]}
        # A line an item keeps diffs readable, and the rename keeps the file whole if the run is killed.
        lists = (f'"{key}": [\n' + ",\n".join(map(json.dumps, items)) + "\n]" for key, items in parts.items())
        draft = self.path.with_suffix(".part")
        draft.write_text("{" + ",\n".join(lists) + "}\n")
        draft.replace(self.path)
