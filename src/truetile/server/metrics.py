"""What /metrics reports, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from truetile.engine.api import Engine

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_GAUGES = {
    "running": "Choices in the batch.",
    "waiting": "Choices that wait for a place in it.",
    "pages": "Pages in the cache.",
    "free_pages": "Pages that no choice holds.",
    "state_slots": "Slots for recurrent state, which only a hybrid model has.",
    "free_state_slots": "State slots that no choice holds.",
}
_TOTALS = {
    "steps": "Steps of the model.",
    "prompt_tokens": "Tokens of prompts.",
    "generated_tokens": "Tokens generated.",
    "prefix_hit_tokens": "Tokens of prompts that were found in the cache.",
    "preemptions": "Times that a choice gave up its pages.",
    "drafted_tokens": "Tokens drafted.",
    "accepted_tokens": "Drafted tokens that were right.",
}


class Metrics(Collector):
    """The engine's counters are read when they are asked for, so they cost a step nothing."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.responses = Counter("truetile_responses", "Responses, by status.", ["status"], registry=self.registry)
        self.first_token = self._seconds("first_token", "From a request's arrival to its first token.")
        self.duration = self._seconds("request", "From a request's arrival to its last token.")

    def collect(self) -> Iterator[Metric]:
        counters = self.engine.counters()
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"truetile_{name}", meaning, value=getattr(counters, name))
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"truetile_{name}", meaning, value=getattr(counters, name))

    def page(self) -> bytes:
        return generate_latest(self.registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"truetile_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
