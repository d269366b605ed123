"""What the harness prints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truetile.tools.bench.results import OURS, Role, Row, Verdict, microseconds, named, ratio, tokens_a_second

LAUNCH_COLUMNS = ("Launch", "Count", "Total, us", "Share", "Own, us each", "Gap, us each", "Overlap, us each")
_BEST_FEW = 4


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def fine_figure(ratio: float | None) -> str:
    """With a third decimal, so that a near miss is not rounded up to its target."""
    return "-" if ratio is None else f"{ratio:.3f}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """In Markdown."""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def limits_of(run: Mapping[str, Any]) -> str:
    rate = f" and multiplied at {run['matrix_rate'] / 1e12:.0f} TFLOP/s" if "matrix_rate" in run else ""
    return f"read {run['bandwidth'] / 1e12:.2f} TB/s{rate}"


def step_line(row: Row) -> str:
    launches, gaps = (sum(each[key] for each in row["launches"]) for key in ("count", "gap_us"))
    return (
        f"{row['name']}: a step takes {figure(row['step_us'])} us in {launches:.0f} launches, and {figure(gaps)} us of "
        f"that are gaps. Without the profiler it takes {figure(row['wall_us'])} us by the wall clock."
    )


def launch_cells(row: Row) -> list[tuple[str, ...]]:
    """A profile's lines, under `LAUNCH_COLUMNS`."""
    lines = []
    for launch in row["launches"]:
        total = launch["own_us"] + launch["gap_us"]
        each = (figure(launch[key] / launch["count"]) for key in ("own_us", "gap_us", "overlap_us"))
        lines.append((launch["name"], f"{launch['count']:.3g}", figure(total), f"{total / row['step_us']:.1%}", *each))
    return lines


def row_lines(row: Row) -> list[str]:
    if "launches" in row:
        cells = [LAUNCH_COLUMNS, *launch_cells(row)]
        widths = [len(title) + 2 for title in LAUNCH_COLUMNS[1:]]
        return [step_line(row), *("".join(map(str.rjust, rest, widths)) + f"  {name}" for name, *rest in cells)]
    if "tokens" in row:
        (peer,) = named(row, Role.PEER)
        speeds = ", ".join(f"{name} {figure(tokens_a_second(row, name))}" for name in (OURS, peer))
        return [
            f"{figure(ratio(row)):>5}x {row['name']}: {speeds} tokens/s ({row['entries'][peer].get('setting', '-')})"
        ]
    if "entries" not in row:
        facts = {key: value for key, value in row.items() if key not in ("name", "group")}
        return [f"{row['name']}: " + ", ".join(f"{key} {value}" for key, value in facts.items())]
    candidates = named(row, Role.CANDIDATE)
    times = (f"{name} {figure(microseconds(row, name))}" for name in row["entries"] if name not in candidates)
    timed = sorted((time, name) for name in candidates if (time := microseconds(row, name)) is not None)
    default = " ".join(plan["plan"] for plan in row["entries"][OURS].get("plans", ())).split()
    lines = [f"{figure(ratio(row)):>5}x {row['name']}: {', '.join(times)} us"]
    if candidates:
        lines.append(f"{'default':>17} {' '.join(default)}")
    for time, name in timed[:_BEST_FEW]:
        changes = " ".join(word for word in name.split() if word not in default)
        lines.append(f"{figure(ratio(row, ours=name)):>8}x {figure(time):>7} {changes}")
    return lines


def troubles(rows: Iterable[Row]) -> dict[tuple[str, str], list[str]]:
    """The workloads on which each (contender, trouble) happened."""
    found: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for name, entry in {"the workload": row, **row.get("entries", {})}.items():
            trouble = "its bits differ from the default plan's" if entry.get("same_bits") is False else None
            if trouble := entry.get("failure", trouble):
                found.setdefault((name, trouble), []).append(row["name"])
    return found


def trouble_lines(rows: Iterable[Row]) -> list[str]:
    return [
        f"FAILED {name}, on {where[0]}{f' and {len(where) - 1} more' if where[1:] else ''}: {trouble}"
        for (name, trouble), where in troubles(rows).items()
    ]


def verdict_line(verdict: Verdict) -> str:
    value = fine_figure(verdict["value"])
    counts = f"{verdict['workloads']} of {verdict['of']}"
    return f"{verdict['state']:<10} {value:>6} (at least {verdict['bound']}; {counts}) {verdict['target']}"
