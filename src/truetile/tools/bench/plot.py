"""Draws each workload's ratio to its fastest peer."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from truetile.errors import InputError
from truetile.tools.bench.results import Results, by_group


def plot(suites: Mapping[str, Results], path: Path) -> bool:
    """One dot a workload, and a bar at each group's geometric mean. Returns whether there was anything to plot."""
    strips = {
        name if group == name else f"{name}: {group}": [row["ratio"] for row in rows]
        for name, suite in suites.items()
        for group, rows in by_group(suite["rows"]).items()
    }
    if not strips:
        return False
    try:
        from matplotlib import rc_context, ticker
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("the plot needs matplotlib: install it, or truetile's [test] extra") from None

    picture = Figure(figsize=(8, 1.2 + 0.25 * len(strips)), layout="constrained")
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
    picture.supxlabel("The fastest peer's time over ours. A dot is a workload, and a bar the geometric mean.", size=10)
    axes.set_title(", ".join(sorted({run["card"] for suite in suites.values() for run in suite["runs"]})))
    with rc_context({"svg.hashsalt": "truetile", "svg.fonttype": "none"}):  # the same results give the same file
        picture.savefig(path, metadata={"Date": None})
    return True
