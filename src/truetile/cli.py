"""The `truetile` command. A command imports what it needs when it runs, so `--help` loads no torch."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from types import FrameType
from typing import Annotated, NoReturn

import typer
from typer import Option

import truetile
from truetile.commands import bench, serve
from truetile.commands.check import check
from truetile.commands.explain import explain
from truetile.commands.model_options import Model, ModelOptions, with_model_options
from truetile.commands.tune import tune
from truetile.commands.verify import verify
from truetile.engine.sampling import Sampling
from truetile.tools import console

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False
) -> None:
    """Run language models on kernels whose results never depend on the batch or the launch."""
    if version:
        print(f"truetile {truetile.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        context.fail("Missing command.")


@app.command()
@with_model_options
def generate(
    model: Model,
    options: ModelOptions,
    prompts: Annotated[list[str], Option("--prompt", metavar="TEXT", help="Repeat it to run several in one batch.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    max_tokens: Annotated[int, Option(min=0, help="The most tokens to generate for each prompt.")] = 256,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(help="Draw from this many likeliest tokens. 0 is off.")] = 0,
    top_p: Annotated[float, Option(help="Draw from this share of the probability. 1 is off.")] = 1.0,
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest's probability.")] = 0.0,
    repetition_penalty: Annotated[float, Option(help="Scales down every token seen so far. 1 is off.")] = 1.0,
    presence_penalty: Annotated[float, Option(help="Taken from the logit of each token in the reply.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time that it came.")] = 0.0,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End the reply before this. Repeatable.")] = None,
    seed: Annotated[int, Option(help="The same seed draws the same tokens.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line a prompt, with token ids and a hash.")] = False,
) -> None:
    """Generate text from a model."""
    # A bad value is refused here, before anything is downloaded.
    sampling = Sampling(temperature, top_k, top_p, seed, min_p, repetition_penalty, presence_penalty, frequency_penalty)
    engine = options.load(model)
    deltas = engine.stream(prompts, raw=raw, max_tokens=max_tokens, stop=stop or (), **asdict(sampling))
    print(engine.description, file=sys.stderr)
    if as_json:
        console.print_records(deltas)
    else:
        console.print_text(deltas, len(prompts))


app.command()(verify)
app.command()(serve.serve)
app.add_typer(bench.app, name="bench")


@app.command()
def doctor() -> None:
    """Say which GPU, torch, Triton and C compiler were found, and what will run."""
    from truetile.tools.doctor import examine

    findings = examine()
    for finding in findings:
        print(finding)
    if any(finding.fatal for finding in findings):
        raise typer.Exit(1)


app.command()(explain)
app.command()(tune)
app.command()(check)


def run(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status. Only a bug in truetile ends in a traceback."""
    try:
        status = app(arguments, prog_name="truetile", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        return 1
    except Exception as error:
        if (cause := console.cause_of(error)) is None:
            raise
        print("error:", *cause.split(), file=sys.stderr)
        return getattr(error, "exit_code", 1)
    return status or 0


def main() -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupted)
    if sys.stdout is None:
        sys.exit("error: standard output is closed: redirect it to a file instead")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # `run` has dealt with it, and Python would report it again while exiting
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _interrupted(number: int, frame: FrameType | None) -> NoReturn:
    """Leave at once. An exception would wait for download and compiler threads, and an import may disguise it."""
    console.restore_terminal()
    os._exit(128 + number)
