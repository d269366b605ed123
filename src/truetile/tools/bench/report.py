"""Write the tables and the plot of the benchmarks page from the result files."""

import argparse
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from truetile.errors import InputError, TruetileError
from truetile.tools.bench import results
from truetile.tools.bench.console import figure, troubles
from truetile.tools.bench.results import Role, Row, microseconds
from truetile.tools.bench.suites import NAMES

MARK = "<!-- Everything below is written by `python -m truetile.tools.bench.report`. -->"
PLOT = "ratios.svg"
_MOST_ROWS, _WORST_FEW = 30, 5

Results = Mapping[str, Any]


def write_report(folder: Path, page: Path) -> None:
    try:
        method, mark, _ = page.read_text().partition(MARK)
    except OSError as error:
        raise InputError(f"--page {page} cannot be read ({error.strerror}): run from the repository's root") from None
    if not mark:
        raise InputError(f"--page {page} lacks the line that the results follow: add {MARK}")
    if not folder.is_dir():
        raise InputError(f"--results {folder} is not a folder: run from the repository's root")
    suites = {name: results.read(path) for name in NAMES if (path := folder / f"{name}.json").exists()}
    blocks = [method + MARK]
    if plot(suites, page.with_name(PLOT)):
        blocks.append(f"![Each workload's ratio to its fastest peer]({PLOT})")
    for name, suite in suites.items():
        blocks += [f"## {name}", *_section(suite)]
    if missing := [name for name in NAMES if name not in suites]:
        blocks.append(f"`{folder}` has no result file for: {', '.join(missing)}.")
    page.write_text("\n\n".join(blocks) + "\n")


def _section(suite: Results) -> list[str]:
    rows, blocks = suite["rows"], [_run_line(run) for run in suite["runs"]]
    verdicts = [
        (each["target"], each["bound"], _ratio(each["value"]), f"{each['workloads']} of {each['of']}", each["state"])
        for each in suite["verdicts"]
    ]
    blocks.append(_table(("Target", "At least", "Measured", "Workloads", "Verdict"), verdicts))
    contests = [row for row in rows if "entries" in row]
    if len(contests) > _MOST_ROWS:
        groups = _by_group(contests)
        header = ["Group", "Workloads", "Geometric mean", "Lowest", "Highest", "Below 1"]
        blocks.append(_table(header, [_summary(group, members) for group, members in groups.items()]))
        blocks.append(f"The worst {_WORST_FEW} of each group:")
        contests = [row for group in groups.values() for row in sorted(group, key=itemgetter("ratio"))[:_WORST_FEW]]
    if contests:
        blocks.append(_times(contests))
    if decodes := [row for row in rows if "tokens_a_second" in row]:
        header = ["Workload", "Tokens/s", "Weights read, TB/s", "Compiles after loading"]
        blocks.append(_table(header, map(_decode_cells, decodes)))
    failures = [
        f"- {name} failed on {', '.join(where) if len(where) <= 3 else f'{len(where)} workloads'}: "
        f"`{trouble.replace('`', '')}`"
        for (name, trouble), where in troubles(rows).items()
    ]
    return blocks + ["\n".join(failures)] * bool(failures)


def _run_line(run: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"`{run['command']}` on one {run['card']} that read {run['bandwidth'] / 1e12:.2f} TB/s, with {versions}."


def _times(rows: Sequence[Row]) -> str:
    entries = [item for row in rows for item in row["entries"].items()]
    names = list(dict.fromkeys(name for name, entry in sorted(entries, key=lambda item: item[1]["role"] == Role.PEER)))

    def cells(row: Row) -> list[str]:
        failed = [name for name, entry in row["entries"].items() if "failure" in entry]
        times = ["failed" if name in failed else figure(microseconds(row, name)) for name in names]
        own = microseconds(row)
        rates = [own and row[amount] / own / 1e6 for amount in ("flops", "bytes")]
        return [row["name"], _ratio(row["ratio"]), *times, *map(figure, rates)]

    return _table(
        ("Workload", "Ratio", *(f"{name}, us" for name in names), "Our TFLOP/s", "Our TB/s"), map(cells, rows)
    )


def _decode_cells(row: Row) -> tuple[Any, ...]:
    speed = row["tokens_a_second"]
    return row["name"], figure(speed), figure(speed * row["bytes"] / 1e12), row["late_compiles"]


def _by_group(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """The rows that have a ratio."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row["ratio"] is not None:
            groups.setdefault(row["group"], []).append(row)
    return groups


def _summary(group: str, rows: Sequence[Row]) -> tuple[Any, ...]:
    ratios = [row["ratio"] for row in rows]
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return group, len(rows), *map(_ratio, figures), sum(ratio < 1 for ratio in ratios)


def _ratio(value: float | None) -> str:
    """With a third decimal, so that a near miss is not rounded up to its target."""
    return "-" if value is None else f"{value:.3f}"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def plot(suites: Mapping[str, Results], path: Path) -> bool:
    """One dot a workload, and a bar at each group's geometric mean. Returns whether there was anything to plot."""
    strips = {
        name if group == name else f"{name}: {group}": [row["ratio"] for row in rows]
        for name, suite in suites.items()
        for group, rows in _by_group(suite["rows"]).items()
    }
    if not strips:
        return False
    try:
        from matplotlib import rc_context, ticker
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("the plot needs matplotlib: install it, or truetile's [test] extra") from None

    picture = Figure(figsize=(8, 1.2 + 0.4 * len(strips)), layout="constrained")
    axes = picture.subplots()
    axes.axvline(1, color="gray", linewidth=1)
    for line, ratios in enumerate(strips.values()):
        heights = [line + 0.5 * ((i + 0.5) / len(ratios) - 0.5) for i in range(len(ratios))]
        axes.scatter(ratios, heights, s=12, c=["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios])
        axes.vlines(statistics.geometric_mean(ratios), line - 0.35, line + 0.35, color="black")
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.2, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_yticks(range(len(strips)), list(strips))
    axes.invert_yaxis()
    axes.set_xlabel("The fastest peer's time over ours. A dot is a workload, and a bar the geometric mean.")
    axes.set_title(", ".join(sorted({run["card"] for suite in suites.values() for run in suite["runs"]})))
    with rc_context({"svg.hashsalt": "truetile", "svg.fonttype": "none"}):  # the same results give the same file
        picture.savefig(path, metadata={"Date": None})
    return True


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m truetile.tools.bench.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("benchmarks/results"))
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"))
    options = parser.parse_args(arguments)
    try:
        write_report(options.results, options.page)
    except TruetileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
