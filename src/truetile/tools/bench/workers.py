"""The processes that hold the GPU.

They rehearse side by side, since cuDNN takes long to build each shape and keeps it in no file. Then they time one at a
time. A contender that crashes or hangs takes only its process with it, and the workload is run again without it.
"""

import contextlib
import gc
import multiprocessing
import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

import truetile
from truetile.errors import DeviceError, TruetileError
from truetile.runtime.device import arch_of, triton_version
from truetile.tools.bench import timing
from truetile.tools.bench.results import Role, Row, one_line
from truetile.tools.bench.workload import Order, Workload

# Forked children need not import torch again. The parent never touches the GPU, or they could not.
FORK = multiprocessing.get_context("fork")

PATIENCE_SECONDS = 60  # a process that neither reports nor compiles for this long has hung
_STRIKES = 2  # a contender that ends this many processes is dropped from the suite


@dataclass(eq=False)
class _Worker:
    process: Any
    pipe: Connection
    task: Any = None
    blamed: str | None = None
    heard: float = 0.0

    def ask(self, task: Any, *arguments: Any) -> None:
        self.task, self.blamed, self.heard = task, None, time.monotonic()
        self.pipe.send((task, *arguments))


class Workers:
    """Runs workloads, which it knows by their index."""

    def __init__(
        self, workloads: Sequence[Workload], device: torch.device, count: int, patience: float = PATIENCE_SECONDS
    ) -> None:
        self.workloads, self.device, self.patience = workloads, device, patience
        self.alive: list[_Worker] = []
        for _ in range(count):
            self._start()

    def close(self) -> None:
        for worker in self.alive:
            worker.process.kill()
        for worker in self.alive:
            worker.process.join()

    def query(self, question: str, everyone: bool = False) -> Any:
        """One of `_QUESTIONS`. Asking everyone also waits until all have started."""
        busy = list(self.alive) if everyone else self.alive[:1]
        for worker in busy:
            worker.ask(question)
        while busy:
            _, done, answer = self._next_to_end(busy)
            if not done:
                raise DeviceError(answer)
        return answer

    def run(self, indices: Sequence[int], sweep: bool, deadline: float) -> Iterator[Row]:
        """Rehearse the workloads, then yield each one's row. None starts after the deadline."""
        homes: dict[Hashable, _Worker] = {}
        excused: dict[int, dict[str, str]] = defaultdict(dict)
        crashes: dict[str, list[str]] = defaultdict(list)
        for timed in (False, True):
            queue, busy = deque(indices), list[_Worker]()
            while busy or (queue and time.monotonic() < deadline):
                idle = [worker for worker in self.alive or [self._start()] if worker not in busy]
                index = next((index for index in queue if homes.get(self.workloads[index].kin) not in busy), None)
                if index is not None and idle and not (timed and busy) and time.monotonic() < deadline:
                    queue.remove(index)
                    kin = self.workloads[index].kin
                    worker = homes[kin] = homes[kin] if homes.get(kin) in idle else idle[0]
                    dropped = {name: f"dropped: {why[0]}" for name, why in crashes.items() if len(why) >= _STRIKES}
                    worker.ask(index, timed, sweep, dropped | excused[index])
                    busy.append(worker)
                    continue
                if not busy:
                    break
                worker, done, answer = self._next_to_end(busy)
                index = worker.task
                if not done and worker.blamed is not None and worker.blamed not in excused[index]:
                    excused[index][worker.blamed] = answer
                    crashes[worker.blamed].append(answer)
                    queue.appendleft(index)
                elif timed:
                    workload = self.workloads[index]
                    yield {"name": workload.name, "group": workload.group} | (answer if done else {"failure": answer})
                elif done:
                    excused[index] |= _failed_candidates(answer)

    def _start(self) -> _Worker:
        ours, theirs = FORK.Pipe()
        process = FORK.Process(target=_serve, args=(theirs, ours, self.workloads, self.device), daemon=True)
        process.start()
        theirs.close()
        self.alive.append(_Worker(process, ours))
        return self.alive[-1]

    def _next_to_end(self, busy: list[_Worker]) -> tuple[_Worker, bool, Any]:
        """Take the next worker that ends its task out of `busy`, with its answer or else why it has none."""
        while True:
            quietest = min(busy, key=lambda worker: worker.heard)
            ready = wait([worker.pipe for worker in busy], max(quietest.heard + self.patience - time.monotonic(), 0))
            worker = next((worker for worker in busy if worker.pipe in ready), quietest)
            try:
                kind, content = worker.pipe.recv() if ready else ("broken", f"hung for {self.patience:g} s")
            except (EOFError, OSError):
                worker.process.join(5)
                kind, content = "broken", f"its process ended with status {worker.process.exitcode}"
            worker.heard = time.monotonic()
            if kind == "trying":
                worker.blamed = content
            if kind in ("trying", "compiled"):
                continue
            busy.remove(worker)
            if kind == "broken":
                worker.process.kill()
                worker.process.join()
                self.alive.remove(worker)
            return worker, kind == "done", content


