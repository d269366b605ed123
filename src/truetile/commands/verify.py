"""`truetile verify`."""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import truetile
from truetile.commands.model_options import Model, ModelOptions, with_model_options
from truetile.tools import console

if TYPE_CHECKING:
    from truetile.engine.api import Engine

_DIFFERENCES_SHOWN = 10


@with_model_options
def verify(
    model: Model,
    options: ModelOptions,
    comparisons: Annotated[
        int | None, Option(min=12, help="How many replies to compare.", show_default="1200, or 36 on the CPU")
    ] = None,
    reference_tokens: Annotated[
        int, Option(min=0, max=2048, help="How many tokens to compare with float32 on the CPU. 0 skips it.")
    ] = 256,
    seed: Annotated[int, Option(help="Picks the prompts and the schedules.")] = 0,
    plant_fault: Annotated[bool, Option("--plant-fault", help="Disturb the cache, to see the check fail.")] = False,
) -> None:
    """Check that batching, caching, chunking, preemption and drafts change no bit of a model's replies."""
    from truetile.runtime.checks import dtype_name
    from truetile.runtime.device import arch_of
    from truetile.tools.verify import report

    engine = options.load(model)
    print(engine.description, file=sys.stderr)
    with console.showing_progress() as progress:
        reference: Callable[[], Engine] | str
        if reference_tokens == 0:
            reference = "--reference-tokens is 0"
        elif arch_of(engine.device) is None and dtype_name(engine.dtype) == "float32":
            reference = "that is what ran"
        elif model.startswith("random:"):
            reference = "random weights differ between devices"
        else:
            limits = {"cache_tokens": reference_tokens, "max_batch": 1, "chunk_tokens": 256}
            reference = partial(truetile.load, model, device="cpu", dtype="float32", progress=progress, **limits)
        found = report.verify(
            engine,
            reference,
            comparisons=comparisons,
            reference_tokens=reference_tokens,
            seed=seed,
            fault=plant_fault,
            progress=progress,
        )
    for difference in found.findings.differences[:_DIFFERENCES_SHOWN]:
        print(difference, file=sys.stderr)
    if ways := Counter(difference.partition(",")[0] for difference in found.findings.differences):
        print("differences by way:", ", ".join(f"{way} {count}" for way, count in ways.items()), file=sys.stderr)
    print(found)
    if not found.passed:
        raise Exit(1)
