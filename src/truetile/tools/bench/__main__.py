"""Time truetile beside its peers, and write the ratios as JSON."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from truetile.errors import InputError
from truetile.tools.bench import command, results, suites
from truetile.tools.bench.plot import plot

PROGRAM = "python -m truetile.tools.bench"


@command.reporting_errors
def main(arguments: Sequence[str], program: str = PROGRAM) -> int:
    """The exit status is 1 if a result of ours was wrong or missing, and 2 for an error. A missed target is neither."""
    parser = command.parser_for(program, __doc__, suites.NAMES)
    parser.add_argument("--shard", default="0/1", metavar="I/N", help="every Nth workload, from the Ith (0 is first)")
    parser.add_argument("--sweep", action="store_true", help="also time every candidate plan, and compare its bits")
    parser.add_argument("--compile-only", action="store_true", help="only fill Triton's cache")
    parser.add_argument("--jobs", type=int, help="processes that compile and rehearse (default: the cores, up to 16)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also plot the ratios, as .svg or .png")
    options = vars(parser.parse_args(arguments))
    command.expect_positive(options, "seconds", "jobs")
    options["shard"] = _shard(options["shard"])
    if (picture := options.pop("plot")) is not None:
        _expect_plottable(picture, options["compile_only"])
    from truetile.tools.bench.run import run

    chosen = {name: suites.load(name) for name in options.pop("suites")}
    right = run(chosen, command=command.as_recorded(program, arguments), **options)
    if picture is not None:
        drawn = plot(results.read_all(options["out"], chosen, options["sweep"]), picture)
        print(f"the plot is in {picture}" if drawn else "no workload has a ratio, so there is no plot")
    return 0 if right else 1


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


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
