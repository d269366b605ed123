"""Compiles the ops' cases for chips that need not be present, and reports what each kernel uses.

python -m truetile.tools.offline --arch gfx1151 --arch sm_80 --all-plans rope
"""

import argparse
import ast
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

import truetile
from truetile.arch import Arch, lookup
from truetile.errors import InputError, TruetileError
from truetile.ops.case import Case
from truetile.ops.registry import all_cases, under_each_plan
from truetile.runtime.compiling import compiling_for
from truetile.runtime.launch import diverted
from truetile.tools.check.assembly import faults, usage

DEFAULT_CHIPS = ("gfx942", "gfx1151", "gfx1201", "sm_90")


@dataclass(frozen=True)
class Report:
    """One binary, under the first case that launches it."""

    arch: str
    case: str
    kernel: str
    warps: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    faults: list[str]

    def __str__(self) -> str:
        figures = (
            f"{self.arch:8}{self.case:44} {self.kernel:24}{self.warps:3} warps{self.shared_bytes:7} B shared"
            f"{self.registers:4} registers{self.spilled_bytes:5} B spilled"
        )
        return "\n  FAULT: ".join([figures, *self.faults])


def compile_cases(cases: Mapping[str, Case], arch: Arch, all_plans: bool = False) -> Iterator[Report]:
    """Report each distinct binary of the cases' default plans, or of all their candidates."""
    seen = set()
    for name, case in cases.items():
        trial = case.build(torch.device("cpu"))
        try:
            with compiling_for(arch) as binaries:
                list(under_each_plan(trial, None if all_plans else 0))
        except Exception as error:
            error.add_note(f"while compiling {name} for {arch.name}")
            raise
        for binary in binaries:
            if binary.compiled.hash not in seen:
                seen.add(binary.compiled.hash)
                warps, used = binary.compiled.metadata.num_warps, asdict(usage(binary, arch))
                yield Report(
                    arch.name, name, binary.name, warps, binary.shared_bytes, **used, faults=faults(binary, arch)
                )


def kernels_reached(cases: Mapping[str, Case], arch: Arch) -> set[str]:
    """The dotted names of the kernels that the cases' default plans launch on `arch`. Nothing is compiled."""
    names = set()

    def note(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        names.add(f"{kernel.fn.__module__}.{kernel.fn.__name__}")

    for case in cases.values():
        trial = case.build(torch.device("cpu"))
        with compiling_for(arch):
            token = diverted.set(note)
            try:
                trial.run()
            finally:
                diverted.reset(token)
    return names


def kernels_in_source() -> set[str]:
    """The dotted names of the package's kernels. A kernel differs from a device function in calling `await_inputs`."""
    package, names = Path(truetile.__file__).parent, set()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for function in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(function, ast.FunctionDef):
                calls = (ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call))
                if any(call.endswith("await_inputs") for call in calls):
                    names.add(f"{module}.{function.name}")
    return names


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m truetile.tools.offline", description=__doc__.splitlines()[0])
    parser.add_argument("prefix", nargs="?", default="", help="compile only the cases whose op/name starts with this")
    parser.add_argument("--arch", action="append", help=f"a chip; may be repeated (default: {' '.join(DEFAULT_CHIPS)})")
    parser.add_argument("--all-plans", action="store_true", help="compile every candidate, not only the default")
    parser.add_argument("--json", action="store_true", help="print one JSON object a binary")
    options = parser.parse_args()
    faulty = False
    try:
        cases = {name: case for name, case in all_cases().items() if name.startswith(options.prefix)}
        if not cases:
            raise InputError(f"no case starts with {options.prefix!r}: give an op's name, such as rope")
        for arch in [lookup(name) for name in options.arch or DEFAULT_CHIPS]:
            for report in compile_cases(cases, arch, options.all_plans):
                print(json.dumps(asdict(report)) if options.json else report, flush=True)
                faulty |= bool(report.faults)
    except TruetileError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return int(faulty)


if __name__ == "__main__":
    sys.exit(main())
