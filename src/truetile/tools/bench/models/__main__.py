"""Time whole models beside llama.cpp, profile their steps, and measure what the promise costs."""

import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from truetile.errors import InputError
from truetile.tools.bench import command
from truetile.tools.bench.models.llama_cpp import LONGEST_SECONDS, LlamaCpp
from truetile.tools.bench.suites import MODEL_NAMES, Suite

if TYPE_CHECKING:
    from truetile.tools.bench.models.model import Model

PROGRAM = "python -m truetile.tools.bench.models"


@command.reporting_errors
def main(arguments: Sequence[str]) -> int:
    """The exit status is as for the suites of ops."""
    parser = command.parser_for(PROGRAM, __doc__, MODEL_NAMES)
    parser.add_argument("-m", "--model", action="append", required=True, help="as for `truetile bench`; repeatable")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="holds llama-bench and llama-batched-bench")
    parser.add_argument("--repetitions", type=int, default=3, help="timed runs of each test beside llama.cpp")
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="divide every length, to try things out")
    parser.add_argument("--device", choices=("cuda:0", "cpu"), default="cuda:0", help="cpu is for trying things out")
    options = parser.parse_args(arguments)
    command.expect_positive(vars(options), "seconds", "repetitions", "shrink")
    from truetile.tools.bench.models.model import Model
    from truetile.tools.bench.run import run, select

    deadline, models = time.monotonic() + options.seconds, [Model(name) for name in options.model]
    titles = [model.title for model in models]
    if len(set(titles)) < len(titles):
        raise InputError(f"two of the models would share their rows, as they are {titles}: give each its own --out")
    peer = _peer(options) if "llama_cpp" in options.suites else None
    listed = [_suites(model, peer, options) for model in models]
    everything = {f"{index} {name}": suite for index, suites in enumerate(listed) for name, suite in suites.items()}
    chosen: list[Any] = [workload for _, workload in select(everything, options.only, (0, 1))]

    right, recorded = True, command.as_recorded(PROGRAM, arguments)
    for model, suites in zip(models, listed, strict=True):  # each has a process of its own, and is loaded once
        model.trials = [workload.trial for workload in chosen if workload.model is model]
        if model.trials and (seconds := deadline - time.monotonic()) > 0:
            own = {
                name: replace(suite, workloads=[workload for workload in suite.workloads if workload in chosen])
                for name, suite in suites.items()
            }
            settings = {"seconds": seconds, "jobs": 1, "device": options.device, "patience": 2 * LONGEST_SECONDS}
            right &= run(own, options.out, command=recorded, **settings)
        elif model.trials:
            print(f"{model.title} was not reached: raise --seconds")
    return 0 if right else 1


def _peer(options: Any) -> LlamaCpp:
    if options.llama_cpp is None:
        raise InputError("the llama_cpp suite needs --llama-cpp, the folder of llama.cpp's programs")
    for name in options.model:
        if not Path(name).is_file():
            raise InputError(f"llama.cpp needs a GGUF file, and --model is {name!r}")
    peer = LlamaCpp(options.llama_cpp.resolve(), options.repetitions, on_gpu=options.device != "cpu")
    peer.expect_ready()
    return peer


def _suites(model: "Model", peer: LlamaCpp | None, options: Any) -> dict[str, Suite]:
    """The order is fixed. A profiler may slow later launches, and no engine's graph may replay after a heat."""
    from truetile.tools.bench.models import comparison, profile, promise

    suites = {} if peer is None else {"llama_cpp": comparison.suite(model, peer, options.shrink)}
    later = {"profile": profile.suite, "promise": promise.suite}
    return suites | {name: make(model, options.shrink) for name, make in later.items() if name in options.suites}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
