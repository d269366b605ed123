"""`truetile check`."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from truetile.errors import InputError
from truetile.tools import console


def check(
    ops: Annotated[
        list[str] | None, Argument(metavar="[OP]...", help="An op, or the start of op/case.", show_default="all")
    ] = None,
    arch: Annotated[
        str | None, Option(metavar="NAME", help="Compile for this chip, and emulate it if AMD.", show_default="the GPU")
    ] = None,
    plans: Annotated[
        int | None, Option(min=0, help="Try only this many plans a case, besides the default.", show_default="all")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the receipt, and everything else to stderr.")] = False,
    receipt: Annotated[
        Path | None, Option(metavar="FILE", help="Write a record to pass on, with no personal path or name.")
    ] = None,
) -> None:
    """Check that each kernel is right, keeps its bits, writes only its output and fits the chip."""
    if receipt is not None and not _is_writable(receipt):
        raise InputError(f"--receipt {receipt} cannot be written: name a file in a folder that you may write to")
    from truetile.ops.registry import select_cases
    from truetile.tools.check.site import site_for

    cases = {name: case for op in ops or [""] for name, case in select_cases(op).items()}
    site = site_for(arch)  # this refuses a missing Triton, which the rest imports
    from truetile.tools.check.receipt import holds, lines_of, receipt_of, summary_line
    from truetile.tools.check.run import Check

    run, say = Check(site, cases, plans), partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    with console.showing_progress() as progress:
        run.compile(partial(progress, f"compiling for {site.arch.name}"))
    verdicts, results = [], []
    for verdict in run.verdicts():
        verdicts.append(verdict)
        say(lines_of(verdict))
    for result in run.results():
        results.append(result)
        say(lines_of(result))
    record = receipt_of(site, plans, results, verdicts)
    if receipt is not None:
        receipt.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    if as_json:
        print(json.dumps(record))
    say(summary_line(record))
    if not holds(record):
        raise typer.Exit(1)


def _is_writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)
