"""Rows as Markdown, CSV, JSON or JSON lines. Each is printed when its test ends, so a stopped run keeps them."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from truetile.tools.model_bench.trials import Trial

Row = dict[str, Any]


class Output(StrEnum):
    MARKDOWN = "md"
    CSV = "csv"
    JSON = "json"
    JSON_LINES = "jsonl"


class _Column(NamedTuple):
    title: str
    width: int  # negative to align left
    cell: Callable[[Row], str]


def print_rows(rows: Iterable[Row], output: Output, models: Sequence[str], trials: Sequence[Trial]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    printed = 0
    try:
        for row in rows:
            if output is Output.MARKDOWN:
                _print_markdown(row, _columns(row, models, trials), first=printed == 0)
            elif output is Output.CSV:
                scalars = {name: value for name, value in row.items() if not isinstance(value, list)}
                writer.writerows([scalars.values()] if printed else [scalars.keys(), scalars.values()])
            elif output is Output.JSON:
                print(",\n" if printed else "[\n", json.dumps(row), sep="", end="")
            else:
                print(json.dumps(row))
            printed += 1
            sys.stdout.flush()
    finally:
        if output is Output.JSON and printed:
            print("\n]")


def _print_markdown(row: Row, columns: Sequence[_Column], first: bool) -> None:
    widths = [column.width for column in columns]
    rules = ["-" * -width if width < 0 else "-" * (width - 1) + ":" for width in widths]
    cells = [column.cell(row) for column in columns]
    for line in [[column.title for column in columns], rules, cells] if first else [cells]:
        padded = (text.ljust(-width).rjust(width) for text, width in zip(line, widths, strict=True))
        print("|", " | ".join(padded), "|")


def _columns(row: Row, models: Sequence[str], trials: Sequence[Trial]) -> list[_Column]:
    labels = {model: re.split(r"[/\\]", model.rstrip("/\\"))[-1] for model in models}
    if len(set(labels.values())) < len(labels):
        labels = {model: model for model in models}
    model = _Column("model", -max(5, *map(len, labels.values())), lambda row: labels[row["model_filename"]])
    test = [_Column("test", max(len(trial.name) + 1 for trial in trials), lambda row: row["test"])]
    if any(trial.streams > 1 for trial in trials):
        test.insert(0, _Column("streams", 7, lambda row: str(row["n_streams"])))
    if "ratio" in row:
        return [
            model,
            *test,
            _Column("baseline t/s", 20, _speed),
            _Column("candidate t/s", 20, lambda row: _speed(row, "candidate_")),
            _Column("ratio", 6, lambda row: f"{row['ratio']:.3f}"),
            _Column("spread", 14, lambda row: f"{row['lowest_ratio']:.3f} to {row['highest_ratio']:.3f}"),
            _Column("tokens", -6, lambda row: "same" if row["same_tokens"] else "DIFFER"),
        ]
    return [
        model,
        _Column("size", 10, lambda row: _scaled(row["model_size"], (2**20, "MiB"), (2**30, "GiB"))),
        _Column("params", 8, lambda row: _scaled(row["model_n_params"], (10**6, "M"), (10**9, "B"))),
        _Column("backend", -7, lambda row: row["backends"]),
        *test,
        _Column("t/s", 20, _speed),
        _Column("bandwidth", 9, lambda row: f"{row['bandwidth_share']:.0%}" if row["bandwidth_share"] else "-"),
    ]


def _speed(row: Row, prefix: str = "") -> str:
    return f"{row[prefix + 'avg_ts']:.2f} ± {row[prefix + 'stddev_ts']:.2f}"


def _scaled(value: int, small: tuple[int, str], large: tuple[int, str]) -> str:
    unit, name = large if value >= large[0] else small
    return f"{value / unit:.2f} {name}"
