"""The loop that keeps the device busy: the next step is planned and launched before this one's tokens are read."""

from collections.abc import Collection

from truetile.engine.drafts import Drafter
from truetile.engine.flight import Flight
from truetile.engine.generation import Generation
from truetile.engine.limits import Limits
from truetile.engine.runner import Runner
from truetile.engine.scheduler import Scheduler, Step


class Loop:
    def __init__(self, runner: Runner, limits: Limits, drafter: Drafter | None = None) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.cache, limits, drafter)
        self.runs_ahead = runner.device.type != "cpu"  # the CPU would only be late with each token
        self._ahead: tuple[Step, Flight] | None = None

    def step(self) -> Collection[Generation]:
        """Bring one step's results to its generations, if there is anything to run, and return those."""
        try:
            current, self._ahead = self._ahead or self._launch(None), None
            if current is None:
                return ()
            step, flight = current
            if self.runs_ahead and step.is_predictable:
                self._ahead = self._launch(flight)
            self.scheduler.settle(step, flight.land())
            return step.parts
        except BaseException:  # pages may be counted as written that are not
            self.restart()
            raise

    def restart(self) -> None:
        """Drop any step in flight, and empty the cache."""
        self._ahead = None
        self.scheduler.restart()

    def _launch(self, last: Flight | None) -> tuple[Step, Flight] | None:
        step = self.scheduler.next_step()
        return (step, self.runner.launch(step.chunks, last)) if step.chunks else None
