"""Tuning tables: the plans that `truetile tune` found faster than the rules', in one JSON file for each chip.

A row only names a plan. The planner looks for it among its own candidates, so no file can make it run anything else.
"""

import importlib.util
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any

import truetile
from truetile.arch import Arch
from truetile.errors import InputError

FORMAT = 1
SHIPPED = Path(__file__).parent / "tuned"
# A field with this metadata is recorded only off its default, so tables written before it was added keep their rows.
UNLESS_DEFAULT = {"recorded": "unless default"}

_MOST_BYTES = 16 * 2**20
_log = logging.getLogger("truetile")


class UnusableTable(InputError):
    """A file is corrupt, stale or from another chip."""


@dataclass(frozen=True)
class Row:
    op: str
    problem: Any  # as `record` gives it, and so is the plan
    plan: Any
    speedup: float  # over the plan that it replaces, for the whole call

    @property
    def key(self) -> str:
        return key_of(self.op, self.problem)


@dataclass(frozen=True)
class Table:
    path: Path
    rows: Mapping[str, Row]  # by key


def record(value: Any, whole: bool = False) -> Any:
    """A problem or a plan as plain JSON values, without the fields that do not tell one from another.

    A table also leaves out the later fields that are at their defaults, and a `whole` record does not.
    """
    if is_dataclass(value):
        held = ((item, getattr(value, item.name)) for item in fields(value) if item.compare)
        kept = ((item, own) for item, own in held if whole or item.metadata != UNLESS_DEFAULT or own != item.default)
        return {item.name: record(own) for item, own in kept}
    return [record(item) for item in value] if isinstance(value, tuple) else value


def key_of(op: str, recorded_problem: Any) -> str:
    return json.dumps([op, recorded_problem], sort_keys=True)


def own_path(arch: Arch) -> Path:
    """Where this user's table for a chip lies. Cards of one target differ in their compute units."""
    config = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    folder = os.environ.get("TRUETILE_TABLES") or os.path.join(config, "truetile")
    return Path(os.path.expanduser(folder), f"{arch.name}-{arch.compute_units}.json")


@cache
def own(arch: Arch) -> Table | None:
    """The user's table, which a process reads once."""
    return _usable(own_path(arch), arch, logging.WARNING)


@cache
def shipped(arch: Arch) -> Table | None:
    """The package's table. One that was measured with another Triton is not the user's to repair."""
    return _usable(SHIPPED / own_path(arch).name, arch, logging.INFO)


def _usable(path: Path, arch: Arch, level: int) -> Table | None:
    try:
        return read(path, arch)
    except UnusableTable as error:
        _log.log(level, "truetile ignores a tuning table: %s: run `truetile tune` again, or delete it", error)
        return None


@cache
def warn_of_illegal(path: Path, op: str) -> None:
    message = "truetile ignores a tuning table's row: %s names an illegal plan for %s: tune again, or delete it"
    _log.log(logging.INFO if path.parent == SHIPPED else logging.WARNING, message, path, op)


def read(path: Path, arch: Arch) -> Table | None:
    """None if there is no such file."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UnusableTable(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError) as error:
        raise UnusableTable(f"{path} is corrupt (it is not JSON)") from error
    if not isinstance(content, dict):
        raise UnusableTable(f"{path} is corrupt (it is not a JSON object)")
    for name, wanted in _header(arch).items():
        if (found := content.get(name)) != wanted:
            fault = "is from another chip" if name in ("chip", "compute_units") else "is stale"
            raise UnusableTable(f"{path} {fault} (its {name} is {found!r:.40}, not {wanted!r})")
    listed = content.get("rows")
    if not isinstance(listed, list) or not all(map(_is_row, listed)):
        raise UnusableTable(f"{path} is corrupt (a row is malformed)")
    return Table(path, {row.key: row for row in (Row(**each) for each in listed)})


def _is_row(value: Any) -> bool:
    whole = isinstance(value, dict) and value.keys() == {item.name for item in fields(Row)}
    return whole and isinstance(value["op"], str) and isinstance(value["speedup"], float)


def update(arch: Arch, changes: Mapping[str, Row | None]) -> Path | None:
    """Set or remove rows of the user's table, atomically. A file that cannot be used is kept, at the path returned."""
    path, kept = own_path(arch), None
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        table = read(path, arch)
    except UnusableTable:
        names = (path.with_suffix(f".unused-{number}.json") for number in range(1, 2**31))
        table, kept = None, path.rename(next(name for name in names if not os.path.lexists(name)))
    rows = {**(table.rows if table else {}), **changes}
    lines = ",".join(f"\n{json.dumps(asdict(row))}" for _, row in sorted(rows.items()) if row is not None)
    draft = path.with_suffix(f".{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(f'{json.dumps(_header(arch))[:-1]}, "rows": [{lines}\n]}}\n')  # a line a row, for diffs
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return kept


def _header(arch: Arch) -> dict[str, Any]:
    """What a table holds for. Another compiler may order the same plans differently."""
    version = installed_triton()
    return {
        "format": FORMAT,
        "chip": arch.name,
        "compute_units": arch.compute_units,
        "truetile": truetile.__version__,
        "triton": version and "{}.{}".format(*version),
    }


@cache
def installed_triton() -> tuple[int, int] | None:
    """Triton's major and minor version, read without importing it. Its distributions go by several names."""
    spec = importlib.util.find_spec("triton")
    source = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    found = re.search(r"__version__ = ['\"](\d+)\.(\d+)", source)
    return (int(found[1]), int(found[2])) if found else None
