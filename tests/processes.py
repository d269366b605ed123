"""Fresh Python processes, for what depends on the state of a process: imports, signals and TRITON_INTERPRET."""

import os
import subprocess
import sys
from pathlib import Path

import truetile

_PATHS = [str(Path(truetile.__file__).parents[1]), str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]


def environment(**changes):
    """This process's environment, with the interpreter off unless asked for."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))} | changes


def python(*arguments, stdout=subprocess.PIPE, timeout=900, **changes):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**changes), stdout=stdout, stderr=subprocess.PIPE, text=True, timeout=timeout
    )


def output_of(*arguments, **changes):
    """The standard output of a process that must succeed."""
    finished = python(*arguments, **changes)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout
