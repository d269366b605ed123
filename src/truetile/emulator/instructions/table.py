"""The table from an instruction's name to the function that builds its step."""

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

from truetile.emulator.waves import Step

# It gets the instruction and the groups of its pattern. It raises NotImplementedError for a form that it lacks.
Builder: TypeAlias = Callable[..., Step]

_BUILDERS: list[tuple[re.Pattern[str], Builder]] = []


def builds(pattern: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.append((re.compile(pattern), builder))
        return builder

    return register


def one_of(names: Iterable[str]) -> str:
    return f"({'|'.join(names)})"


@cache
def builder_of(name: str) -> tuple[Builder, tuple[str, ...]]:
    matches = [(builder, found.groups()) for pattern, builder in _BUILDERS if (found := pattern.fullmatch(name))]
    if len(matches) != 1:
        raise NotImplementedError("the instruction" if not matches else "an ambiguous instruction")
    return matches[0]
