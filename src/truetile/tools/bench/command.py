"""What the harness's command lines share."""

import argparse
import functools
import math
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from truetile.errors import InputError, TruetileError

RESULTS = Path("benchmarks/results")


def parser_for(program: str, description: str | None, suites: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description)
    parser.add_argument("suites", nargs="+", choices=suites, metavar="SUITE", help=", ".join(suites))
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder of result files")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="names with this; repeatable")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start nothing new after this long")
    return parser


def expect_positive(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if options[name] is not None and not options[name] > 0:
            raise InputError(f"--{name} must be above 0, and is {options[name]}")


def as_recorded(program: str, arguments: Sequence[str]) -> str:
    """Without the paths of its output or the folders of its input, which mean nothing on another machine."""
    kept = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if not {before, flag} & {"--out", "--plot"}:
            kept.append(flag + equals + (Path(value).name if Path(value).is_absolute() else value))
    return f"{program} {shlex.join(kept)}"


def reporting_errors(main: Callable[..., int]) -> Callable[..., int]:
    """An error that is not a bug becomes one line, and the exit status 2."""

    @functools.wraps(main)
    def reporting(*arguments: Any, **options: Any) -> int:
        try:
            return main(*arguments, **options)
        except TruetileError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2

    return reporting
