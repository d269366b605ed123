"""A call of an op as its sizes and options, and reading one from `key=value` words."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, TypeVar

from truetile.arch import Arch
from truetile.errors import InputError
from truetile.planning import Planner

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_LARGEST = 2**28 - 1  # attention's bound on a length, and the tightest of any op's
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}

RecordT = TypeVar("RecordT")


class Question(NamedTuple):
    """What one launch asks of a planner."""

    launch: str
    planner: Planner[Any, Any]
    problem: Any


def count(default: Any = MISSING, least: int = 1, most: int = _LARGEST) -> Any:
    """A whole-number field with its own range. A default of 0 stands for "none", or for another field's value."""
    return field(default=default, metadata={"least": least, "most": most})


def choice(*choices: str) -> Any:
    return field(default=choices[0], metadata={"choices": choices})


@dataclass(frozen=True, kw_only=True)
class Call(ABC):
    """Its tensors are contiguous, as fresh ones are. Other strides may get other plans, which give the same bits."""

    op: ClassVar[str]
    main_launch: ClassVar[str]  # whose plan stands for the call's

    dtype: str = choice(*ELEMENT_BYTES)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @abstractmethod
    def questions(self, arch: Arch) -> Iterator[Question]:
        """One for each planned launch, in order."""

    def _settle(self, **values: Any) -> None:
        """Fill in the defaults that follow from other fields."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def __str__(self) -> str:
        """The words that describe it, without those that are implied."""
        needed = {item.name: getattr(self, item.name) for item in fields(self)}
        for item in reversed(fields(self)):
            fewer = {name: value for name, value in needed.items() if name != item.name}
            if item.default is not MISSING and _made(type(self), fewer) == self:
                needed = fewer
        return " ".join([self.op, *(f"{name}={str(value).lower()}" for name, value in needed.items())])


def _made(kind: type[Call], values: dict[str, Any]) -> Call | None:
    try:
        return kind(**values)
    except InputError:
        return None


def parse(kind: type[RecordT], subject: str, words: Sequence[str]) -> RecordT:
    """A dataclass from `key=value` words."""
    known: dict[str, Field[Any]] = {item.name: item for item in fields(kind)}  # type: ignore[arg-type]
    required = [name for name, item in known.items() if item.default is MISSING]
    usage = " ".join([*(f"{name}=" for name in required), *(f"[{name}=]" for name in known if name not in required)])
    values: dict[str, Any] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or key not in known:
            raise InputError(f"{subject} does not take {word!r:.40}: give {usage}")
        if key in values:
            raise InputError(f"{key} is given twice: give it once")
        values[key] = _value(known[key], text)
    if missing := [name for name in required if name not in values]:
        raise InputError(f"{subject} needs {', '.join(missing)}: give {usage}")
    return kind(**values)


def _value(item: Field[Any], text: str) -> Any:
    if item.type is int:
        least, most = item.metadata.get("least", 1), item.metadata.get("most", _LARGEST)
        if re.fullmatch(r"[0-9]{1,10}", text) and least <= int(text) <= most:
            return int(text)
        wanted = f"a whole number from {least} to {most:,}"
    elif item.type is str:
        full, choices = _SHORT_NAMES.get(text, text), item.metadata.get("choices")
        if choices is None or full in choices:
            return text if choices is None else full
        wanted = " or ".join(filter(None, choices))
    elif text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    else:
        wanted = "true or false"
    raise InputError(f"{item.name} must be {wanted}, and is {text!r:.40}")
