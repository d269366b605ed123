"""What the harness prints."""

from collections.abc import Iterable

from truetile.tools.bench.results import OURS, Role, Row, Verdict, microseconds, named, ratio

_BEST_FEW = 4


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def row_lines(row: Row) -> list[str]:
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
    value = "-" if verdict["value"] is None else f"{verdict['value']:.3f}"
    counts = f"{verdict['workloads']} of {verdict['of']}"
    return f"{verdict['state']:<10} {value:>6} (at least {verdict['bound']}; {counts}) {verdict['target']}"
