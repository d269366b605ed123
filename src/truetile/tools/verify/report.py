"""Both halves of a verification, and the line that sums them up."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from truetile.checkpoints.source import Progress, silent
from truetile.engine.api import Engine
from truetile.engine.sampling import Sampling
from truetile.errors import DeviceError
from truetile.runtime.device import INTERPRETING, arch_of, cpu_as
from truetile.tools.verify.accuracy import MOST_DIVERGENCE, Accuracy, accuracy, all_logits
from truetile.tools.verify.schedules import Findings, Scope, compare_schedules

_ON_A_GPU = Scope(comparisons=1200, requests=48, longest_prompt=2700, new_tokens=24)
_ON_THE_CPU = Scope(comparisons=36, requests=6, longest_prompt=150, new_tokens=8)
_OPENING = "The river rose through the night, and by morning"


@dataclass(frozen=True)
class Report:
    findings: Findings
    exact: bool
    accuracy: Accuracy | str  # or why it was not measured
    fingerprint: str

    @property
    def passed(self) -> bool:
        close = isinstance(self.accuracy, str) or self.accuracy.divergence <= MOST_DIVERGENCE
        return close and not self.findings.differences and not self.findings.unexercised

    def __str__(self) -> str:
        findings, measured = self.findings, self.accuracy
        compared = "logits and tokens" if self.exact else "tokens only, as the CPU references promise no bits"
        parts = [
            f"{len(findings.differences):,} of {findings.comparisons:,} replies differ from the same request alone "
            f"({findings.tokens:,} tokens, {findings.accepted:,} drafts accepted and {findings.rejected:,} rejected; "
            f"{compared})"
        ]
        if findings.unexercised:
            parts.append(f"never {' or '.join(findings.unexercised)}: raise --comparisons or the model's limits")
        if isinstance(measured, str):
            parts.append(f"not compared with float32 ({measured})")
        else:
            parts.append(
                f"against float32 over {measured.tokens:,} tokens, KL {measured.divergence:.1e} "
                f"(limit {MOST_DIVERGENCE}) and top-1 {measured.agreement:.1%}"
            )
        return f"{'ok' if self.passed else 'FAILED'}: {'; '.join(parts)}; fingerprint {self.fingerprint}"


def verify(
    engine: Engine,
    load_reference: Callable[[], Engine] | str,
    *,
    comparisons: int | None = None,
    reference_tokens: int = 256,
    seed: int = 0,
    fault: bool = False,
    progress: Progress = silent,
) -> Report:
    """Check an idle engine. `load_reference` loads its model in float32 on the CPU, or says why nothing can."""
    exact, drafting = arch_of(engine.device) is not None, engine._scheduler.drafting
    scope = _ON_THE_CPU if engine.device.type == "cpu" or INTERPRETING else _ON_A_GPU
    findings = compare_schedules(
        engine._runner,
        replace(scope, comparisons=comparisons or scope.comparisons),
        exact=exact,
        seed=seed,
        progress=progress,
        drafter=None if drafting is None else drafting.drafter,
        fault=fault,
    )
    measured = load_reference if isinstance(load_reference, str) else _measure(engine, load_reference, reference_tokens)
    return Report(findings, exact, measured, engine.fingerprint)


def _measure(engine: Engine, load_reference: Callable[[], Engine], tokens: int) -> Accuracy | str:
    """On text that the model wrote itself, which suits any model."""
    opening = (engine.tokenizer.encode(_OPENING, raw=True) if engine.tokenizer else [0])[: min(tokens, engine.context)]
    request = engine.submit(opening, Sampling(temperature=1.0), max_tokens=tokens - len(opening), ignore_eos=True)
    token_ids = list(request.prompt_token_ids)
    while engine.busy:
        token_ids += (token for update in engine.step() for token in update.token_ids)
    ours = all_logits(engine._runner, token_ids)
    with cpu_as(None):
        try:
            reference = load_reference()
        except DeviceError as error:
            return str(error).rpartition(":")[0]  # without the advice, which is for another command
        return accuracy(ours, all_logits(reference._runner, token_ids))
