"""What commands print. Results go to stdout, and everything else to stderr."""

import json
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from truetile.errors import TruetileError

if TYPE_CHECKING:
    from truetile.engine.api import Delta

_RECORD_FIELDS = ("prompt_token_ids", "token_ids", "text", "hash", "finish_reason")
_SECONDS_BETWEEN_LINES = 5
# torch reports some failed allocations as a plain RuntimeError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "std::bad_alloc")


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Give a `progress(stage, done, total)` that draws bars on a terminal, and writes a few lines to a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}
    logged: dict[str, float] = {}

    def draw(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=None)
        bars.update(tasks[stage], completed=done, total=total or None)

    def log(stage: str, done: int, total: int) -> None:
        if stage not in logged or time.monotonic() - logged[stage] >= _SECONDS_BETWEEN_LINES:
            share = f" {done / total:.0%}" if total and stage in logged else ""
            print(f"{stage} ...{share}", file=sys.stderr)
            logged[stage] = time.monotonic()

    if bars.console.is_interactive:
        with bars:
            yield draw
    else:
        yield log


def restore_terminal() -> None:
    """Bring back the cursor that progress bars hide. It takes no lock, so a signal handler may call it."""
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")


def in_order(deltas: Iterable["Delta"]) -> Iterator["Delta"]:
    """Pass on one prompt's deltas as they come, and hold back those of later prompts until it has ended."""
    waiting: defaultdict[int, deque[Delta]] = defaultdict(deque)
    current = 0
    for delta in deltas:
        waiting[delta.index].append(delta)
        while waiting[current]:
            ready = waiting[current].popleft()
            yield ready
            if ready.completion is not None:
                current += 1


def print_text(deltas: Iterable["Delta"], prompts: int) -> None:
    """Stream each prompt's text, and end it with a newline."""
    announced = None
    for delta in in_order(deltas):
        if prompts > 1 and delta.index != announced:
            print(f"[{delta.index + 1} of {prompts}]", file=sys.stderr)
            announced = delta.index
        print(delta.text, end="" if delta.completion is None else "\n", flush=True)


def print_records(deltas: Iterable["Delta"]) -> None:
    """Print one line of JSON for each prompt."""
    for delta in in_order(deltas):
        if delta.completion is not None:
            print(json.dumps({field: getattr(delta.completion, field) for field in _RECORD_FIELDS}), flush=True)


def abridged(message: str) -> str:
    """Its start and its end, in one line: a compiler gives the cause last."""
    text = " ".join(message.split())
    return text if len(text) <= 300 else f"{text[:140]} ... {text[-155:]}"


def cause_of(error: Exception) -> str | None:
    """What to tell the user of an error that is not a bug, or None."""
    if isinstance(error, TruetileError):
        return str(error)
    if hasattr(error, "format_message"):  # a usage error, whose class has moved between typer's versions
        command = getattr(getattr(error, "ctx", None), "command_path", "truetile")
        return f"{error.format_message()} (see '{command} --help')"
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    ):
        return "out of memory: free some, or use a smaller model, a 16-bit --dtype or fewer prompts"
    return str(error) if isinstance(error, OSError) else None
