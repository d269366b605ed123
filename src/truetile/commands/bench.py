"""`truetile bench`, for models and for ops."""

import gc
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

import typer
from typer import Option

from truetile.commands.model_options import MODEL_HELP, ModelOptions, with_model_options
from truetile.errors import InputError
from truetile.planning import ceil_div
from truetile.tools.model_bench.printing import Output, Row, print_rows
from truetile.tools.model_bench.trials import Trial, trials_of

app = typer.Typer()

_LARGEST_PAGE = 256
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}

Texts = list[str] | None
# MODEL, and how to load it.
Setup = tuple[str, ModelOptions]


def _list(meaning: str, default: str, *names: str) -> Any:
    return Option(*names, metavar="LIST", help=meaning, show_default=default)


@app.callback(invoke_without_command=True, subcommand_metavar="[op ...]")
@with_model_options
def bench(
    context: typer.Context,
    options: ModelOptions,
    models: Annotated[Texts, Option("-m", "--model", metavar="LIST", help=MODEL_HELP)] = None,
    prompts: Annotated[Texts, _list("Prompt lengths, for the pp tests.", "512", "-p", "--n-prompt")] = None,
    generations: Annotated[Texts, _list("Reply lengths, for the tg tests.", "128", "-n", "--n-gen")] = None,
    pairs: Annotated[Texts, Option("-pg", metavar="PP,TG", help="A prompt and its reply, as one test.")] = None,
    depths: Annotated[Texts, _list("Tokens already in the cache.", "0", "-d", "--n-depth")] = None,
    streams: Annotated[Texts, _list("Concurrent streams. The speed is their total.", "1", "-npl", "--streams")] = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1, help="Timed runs of each test.")] = 5,
    output: Annotated[Output, Option("-o", "--output", help="The format of the results.")] = Output.MARKDOWN,
    warm_up: Annotated[bool, Option("--warmup/--no-warmup", help="Run each test once before timing it.")] = True,
    against: Annotated[
        str | None, Option(metavar="FLAGS", help="Alternate with a candidate that changes -m or model options.")
    ] = None,
) -> None:
    """Time a model as llama-bench does. A LIST is like 128,512 or 128-1024*2 or 0-4096+1024."""
    if context.invoked_subcommand is not None:
        if any(context.get_parameter_source(name).name != "DEFAULT" for name in context.params):  # type: ignore[union-attr]
            raise InputError("`bench op` takes none of the model benchmark's options: see 'truetile bench op --help'")
        return
    if not models:
        context.fail("Missing option '-m'. With nothing to download, try -m random:qwen3-8b:Q4_K_M")
    names = [name for text in models for name in text.split(",")]
    trials = trials_of(prompts or ["512"], generations or ["128"], pairs or [], depths or ["0"], streams or ["1"])
    groups = [[(name, options)] for name in names]
    for group in groups:
        group += [] if against is None else [_changed(group[0], against)]
        for _, each in group:
            _expect_able(each, trials)
    print_rows(_rows(groups, trials, repetitions, warm_up), output, names, trials)


@app.command(context_settings=_PASSING_ON)
def op(context: typer.Context) -> None:
    """Time the kernels beside their peers, and plot the ratios."""
    from truetile.tools.bench.__main__ import main

    raise typer.Exit(main(context.args, program="truetile bench op"))


def _changed(baseline: Setup, flags: str) -> Setup:
    parser, found = typer.Typer(add_completion=False), []

    @parser.command(context_settings={"help_option_names": []})
    @with_model_options
    def candidate(options: ModelOptions, model: Annotated[str, Option("-m", "--model")] = baseline[0]) -> None:
        found.append((model, replace(baseline[1], **options.given)))

    try:
        words = shlex.split(flags)
    except ValueError as error:
        raise InputError(f"--against cannot be split into words ({error}): check its quotes") from None
    parser(words, prog_name="truetile bench", standalone_mode=False)
    return found[0]


def _expect_able(options: ModelOptions, trials: Sequence[Trial]) -> None:
    """Refuse options under which a test would measure something other than its name says."""
    if options.prefix_cache is False and any(trial.depth for trial in trials):
        raise InputError("-d keeps its tokens in the prefix cache: leave out --no-prefix-cache")
    streams = max(trial.streams for trial in trials)
    for flag, value in (("--max-batch", options.max_batch), ("--chunk-tokens", options.chunk_tokens)):
        if value is not None and value < streams:
            raise InputError(f"{flag} is {value}, so {streams} streams cannot run at once: raise it")


def _rows(groups: Sequence[Sequence[Setup]], trials: Sequence[Trial], repetitions: int, warm_up: bool) -> Iterator[Row]:
    from truetile.engine.placement import choose_device
    from truetile.tools.model_bench.rows import Subject
    from truetile.tools.model_bench.run import measure
    from truetile.tools.model_bench.traffic import card_bandwidth

    devices = {options.device for group in groups for _, options in group}
    bandwidths = {device: card_bandwidth(choose_device(device)) for device in devices}
    # No more cache than the tests need, so that two models can share a card.
    pages = max(trial.streams * (ceil_div(trial.length, _LARGEST_PAGE) + 1) for trial in trials)
    sizes = {"max_batch": max(trial.streams for trial in trials), "cache_tokens": pages * _LARGEST_PAGE}

    def load(model: str, options: ModelOptions) -> Subject:
        engine = options.load(model, **sizes)
        print(engine.description, file=sys.stderr)
        return Subject(model, engine, options.draft is not None, bandwidths[options.device])

    for group in groups:
        yield from measure([load(*setup) for setup in group], trials, repetitions, warm_up)
        gc.collect()  # the next model needs this one's memory
