"""An explanation for a person to read."""

from collections.abc import Iterator

from truetile.tools.explain.report import Report

_EVIDENCE = {
    "measured": "measured on this kind of chip",
    "borrowed": "borrowed from others' measurements of their own kernels",
    "default": "a default, with no measurement on record",
}


def lines(report: Report) -> Iterator[str]:
    chip = report["arch"]
    unknown = "" if chip["known"] else f" (not in the chip table: planned as a modest {chip['family']} chip)"
    yield f"{chip['name']}{unknown}, {chip['compute_units']} compute units, Triton {chip['triton']}"
    yield from (f"tuning table {path}" for path in chip["tables"])
    yield from _model(report) if "steps" in report else _call(report)


def _call(report: Report) -> Iterator[str]:
    yield report["call"]
    for launch in report["launches"]:
        yield f"\n{launch['launch']}"
        yield f"  plan      {_spelled(launch['plan'])}"
        yield f"  why       {launch['why']}"
        yield f"  evidence  {_EVIDENCE[launch['evidence']]}"
        losers: dict[str, list[str]] = {}
        for other in launch["others"]:
            losers.setdefault(other["why"], []).append(_spelled(other["plan"], launch["plan"]))
        for why, plans in losers.items():
            yield f"  lost      {why}"
            yield from (f"              {plan}" for plan in plans)
        for pipeline, why in launch["ruled_out"].items():
            if f"not {pipeline}" not in launch["why"]:
                yield f"  never     pipeline={pipeline}, as {why}"


def _model(report: Report) -> Iterator[str]:
    for name, step in report["steps"].items():
        yield f"\n{name}, with any padding: sequences={step['sequences']} tokens={step['tokens']}"
        for call in step["calls"]:
            yield f"  {call['name']}, {call['count']} a step: {call['call']}"
            for launch in call["launches"]:
                label = f"{launch['launch']}: " if len(call["launches"]) > 1 else ""
                yield f"    {label}{_spelled(launch['plan'])}"
                yield f"      {launch['evidence']}: {launch['why']}"
    yield "\nTo see why the other plans lost, give `truetile explain` the words that describe a call."


def _spelled(plan: Report, beside: Report | None = None) -> str:
    """The fields that are set, or those that differ from another plan's."""
    changed = {name: value for name, value in plan.items() if (value or None) != ((beside or {}).get(name) or None)}
    return " ".join(f"{name}={str(value).lower() or 'none'}" for name, value in changed.items())
