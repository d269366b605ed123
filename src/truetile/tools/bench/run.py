"""One run of the harness, from the choice of workloads to the verdicts."""

import datetime
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

import torch

from truetile.errors import InputError
from truetile.tools.bench import console
from truetile.tools.bench.results import ResultFile, Role, Row, path_of
from truetile.tools.bench.suites import Suite
from truetile.tools.bench.workers import PATIENCE_SECONDS, Workers
from truetile.tools.bench.workload import Workload

_MOST_JOBS = 16
_MOST_TROUBLES = 12  # that are printed for a suite; its file has them all


def select(suites: Mapping[str, Suite], only: Sequence[str], shard: tuple[int, int]) -> list[tuple[str, Workload]]:
    """The workloads whose names contain any of `only`, and of those the shard (index, count)."""
    listed = [(name, workload) for name, suite in suites.items() for workload in suite.workloads]
    for part in only:
        if not any(part in workload.name for _, workload in listed):
            raise InputError(f"--only {part!r} is in no workload's name: they look like {listed[0][1].name!r}")
    chosen = [item for item in listed if not only or any(part in item[1].name for part in only)]
    return chosen[shard[0] :: shard[1]]


def run(
    suites: Mapping[str, Suite],
    out: Path,
    *,
    command: str,
    only: Sequence[str] = (),
    shard: tuple[int, int] = (0, 1),
    sweep: bool = False,
    compile_only: bool = False,
    seconds: float = math.inf,
    jobs: int | None = None,
    device: str = "cuda:0",
    patience: float = PATIENCE_SECONDS,
) -> bool:
    """Run the suites, and return whether every result of ours was right. Call it before anything touches the GPU."""
    started = time.monotonic()
    deadline, chosen = started + seconds, select(suites, only, shard)
    workloads = [workload for _, workload in chosen]
    jobs = jobs or min(os.cpu_count() or 1, _MOST_JOBS)
    files = {} if compile_only else _result_files(suites, out, sweep)

    def say(text: str) -> None:
        print(f"[{time.monotonic() - started:.0f} s] {text}", flush=True)

    count = 1 if compile_only else max(min(jobs, len({workload.kin for workload in workloads})), 1)
    with closing(Workers(workloads, torch.device(device), count, patience)) as workers:
        arch = workers.query("arch")
        if device != "cpu":
            from truetile.tools.bench.ahead import compile_ahead

            say(f"compiling for {arch.name}")
            compile_ahead(workloads, arch, sweep, jobs, deadline)
        if compile_only:
            return True
        workers.query("arch", everyone=True)
        machine = workers.query("machine") | {"command": command, "date": datetime.date.today().isoformat()}
        say(f"{machine['card']}: {console.limits_of(machine)}")
        summary, right = [], True
        for name, suite in suites.items():
            indices, file = [i for i, item in enumerate(chosen) if item[0] == name], files[name]
            rows: list[Row] = []
            say(f"{name}: rehearsing {len(indices)} workloads")
            for row in workers.run(indices, sweep, deadline):
                if not rows:
                    say(f"{name}: timing")
                rows.append(row)
                file.add(row, machine)
                file.write(suite.verdicts(file.rows))
                print(*console.row_lines(row), sep="\n", flush=True)
            summary += [f"{name}: {len(rows)} of {len(indices)} workloads, in {file.path}"]
            summary += console.trouble_lines(rows)[:_MOST_TROUBLES]
            summary += [console.verdict_line(verdict) for verdict in suite.verdicts(file.rows) if verdict["workloads"]]
            right &= all(map(_is_right, rows))
    say("done\n" + "\n".join(summary))
    return right


def _result_files(suites: Mapping[str, Suite], out: Path, sweep: bool) -> dict[str, ResultFile]:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {out} cannot be made a folder: {error.strerror}") from None
    return {
        name: ResultFile(path_of(out, name, sweep), [each.name for each in suite.workloads] if suite.whole else None)
        for name, suite in suites.items()
    }


def _is_right(row: Row) -> bool:
    ours = [entry for entry in row.get("entries", {}).values() if entry["role"] != Role.PEER]
    return all("failure" not in entry and entry.get("same_bits", True) for entry in [row, *ours])
