"""A call's launches, with a gap wherever a tensor went, so that they can be made again on others."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import torch

from truetile.runtime.launch import diverted, is_intercepted, start_keeping
from truetile.runtime.memory import is_lasting, noted

Tensors = list[Any]  # a call's inputs, each a tensor or None, and then its fresh tensors
Maker = Callable[[list[Any], Tensors], Any]  # gets what stands for each tensor as a pointer, and the tensors
Places = dict[tuple[int, torch.dtype], int]  # a kernel sees only an address and a type, so a view stands for its tensor


class _Unrepeatable(Exception):
    """The call uses a tensor that it did not get from `fresh`, such as a copy, or two of its tensors look alike."""


class _Launch(NamedTuple):
    start: Callable[[list[Any]], Any]
    arguments: list[Any]
    gaps: list[tuple[int, Maker]]
    takes_addresses: bool


@dataclass(frozen=True, slots=True)
class Recording:
    """It holds none of the call's tensors."""

    fresh: list[Callable[[], torch.Tensor]]
    launches: list[_Launch]
    result: Maker
    in_place: list[int]  # the inputs that it writes

    def repeat(self, inputs: tuple[Any, ...]) -> Any:
        """The call's result, or None if it must take the long way."""
        if is_intercepted():
            return None
        if self.in_place and len({inputs[place].data_ptr() for place in self.in_place}) < len(self.in_place):
            return None
        tensors = list(inputs)
        for make in self.fresh:
            tensors.append(make())
        addresses = [each if each is None else each.data_ptr() for each in tensors]
        for start, arguments, gaps, takes_addresses in self.launches:
            arguments, pointers = arguments.copy(), addresses if takes_addresses else tensors
            for index, fill in gaps:
                arguments[index] = fill(pointers, tensors)
            start(arguments)
        return self.result(tensors, tensors)


def record(
    function: Callable[..., Any], arguments: tuple[Any, ...], inputs: tuple[Any, ...]
) -> tuple[Any, Recording | None]:
    """Call the function, and keep its launches if they are all that it does."""
    if is_intercepted():
        return function(*arguments), None
    device, launches = inputs[0].device, []
    made: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []

    def note(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        launches.append((*start_keeping(kernel, device, arguments, options), arguments))

    diverting, noting = diverted.set(note), noted.set(made)
    try:
        result = function(*arguments)
    finally:
        noted.reset(noting)
        diverted.reset(diverting)
    tensors = [*inputs, *(tensor for tensor, _ in made)]
    try:
        places = _places(tensors)
        kept = [_with_gaps(*launch, places) for launch in launches]
        results = [each for each in (result if isinstance(result, tuple) else [result]) if each is not None]
        if not kept or any(each is not tensors[_place(each, places)] for each in results):
            raise _Unrepeatable
        in_place = [place for each in results if (place := _place(each, places)) < len(inputs)]
        returned = _maker(result, places)
    except _Unrepeatable:
        return result, None
    return result, returned and Recording([make for _, make in made], kept, returned, in_place)


def _places(tensors: Tensors) -> Places:
    seen = [((each.data_ptr(), each.dtype), place) for place, each in enumerate(tensors) if each is not None]
    if len(places := dict(seen)) < len(seen):
        raise _Unrepeatable
    return places


def _place(tensor: Any, places: Places) -> int:
    if not isinstance(tensor, torch.Tensor) or (tensor.data_ptr(), tensor.dtype) not in places:
        raise _Unrepeatable
    return places[tensor.data_ptr(), tensor.dtype]


def _with_gaps(start: Callable[..., Any], takes_addresses: bool, arguments: tuple[Any, ...], places: Places) -> _Launch:
    gaps = {index: fill for index, value in enumerate(arguments) if (fill := _maker(value, places)) is not None}
    kept = [None if index in gaps else value for index, value in enumerate(arguments)]
    return _Launch(start, kept, list(gaps.items()), takes_addresses)


def _maker(value: Any, places: Places) -> Maker | None:
    """What gives this value in a later call, or None if it stays the same."""
    kind = type(value)
    if _is_plain(value) or (isinstance(value, torch.Tensor) and is_lasting(value)):
        return None
    if issubclass(kind, tuple):
        gaps = {index: _place(item, places) for index, item in enumerate(value) if not _is_plain(item)}
        kept = [None if index in gaps else item for index, item in enumerate(value)]
        return _tuple_maker(kind, kept, list(gaps.items())) if gaps else None
    if is_dataclass(kind):
        return _descriptor_maker(kind, vars(value) | {"base": None}, _place(getattr(value, "base", None), places))
    place = _place(value, places)
    return lambda pointers, tensors: pointers[place]


def _is_plain(value: Any) -> bool:
    return value is None or issubclass(type(value), int | float | str)


def _tuple_maker(kind: Any, kept: list[Any], gaps: list[tuple[int, int]]) -> Maker:
    def make(pointers: list[Any], tensors: Tensors) -> Any:
        items = kept.copy()
        for index, place in gaps:
            items[index] = pointers[place]
        return tuple.__new__(kind, items)

    return make


def _descriptor_maker(kind: Any, fields: dict[str, Any], place: int) -> Maker:
    def make(pointers: list[Any], tensors: Tensors) -> Any:
        descriptor = object.__new__(kind)  # its checks held for the first, whose sizes and alignment were the same
        descriptor.__dict__ = fields.copy()
        descriptor.base = tensors[place]
        return descriptor

    return make
