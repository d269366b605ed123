"""Which kernels the source holds, and which of them the cases launch."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from truetile.arch import Arch
from truetile.ops.case import Case
from truetile.ops.registry import under_each_plan
from truetile.runtime.device import cpu_as
from truetile.runtime.launch import watching


def kernels_reached(cases: Iterable[Case], arch: Arch) -> set[str]:
    """The dotted names of the kernels that the cases launch under any plan on `arch`. Nothing is compiled."""
    names = set()

    def note(kernel: Any, *_: Any) -> None:
        names.add(f"{kernel.fn.__module__}.{kernel.fn.__name__}")

    for case in cases:
        trial = case.build(torch.device("cpu"))
        with cpu_as(arch), watching(note):
            list(under_each_plan(trial))
    return names


def kernels_in_source(package: Path) -> set[str]:
    """The dotted names of a package's kernels: the jit functions that it launches, or that wait and have no caller."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in package.rglob("*.py")}
    launched = {_last_name(call.args[0]) for tree in trees.values() for call in _calls(tree, "launch") if call.args}
    return {
        ".".join((*path.relative_to(package.parent).with_suffix("").parts, function.name))
        for path, tree in trees.items()
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef)
        and any("jit" in ast.unparse(decorator) for decorator in function.decorator_list)
        and (function.name in launched or (_calls(function, "await_inputs") and not _calls(tree, function.name)))
    }


def _calls(tree: ast.AST, name: str) -> list[ast.Call]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _last_name(node.func) == name]


def _last_name(node: ast.expr) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)
