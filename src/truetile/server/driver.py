"""The one thread that steps the engine, and the jobs that the event loop hands it."""

import asyncio
import contextvars
import logging
import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from truetile.engine.api import Engine
from truetile.engine.requests import Request, Update
from truetile.errors import InputError, UnsupportedError
from truetile.server.errors import ApiError, blaming_a_field

_log = logging.getLogger("truetile.server")

# Updates, each with the index of its choice.
News = list[tuple[int, Update]]


class Job:
    """One HTTP request's choices, each as the arguments of `Engine.submit`. Its methods belong to the event loop."""

    def __init__(self, choices: Sequence[dict[str, Any]]) -> None:
        self.choices = choices
        self.requests: list[Request] = []  # written by the engine's thread
        self._news: News = []
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    async def news(self) -> News:
        """Wait for what has happened since the last call. The first call returns once the engine has accepted."""
        await self._changed.wait()
        if self._error is not None:
            raise self._error
        self._changed.clear()
        news, self._news = self._news, []
        return news

    def accept(self) -> None:
        self._changed.set()

    def tell(self, index: int, update: Update) -> None:
        self._news.append((index, update))
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._changed.set()


class Driver:
    """Call it from the event loop. The engine's thread wakes that loop once a step, however many streams are open."""

    def __init__(self, engine: Engine, max_queue: int) -> None:
        self.engine, self.max_queue = engine, max_queue
        self.load = 0  # the choices of every open job
        self.refusal: ApiError | None = None  # why no job is taken any more
        self.died = False
        self._jobs: set[Job] = set()
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}  # the engine's thread alone uses this
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._run], daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        """End the engine's thread, once it has run the orders that it has."""
        self._orders.put(None)
        self._thread.join()

    def expect_room(self, choices: int) -> None:
        if self.refusal is not None:
            raise ApiError(str(self.refusal), status=503)
        if choices > self.max_queue:
            raise ApiError(f"n times the prompts is {choices:,}, and the queue holds {self.max_queue:,}: split it", "n")
        if self.load + choices > self.max_queue:
            raise ApiError(f"the queue is full at {self.max_queue:,} choices: retry later", status=429)

    def open(self, job: Job) -> None:
        self.expect_room(len(job.choices))
        self._jobs.add(job)
        self.load += len(job.choices)
        self._orders.put(partial(self._submit, job))

    def close(self, job: Job) -> None:
        """Free whatever an open job still holds."""
        self._jobs.remove(job)
        self.load -= len(job.choices)
        self._orders.put(partial(self._cancel, job))

    def refuse(self, error: ApiError) -> None:
        """Fail every open job, and take no more."""
        self.refusal = self.refusal or error
        for job in self._jobs:
            job.fail(error)

    def _run(self) -> None:
        try:
            while self._obey():
                if updates := self.engine.step():
                    self._loop.call_soon_threadsafe(_deliver, [(*self._owner(each), each) for each in updates])
        except BaseException as error:
            _log.exception("the engine died")
            self.died = True
            death = ApiError(f"the engine died ({type(error).__name__}): restart the server", status=500)
            self._loop.call_soon_threadsafe(self.refuse, death)

    def _obey(self) -> bool:
        """Run every order, and wait for more while the engine is idle. Returns whether to go on."""
        while not (self.engine.busy and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True

    def _owner(self, update: Update) -> tuple[Job, int]:
        return self._owners[update.request] if update.finish_reason is None else self._owners.pop(update.request)

    def _submit(self, job: Job) -> None:
        try:
            for index, arguments in enumerate(job.choices):
                job.requests.append(request := self.engine.submit(**arguments))
                self._owners[request] = job, index
        except (InputError, UnsupportedError) as error:
            self._cancel(job)
            self._loop.call_soon_threadsafe(job.fail, blaming_a_field(error))
        else:
            self._loop.call_soon_threadsafe(job.accept)

    def _cancel(self, job: Job) -> None:
        for request in job.requests:
            if self._owners.pop(request, None) is not None:
                self.engine.cancel(request)


def _deliver(updates: Sequence[tuple[Job, int, Update]]) -> None:
    for job, index, update in updates:
        job.tell(index, update)
