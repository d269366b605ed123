"""The flops that a test of a whole model must do, and the bytes that it must read."""

from truetile.models.config import ModelConfig
from truetile.models.weights import parameter_count
from truetile.tools.bench.attending import pairs
from truetile.tools.model_bench.trials import Trial


def demand(config: ModelConfig, weight_bytes: int, trial: Trial) -> tuple[int, int]:
    """For a prompt in one step, or for a reply, in a 16-bit type.

    It is an estimate: every weight has the model's mean size, tokens choose their experts at random, and recurrent
    layers count only their projections.
    """
    steps, queries = (trial.generated, 1) if trial.generated else (1, trial.prompt)
    tokens, head = trial.streams * queries, config.vocabulary * config.hidden
    multiplied = read = float(parameter_count(config) - head * (1 if config.tied_head else 2))
    if (mixture := config.mixture) is not None:
        layers = sum(map(config.is_sparse, range(config.layers)))
        experts = 3 * layers * mixture.experts * mixture.intermediate * config.hidden
        unchosen = 1 - mixture.top_k / mixture.experts
        multiplied, read = multiplied - experts * unchosen, read - experts * unchosen**tokens
    flops = 2 * steps * (tokens * multiplied + trial.streams * head)
    moved = steps * (read + head) * weight_bytes / parameter_count(config)

    windows = [window for window, recurrent in zip(config.windows, config.recurrent, strict=True) if not recurrent]
    for window in windows:
        for end in range(trial.depth + queries, trial.depth + steps * queries + 1, queries):
            keys = min(end, window or end)
            scored = pairs(min(queries, keys), keys, True) + max(queries - keys, 0) * keys
            flops += 4 * trial.streams * scored * config.q_heads * config.head_size
            moved += 4 * trial.streams * keys * config.kv_heads * config.head_size
    return round(flops), round(moved)
