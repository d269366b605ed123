"""What is timed: a model's calls at every size that the engine runs, or an op's benchmark workloads."""

from collections.abc import Iterable

from truetile.arch import Arch
from truetile.ops.linear.tiles import is_slack, rows_between
from truetile.tools.bench import suites
from truetile.tools.bench.contest import Contest
from truetile.tools.explain.call import Call
from truetile.tools.explain.calls import Embed, Gate, Norm, Sample
from truetile.tools.explain.model import CHUNK_TOKENS, MAX_BATCH, Model
from truetile.tools.tune.made import Made

_SUITES = {
    "linear": ("linear", "quantised"),
    "moe": ("moe",),
    "rope": ("rope",),
    "delta_net": ("delta_net",),
    "attention": ("paged", "ragged", "dense"),
}
_WIDTHS, _VOCABULARIES = (2048, 4096), (128_256, 151_936)
_UNBENCHMARKED: dict[str, list[Call]] = {
    "norm": [Norm(rows=rows, width=width) for width in _WIDTHS for rows in (1, 64, 2048)],
    "gate": [Gate(tokens=tokens, groups=16, width=256) for tokens in (1, 2048)],
    "embed": [Embed(tokens=tokens, hidden=width) for width in _WIDTHS for tokens in (1, 2048)],
    "sample": [Sample(rows=rows, vocabulary=size) for size in _VOCABULARIES for rows in (1, 64)],
}
OPS = ("linear", "moe", "rope", "delta_net", *_UNBENCHMARKED, "attention")  # the longest last

_MOST_FLOPS = 4e12  # of one call. A longer one fills any chip, and would take a small one seconds for each plan
_SHALLOW, _DEEP, _MOST_CACHED = 512, 16384, 2**18  # tokens of one sequence, and of all


def of_ops(ops: Iterable[str]) -> list[Contest]:
    found: list[Contest] = []
    for op in ops:
        listed = (workload for name in _SUITES.get(op, ()) for workload in suites.load(name).workloads)
        found += (workload for workload in listed if isinstance(workload, Contest) and workload.flops <= _MOST_FLOPS)
        found += map(Made, _UNBENCHMARKED.get(op, ()))
    return found


def of_model(model: Model, arch: Arch) -> list[Contest]:
    """Decodes come first, since they matter most. Each step runs at two depths, as one plan must serve both."""
    decodes = [(2**power, 1) for power in range(MAX_BATCH.bit_length())]
    lengths = [2**power for power in range(1, CHUNK_TOKENS.bit_length())]
    prefills = [(1, rows) for rows in lengths + [rows for rows in rows_between(CHUNK_TOKENS) if is_slack(rows, arch)]]
    calls: dict[Call, None] = {}
    for sequences, queries in decodes + prefills:
        for depth in (_SHALLOW, min(_DEEP, _MOST_CACHED // sequences)):
            keys = max(min(depth, model.config.context), queries)
            calls |= dict.fromkeys(call for _, call in model.step(arch, sequences, queries, keys, sequences * queries))
    return list(map(Made, calls))
