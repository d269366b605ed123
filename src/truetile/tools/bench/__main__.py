"""Time truetile beside its peers, and write the ratios as JSON."""

import argparse
import importlib.util
import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from truetile.errors import InputError, TruetileError
from truetile.tools.bench import report, results, suites

PROGRAM = "python -m truetile.tools.bench"


def main(arguments: Sequence[str], program: str = PROGRAM) -> int:
    """The exit status is 1 if a result of ours was wrong or missing, and 2 for an error. A missed target is neither."""
    parser = argparse.ArgumentParser(program, description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites.NAMES, metavar="SUITE", help=", ".join(suites.NAMES))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), help="the folder of result files")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="names with this; repeatable")
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="every Nth workload, from the Ith (0 is first)")
    parser.add_argument("--sweep", action="store_true", help="also time every candidate plan, and compare its bits")
    parser.add_argument("--compile-only", action="store_true", help="only fill Triton's cache")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start nothing new after this long")
    parser.add_argument("--jobs", type=int, help="processes that compile and rehearse (default: the cores, up to 16)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also plot the ratios, as .svg or .png")
    options = vars(parser.parse_args(arguments))
    try:
        for name in ("seconds", "jobs"):
            if options[name] is not None and not options[name] > 0:
                raise InputError(f"--{name} must be above 0, and is {options[name]}")
        options["shard"] = _shard(options["shard"])
        if (plot := options.pop("plot")) is not None:
            _expect_plottable(plot, options["compile_only"])
        from truetile.tools.bench.run import run

        chosen = {name: suites.load(name) for name in options.pop("suites")}
        right = run(chosen, command=_command(program, arguments), **options)
        if plot is not None:
            paths = {name: results.path_of(options["out"], name, options["sweep"]) for name in chosen}
            drawn = report.plot({name: results.read(path) for name, path in paths.items() if path.exists()}, plot)
            print(f"the plot is in {plot}" if drawn else "no workload has a ratio, so there is no plot")
        return 0 if right else 1
    except TruetileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard must be I/N with I below N, such as 0/4, and is {text!r}")
    return int(match[1]), int(match[2])


def _expect_plottable(path: Path, compile_only: bool) -> None:
    if compile_only:
        raise InputError("--compile-only times nothing: leave out --plot")
    if path.suffix not in (".svg", ".png") or not path.parent.is_dir():
        raise InputError(f"--plot must be a .svg or .png file in a folder that exists, and is {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plot needs matplotlib: install it")


def _command(program: str, arguments: Sequence[str]) -> str:
    """As it is recorded: without the paths of its output, which mean nothing on another machine."""
    pairs = zip(["", *arguments], arguments, strict=False)
    kept = [word for before, word in pairs if not {before, word.partition("=")[0]} & {"--out", "--plot"}]
    return f"{program} {shlex.join(kept)}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
