"""An explanation as plain data, which is also its JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from truetile import tables
from truetile.arch import Arch, as_compiled_by, lookup
from truetile.checkpoints.source import Progress, silent
from truetile.errors import DeviceError, InputError
from truetile.planning import ceil_power_of_two
from truetile.tools.explain.call import Call, Question, count, parse
from truetile.tools.explain.model import CHUNK_TOKENS, GRAPHED_TOKENS, MAX_BATCH, Loading, read_model
from truetile.tools.explain.reasons import kernel_of, ruled_out, why_lost

FORMAT = 1
_TRITONS = ((3, 9), (3, 8))  # the first that can compile for a chip is assumed, if the installed one cannot

Report = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Steps(Loading):
    """The two steps of a model that are explained."""

    tokens: int = count(CHUNK_TOKENS, least=2, most=65536)  # of the prefill's one prompt
    batch: int = count(1, most=4096)  # of the decode


def chip(name: str | None, compute_units: int | None = None) -> tuple[Arch, Report]:
    """A chip as a call would see it with this machine's Triton. Without a name, it is this machine's GPU."""
    arch = lookup(name, compute_units) if name is not None else _present(compute_units)
    installed = tables.installed_triton()
    *earlier, last = ([installed] if installed and installed >= (3, 6) else []) + list(_TRITONS)
    version = next((version for version in earlier if _compiles(arch, version)), last)
    arch = as_compiled_by(arch, version)
    described = {"name": arch.name, "family": arch.family, "compute_units": arch.compute_units, "known": arch.known}
    found = [str(table.path) for table in (tables.own(arch), tables.shipped(arch)) if table is not None]
    return arch, described | {"triton": "{}.{}".format(*version), "tables": found}


def _compiles(arch: Arch, version: tuple[int, int]) -> bool:
    try:
        as_compiled_by(arch, version)
    except DeviceError:
        return False
    return True


def _present(compute_units: int | None) -> Arch:
    import torch

    from truetile.runtime.device import chip_of

    if not torch.cuda.is_available():
        raise InputError("this machine has no GPU to explain: name a chip, as in --arch gfx1151 or --arch sm_90")
    found = chip_of(0)
    return lookup(found.name, compute_units or found.compute_units)


def explain_call(call: Call, arch: Arch) -> Report:
    """Every launch, and at the top the choice for the main one."""
    launches = [_launch(question, arch) for question in call.questions(arch)]
    main = next(launch for launch in launches if launch["launch"] == call.main_launch)
    choice = {key: value for key, value in main.items() if key not in ("launch", "planner", "problem")}
    return {"op": call.op, "call": str(call), "arguments": asdict(call), **choice, "launches": launches}


def explain_model(name: str, words: Sequence[str], arch: Arch, progress: Progress = silent) -> Report:
    asked = parse(Steps, "a model", words)
    model, steps = read_model(name, asked.dtype, progress), {}
    tokens = min(asked.tokens, model.config.context)
    padded, batch = next((size for size in GRAPHED_TOKENS if size >= tokens), 0), ceil_power_of_two(asked.batch)
    prefill = (min(padded, MAX_BATCH), padded, padded) if padded else (1, tokens, tokens)
    for step, (sequences, queries, rows) in (("prefill", prefill), ("decode", (batch, 1, batch))):
        counted = model.step(arch, sequences, queries, max(tokens, queries), rows).items()
        calls = [{"name": name, "count": times} | explain_call(call, arch) for (name, call), times in counted]
        steps[step] = {"sequences": sequences, "tokens": rows, "calls": calls}
    return {"model": name, "dtype": model.dtype, "steps": steps}


def _launch(question: Question, arch: Arch) -> Report:
    planner, problem = question.planner, question.problem
    plan = planner(problem, arch)
    others = (other for other in planner.candidates(problem, arch) if other != plan)
    return {
        "launch": question.launch,
        "planner": planner.op,
        "problem": tables.record(problem),
        "plan": _fields(plan),
        "why": plan.why,
        "evidence": plan.evidence,
        "others": [{"plan": _fields(other), "why": why_lost(question, other, plan, arch)} for other in others],
        "ruled_out": ruled_out(question, arch),
    }


def _fields(plan: Any) -> Report:
    return ({"kernel": kernel} if (kernel := kernel_of(plan)) else {}) | tables.record(plan, whole=True)
