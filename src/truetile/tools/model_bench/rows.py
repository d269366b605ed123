"""A test's results, under llama-bench's names wherever it has the field."""

import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import torch

import truetile
from truetile.engine.api import Engine, token_hash
from truetile.models.weights import parameter_count
from truetile.runtime.checks import dtype_name
from truetile.tools.model_bench import traffic
from truetile.tools.model_bench.printing import Row
from truetile.tools.model_bench.timing import Sample
from truetile.tools.model_bench.trials import Trial

FORMAT_VERSION = 1


class Subject(NamedTuple):
    """A loaded model, and how it was asked for."""

    model: str
    engine: Engine
    drafting: bool
    bandwidth: float | None  # its card's


def row_of(subject: Subject, trial: Trial, samples: Sequence[Sample]) -> Row:
    engine, times = subject.engine, [sample.nanoseconds for sample in samples]
    speeds = [1e9 * trial.tokens / time for time in times]
    token_ids = [token for sample in samples for token in sample.token_ids]
    read = None if subject.drafting else traffic.bytes_read(engine, trial)
    rate = read and 1e9 * read / statistics.fmean(times)
    on_gpu = engine.device.type == "cuda"
    return {
        "format_version": FORMAT_VERSION,
        "build_version": truetile.__version__,
        "gpu_info": torch.cuda.get_device_name(engine.device) if on_gpu else "",
        "backends": ("ROCm" if torch.version.hip else "CUDA") if on_gpu else "CPU",
        "model_filename": subject.model,
        "model_type": f"{engine.config.family} {'quantised' if engine.config.packed else dtype_name(engine.dtype)}",
        "model_size": traffic.weight_bytes(engine),
        "model_n_params": parameter_count(engine.config),
        "fingerprint": engine.fingerprint,
        "test": trial.name,
        "n_prompt": trial.prompt,
        "n_gen": trial.generated,
        "n_depth": trial.depth,
        "n_streams": trial.streams,
        "test_time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "avg_ns": round(statistics.fmean(times)),
        "stddev_ns": round(_spread(times)),
        "avg_ts": statistics.fmean(speeds),
        "stddev_ts": _spread(speeds),
        "bytes_a_second": rate and round(rate),
        "bandwidth_share": rate / subject.bandwidth if rate and subject.bandwidth else None,
        "token_hash": token_hash(token_ids),
        "samples_ns": times,
        "samples_ts": speeds,
    }


def compared(baseline: Row, candidate: Row) -> Row:
    """The baseline's row with the candidate's beside it. Each ratio is of two runs that were neighbours in time."""
    ratios = [second / first for first, second in zip(baseline["samples_ts"], candidate["samples_ts"], strict=True)]
    own = ("model_filename", "fingerprint", "avg_ts", "stddev_ts", "token_hash", "samples_ts")
    return {
        **baseline,
        **{f"candidate_{name}": candidate[name] for name in own},
        "ratio": statistics.median(ratios),
        "lowest_ratio": min(ratios),
        "highest_ratio": max(ratios),
        "same_tokens": baseline["token_hash"] == candidate["token_hash"],
    }


def _spread(values: Sequence[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