def _failed_candidates(figures: Row) -> dict[str, str]:
    """A failed compile is slow and would fail again. Anything else may have come of sharing the card's memory."""
    failed = {name: entry for name, entry in figures.get("entries", {}).items() if "failure" in entry}
    return {
        name: entry["failure"]
        for name, entry in failed.items()
        if entry["role"] is Role.CANDIDATE and "out of memory" not in entry["failure"]
    }


def _serve(pipe: Connection, parents_end: Connection, workloads: Sequence[Workload], device: torch.device) -> None:
    parents_end.close()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    gc.freeze()  # so that collecting after each task takes no time
    try:
        _open(device)
        _report_compiles(pipe)
        while True:
            task, *arguments = pipe.recv()
            if isinstance(task, str):
                answer = _QUESTIONS[task](device)
            else:
                timed, sweep, excused = arguments
                order = Order(device, timed, sweep, excused, lambda name: pipe.send(("trying", name)))
                answer = _measure(workloads[task], order)
            gc.collect()
            if device.type == "cuda":
                torch.cuda.empty_cache()
            pipe.send(("done", answer))
    except EOFError:
        return
    except Exception as error:
        cause = error.__cause__ if isinstance(error, timing.BrokenProcess) and error.__cause__ else error
        pipe.send(("broken", str(cause) if isinstance(cause, TruetileError) else one_line(cause)))
        time.sleep(60)  # the parent ends this process, and until then must find its pipe open


def _open(device: torch.device) -> None:
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise DeviceError("benchmarks need a GPU, and torch finds none: run `truetile doctor`")
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())  # graphs are captured on the stream that warmed their calls
        timing.durations([lambda: None], device)


def _report_compiles(pipe: Connection) -> None:
    """A peer's first call can spend minutes in Triton's autotuner, one compile after another."""
    if triton_version() is None:
        return
    import triton

    sending = threading.Lock()  # our own kernels compile in several threads

    def report(**event: Any) -> None:
        with sending:
            pipe.send(("compiled", None))

    triton.knobs.compilation.listener = report


def _measure(workload: Workload, order: Order) -> Row:
    try:
        return workload.measure(order)
    except timing.BrokenProcess:
        raise
    except Exception as error:
        timing.synchronize(order.device)
        return {"failure": one_line(error)}


def _machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    versions = {"truetile": truetile.__version__, "torch": str(torch.__version__)}
    if on_gpu and torch.version.cuda:
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    for name in ("triton", "flashinfer-python", "vllm", "fla-core"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    bandwidth = timing.memory_bandwidth(device) if on_gpu else timing.memory_bandwidth(device, rows=64)
    matrix_rate = timing.matrix_rate(device) if on_gpu else timing.matrix_rate(device, side=64)
    card = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return {"card": card, "versions": versions, "bandwidth": round(bandwidth), "matrix_rate": round(matrix_rate)}


_QUESTIONS = {"arch": arch_of, "machine": _machine}
