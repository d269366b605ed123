"""Runs the same requests alone and under random schedules, and compares every token, row of logits and score."""

import random
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import torch

from truetile.checkpoints.source import Progress
from truetile.engine.drafts import Drafter
from truetile.engine.flight import Probe
from truetile.engine.generation import Generation
from truetile.engine.limits import Limits
from truetile.engine.loop import Loop
from truetile.engine.runner import Runner
from truetile.engine.sampling import Sampling
from truetile.engine.scheduler import Scheduler

# Each way runs requests concurrently, and the last has all the others' disturbances at once.
WAYS = ("concurrent", "resumed", "chunked", "preempted", "drafted", "mixed")

_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=1.0),
    Sampling(temperature=0.8, top_k=40, top_p=0.9),
    Sampling(),
    Sampling(temperature=1.2, min_p=0.05, logit_bias={1: 2.0}),
    Sampling(temperature=0.7, repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.3),
)


@dataclass(frozen=True)
class Scope:
    comparisons: int  # replies, each against the same request alone
    requests: int
    longest_prompt: int
    new_tokens: int


@dataclass
class Findings:
    comparisons: int = 0
    tokens: int = 0
    accepted: int = 0  # drafted tokens
    rejected: int = 0
    differences: list[str] = field(default_factory=list)
    unexercised: list[str] = field(default_factory=list)  # ways whose disturbance never took place


def compare_schedules(
    runner: Runner,
    scope: Scope,
    *,
    exact: bool,
    seed: int,
    progress: Progress,
    drafter: Drafter | None = None,
    fault: bool = False,
) -> Findings:
    """Unless `exact`, only tokens are compared. A `drafter` drafts in the mixed way. The cache must not be in use."""
    trial = _Trial(runner, random.Random(seed), exact, fault, progress, scope.comparisons)
    runner.probe = _checksum(runner.decoder.config.vocabulary, runner.device)
    try:
        requests = _requests(runner, scope, trial.draw)
        for done, request in enumerate(requests, 1):
            trial.run_alone(request)
            progress("running alone", done, len(requests))
        for index, way in enumerate(WAYS):
            share = len(range(index, scope.comparisons, len(WAYS)))
            listed = [each for each in requests for _ in range(2)] if way == "resumed" else requests
            trial.run(way, list(islice(cycle(listed), share)), drafter)
    finally:
        runner.probe = None
        runner.cache.clear()
    return trial.findings


def _checksum(vocabulary: int, device: torch.device) -> Probe:
    """64 bits a row. The factors are odd, so a change to any one logit changes it."""
    factors = torch.randint(2**62, (vocabulary,), generator=torch.Generator().manual_seed(0)).mul_(2).add_(1).to(device)
    return lambda logits: (logits.view(torch.int32).long() * factors).sum(1)


