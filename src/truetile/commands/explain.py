"""`truetile explain`."""

import json
import os
from typing import Annotated

from typer import Argument, Option

from truetile.errors import InputError
from truetile.tools import console

Words = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Sizes and options. A wrong one lists the right ones.")
]


def explain(
    subject: Annotated[
        str,
        Argument(
            metavar="OP|MODEL", help="attention, delta_net, embed, gate, linear, moe, norm, rope, sample, or a model."
        ),
    ],
    words: Words = None,
    arch: Annotated[str | None, Option(help="A chip, such as gfx1151 or sm_90.", show_default="this GPU")] = None,
    compute_units: Annotated[
        int | None, Option(min=1, max=4096, help="Of the card.", show_default="of the chip's best-known card")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with the choice under `plan`.")] = False,
) -> None:
    """Say how a call, or a model's steps, would be launched on a chip, and why. It needs no GPU."""
    from truetile.tools.explain import report, text
    from truetile.tools.explain.call import parse
    from truetile.tools.explain.calls import CALLS

    call = parse(CALLS[subject], subject, words or ()) if is_op(subject) else None
    chip, described = report.chip(arch, compute_units)
    if call is not None:
        body = report.explain_call(call, chip)
    else:
        with console.showing_progress() as progress:
            body = report.explain_model(subject, words or (), chip, progress)
    whole = {"format": report.FORMAT, "arch": described} | body
    print(json.dumps(whole) if as_json else "\n".join(text.lines(whole)))


def is_op(subject: str) -> bool:
    """Whether it names an op and not a model. A word that can be neither is refused."""
    from truetile.tools.explain.calls import CALLS

    if subject not in CALLS and subject.isidentifier() and not os.path.exists(subject):
        raise InputError(f"{subject!r:.40} is neither an op nor a model: use {', '.join(CALLS)}, a path or owner/name")
    return subject in CALLS
