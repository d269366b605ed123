"""Write the tables and the plot of the benchmarks page from the result files."""

import argparse
import statistics
import sys
from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from truetile.errors import InputError
from truetile.tools.bench import command, results
from truetile.tools.bench.console import (
    LAUNCH_COLUMNS,
    figure,
    fine_figure,
    launch_cells,
    limits_of,
    step_line,
    table,
    troubles,
)
from truetile.tools.bench.plot import plot
from truetile.tools.bench.ranking import ranking
from truetile.tools.bench.results import OURS, Results, Role, Row, Verdict, by_group, microseconds, tokens_a_second
from truetile.tools.bench.suites import COMPETING_NAMES, MODEL_NAMES, NAMES

MARK = "<!-- Everything below is written by `python -m truetile.tools.bench.report`. -->"
PLOT = "ratios.svg"
_MOST_ROWS, _WORST_FEW, _MOST_LAUNCHES, _RANKED_EACH = 30, 5, 12, 3


def write_report(folder: Path, page: Path) -> None:
    try:
        method, mark, _ = page.read_text().partition(MARK)
    except OSError as error:
        raise InputError(f"--page {page} cannot be read ({error.strerror}): run from the repository's root") from None
    if not mark:
        raise InputError(f"--page {page} lacks the line that the results follow: add {MARK}")
    if not folder.is_dir():
        raise InputError(f"--results {folder} is not a folder: run from the repository's root")
    names = (*NAMES, *MODEL_NAMES)
    suites = results.read_all(folder, names)
    blocks = [method + MARK]
    if plot({name: suite for name, suite in suites.items() if name in COMPETING_NAMES}, page.with_name(PLOT)):
        blocks.append(f"![Each workload's ratio to its fastest peer]({PLOT})")
    for name, suite in suites.items():
        blocks += [f"## {name}", *_section(suite)]
    if ranked := ranking(suites, _RANKED_EACH):
        blocks += ["## By time lost", f"The {_RANKED_EACH} workloads of each suite that lose most:", ranked]
    if missing := [name for name in names if name not in suites]:
        blocks.append(f"`{folder}` has no result file for: {', '.join(missing)}.")
    page.write_text("\n\n".join(blocks) + "\n")


def _section(suite: Results) -> list[str]:
    rows, blocks = suite["rows"], [_run_line(run) for run in suite["runs"]]
    if verdicts := suite["verdicts"]:
        blocks.append(table(("Target", "At least", "Measured", "Workloads", "Verdict"), map(_verdict_cells, verdicts)))
    if models := [row for row in rows if "tokens" in row]:
        (peer,) = results.named(models[0], Role.PEER)
        header = ["Workload", "Ratio", "Our tokens/s", f"Tokens/s of {peer}", "Its best setting", "Card"]
        blocks.append(table(header, ((*_model_cells(row), suite["runs"][row["run"]]["card"]) for row in models)))
    for row in (row for row in rows if "launches" in row):
        blocks += [step_line(row), table(LAUNCH_COLUMNS, launch_cells(row)[:_MOST_LAUNCHES])]
    contests = [row for row in rows if "entries" in row and "tokens" not in row]
    if len(contests) > _MOST_ROWS:
        groups = by_group(contests)
        header = ["Group", "Workloads", "Geometric mean", "Lowest", "Highest", "Below 1"]
        blocks.append(table(header, [_summary(group, members) for group, members in groups.items()]))
        blocks.append(f"The worst {_WORST_FEW} of each group:")
        contests = [row for group in groups.values() for row in sorted(group, key=itemgetter("ratio"))[:_WORST_FEW]]
    if contests:
        blocks.append(_times(contests))
    if decodes := [row for row in rows if "tokens_a_second" in row]:
        header = ["Workload", "Tokens/s", "Weights read, TB/s", "Compiles after loading"]
        blocks.append(table(header, map(_decode_cells, decodes)))
    failures = [
        f"- {name} failed on {', '.join(where) if len(where) <= 3 else f'{len(where)} workloads'}: "
        f"`{trouble.replace('`', '')}`"
        for (name, trouble), where in troubles(rows).items()
    ]
    return blocks + ["\n".join(failures)] * bool(failures)


def _run_line(run: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"`{run['command']}` on one {run['card']} that {limits_of(run)}, with {versions}."


def _times(rows: Sequence[Row]) -> str:
    entries = [item for row in rows for item in row["entries"].items()]
    names = list(dict.fromkeys(name for name, entry in sorted(entries, key=lambda item: item[1]["role"] == Role.PEER)))

    def cells(row: Row) -> list[str]:
        failed = [name for name, entry in row["entries"].items() if "failure" in entry]
        times = ["failed" if name in failed else figure(microseconds(row, name)) for name in names]
        own = microseconds(row)
        rates = [own and row[amount] / own / 1e6 for amount in ("flops", "bytes")]
        return [row["name"], fine_figure(row["ratio"]), *times, *map(figure, rates)]

    return table(("Workload", "Ratio", *(f"{name}, us" for name in names), "Our TFLOP/s", "Our TB/s"), map(cells, rows))


def _verdict_cells(verdict: Verdict) -> tuple[Any, ...]:
    counts = f"{verdict['workloads']} of {verdict['of']}"
    return verdict["target"], verdict["bound"], fine_figure(verdict["value"]), counts, verdict["state"]


def _model_cells(row: Row) -> tuple[str, ...]:
    (peer,) = results.named(row, Role.PEER)
    speeds = (figure(tokens_a_second(row, name)) for name in (OURS, peer))
    return row["name"], fine_figure(row["ratio"]), *speeds, row["entries"][peer].get("setting", "-")


def _decode_cells(row: Row) -> tuple[Any, ...]:
    speed = row["tokens_a_second"]
    return row["name"], figure(speed), figure(speed * row["bytes"] / 1e12), row["late_compiles"]


def _summary(group: str, rows: Sequence[Row]) -> tuple[Any, ...]:
    ratios = [row["ratio"] for row in rows]
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return group, len(rows), *map(fine_figure, figures), sum(ratio < 1 for ratio in ratios)


@command.reporting_errors
def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m truetile.tools.bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=command.RESULTS)
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"))
    options = parser.parse_args(arguments)
    write_report(options.results, options.page)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