def _requests(runner: Runner, scope: Scope, draw: random.Random) -> list[Generation]:
    """Prompts from the longest down to one token. Every third starts as the longest does."""
    longest = max(min(scope.longest_prompt, runner.max_tokens, runner.context - scope.new_tokens), 1)
    vocabulary, requests = range(runner.decoder.config.vocabulary), list[Generation]()
    for index in range(scope.requests):
        length = round(longest ** (1 - (index / max(scope.requests - 1, 1)) ** 2))
        shared = requests[0].token_ids[: 3 * length // 4] if index % 3 == 1 else []
        prompt = shared + draw.choices(vocabulary, k=length - len(shared))
        sampling = replace(_SAMPLINGS[index % len(_SAMPLINGS)], seed=draw.getrandbits(63))
        request = Generation(prompt, length, min(length + scope.new_tokens, runner.context), sampling)
        request.wants_logprobs = 3 if index % 4 == 2 else None
        request.wants_prompt_logprobs = 1 if index % 7 == 3 else None
        requests.append(request)
    return requests


class _Oracle:
    """Drafts the right tokens and some wrong ones, so that any model's drafts are both accepted and rejected."""

    cost = 0.0

    def __init__(self, originals: Mapping[Generation, Generation], draw: random.Random) -> None:
        self.originals, self.draw, self.has_erred = originals, draw, False

    def propose(self, wanted: Mapping[Generation, int]) -> Mapping[Generation, list[int]]:
        right = {each: self.originals[each].token_ids[len(each.token_ids) :][:count] for each, count in wanted.items()}
        return {each: self._spoilt(tokens) for each, tokens in right.items()}

    def _spoilt(self, tokens: list[int]) -> list[int]:
        """The first long draft is wrong in its last token alone, so that a short trial has both outcomes too."""
        if len(tokens) > 2 and not self.has_erred:
            self.has_erred = True
            return [*tokens[:-1], abs(tokens[-1] - 1)]
        return [token if self.draw.random() < 0.75 else abs(token - 1) for token in tokens]


@dataclass
class _Trial:
    runner: Runner
    draw: random.Random
    exact: bool
    fault: bool
    progress: Progress
    total: int
    findings: Findings = field(default_factory=Findings)

    def run_alone(self, request: Generation) -> None:
        loop = Loop(self.runner, Limits(1, self.runner.max_tokens, prefix_cache=False))
        loop.runs_ahead = False
        loop.scheduler.add([request])
        while request.finish_reason is None:
            loop.step()

    def run(self, way: str, originals: list[Generation], drafter: Drafter | None) -> None:
        runner, draw, active = self.runner, self.draw, set(WAYS) if way == "mixed" else {way}
        runner.cache.clear()
        copies = {self._copy(each, "resumed" in active): each for each in draw.sample(originals, len(originals))}
        drafts = min(7, runner.max_batch - 1) if "drafted" in active else 0
        limits = Limits(runner.max_batch, runner.max_tokens, None, "resumed" in active, drafts)
        drafter = drafter if drafter and way == "mixed" else _Oracle(copies, draw)
        loop = Loop(runner, limits, drafter if drafts else None)
        scheduler, arriving, seen = loop.scheduler, deque(copies), {"mixed"}
        loop.runs_ahead, largest_chunk = True, max(originals[0].prompt_length // 3, 1)
        while arriving or scheduler.running or scheduler.waiting:
            crowd = max(round(runner.max_batch ** draw.random()), 2) - len(scheduler.running) - len(scheduler.waiting)
            if draw.random() < 0.3 or not scheduler.running:
                scheduler.add(arriving.popleft() for _ in range(min(crowd, len(arriving))))
            if "chunked" in active:
                scheduler.limits = replace(limits, chunk_tokens=round(largest_chunk ** draw.random() ** 0.5))
            if "preempted" in active and scheduler.running and ("preempted" not in seen or draw.random() < 0.15):
                scheduler.preempt(draw.choice(scheduler.running))
                seen.add("preempted")
            loop.step()
            if self.fault and scheduler.running:
                self._disturb(scheduler, scheduler.running[0])
            if len(scheduler.running) > 1:
                seen.add("concurrent")
            if any((each.reused or 0) < each.cached < each.prompt_length for each in scheduler.running):
                seen.add("chunked")
            unfinished = len(arriving) + len(scheduler.running) + len(scheduler.waiting)
            self.progress("comparing", self.findings.comparisons + len(copies) - unfinished, self.total)
        counters = scheduler.counters()
        accepted, rejected = counters.accepted_tokens, counters.drafted_tokens - counters.accepted_tokens
        self.findings.accepted += accepted
        self.findings.rejected += rejected
        if not {"resumed": counters.prefix_hit_tokens, "drafted": accepted and rejected}.get(way, way in seen):
            self.findings.unexercised.append(way)
        for copy, original in copies.items():
            self._compare(way, copy, original)

    def _disturb(self, scheduler: Scheduler, generation: Generation) -> None:
        """Scale its cached values, or a hybrid's state. Logits show the last bits, and tokens need a gross change."""
        cache, factor = self.runner.cache, 1 + 2**-6 if self.exact else -1
        if scheduler.states is not None:
            cache.states.layers[0][1][scheduler.states.slot_of(generation)].mul_(factor)
        elif generation.pages:
            cache.paged[0][1][generation.pages[0]].mul_(factor)

    def _copy(self, original: Generation, resumes: bool) -> Generation:
        """A resumed one may have part of the reply in its prompt, unless that would change what it asks for."""
        length = original.prompt_length
        if resumes and not original.sampling.penalises and original.wants_prompt_logprobs is None:
            length += self.draw.randrange(len(original.pieces) // 2 + 1)
        copy = Generation(original.token_ids[:length], length, original.limit, original.sampling)
        copy.wants_logprobs, copy.wants_prompt_logprobs = original.wants_logprobs, original.wants_prompt_logprobs
        return copy

    def _compare(self, way: str, copy: Generation, original: Generation) -> None:
        skipped = copy.prompt_length - original.prompt_length
        pairs: dict[str, tuple[object, object]] = {"tokens": (copy.token_ids, original.token_ids)}
        if self.exact:
            pairs["logits"] = copy.probes, original.probes[skipped:]
            pairs["log-probabilities"] = copy.logprobs, original.logprobs[skipped:]
            pairs["prompt log-probabilities"] = copy.prompt_logprobs, original.prompt_logprobs
        self.findings.comparisons += 1
        self.findings.tokens += len(copy.pieces)
        if wrong := [name for name, (found, expected) in pairs.items() if found != expected]:
            kind = "seeded" if copy.sampling.temperature else "greedy"
            self.findings.differences.append(
                f"{way}, {kind}, after a prompt of {copy.prompt_length:,} tokens: other {' and '.join(wrong)}"
            )
