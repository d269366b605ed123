"""A call's one launch, with a gap wherever a tensor went, so that it can be made again on others."""

from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from truetile.runtime.lasting import is_lasting
from truetile.runtime.launch import diverted, is_intercepted, start

Tensors = tuple[Any, ...]  # each a tensor or None
Maker = Callable[[Tensors], Any]  # gives one argument, from a call's inputs followed by its new tensors


class _Unrepeatable(Exception):
    """The launch takes a tensor that the call made on the way, such as a copy."""


@dataclass(frozen=True, slots=True)
class Recording:
    """It holds none of the call's tensors."""

    kernel: Any
    device: torch.device
    arguments: list[Any]
    options: dict[str, Any]
    gaps: list[tuple[int, Maker]]
    new: list[tuple[tuple[int, ...], torch.dtype]]
    returned: int | list[int | None]  # places among the tensors
    in_place: bool

    def repeat(self, tensors: Tensors) -> Any:
        """The call's result, or None if it must take the long way."""
        if is_intercepted() or (self.in_place and _places(tensors) is None):
            return None
        device, arguments, returned = self.device, self.arguments.copy(), self.returned
        for shape, dtype in self.new:
            tensors += (torch.empty(shape, dtype=dtype, device=device),)
        for index, make in self.gaps:
            arguments[index] = make(tensors)
        start(self.kernel, device, arguments, self.options)
        if isinstance(returned, int):
            return tensors[returned]
        return tuple([None if place is None else tensors[place] for place in returned])


def record(function: Callable[..., Any], arguments: tuple[Any, ...], tensors: Tensors) -> tuple[Any, Recording | None]:
    """Call the function, and keep its launch if it makes just one."""
    if is_intercepted():
        return function(*arguments), None
    launches, device = [], tensors[0].device

    def note(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        launches.append((kernel, arguments, options))
        start(kernel, device, arguments, options)

    token = diverted.set(note)
    try:
        result = function(*arguments)
    finally:
        diverted.reset(token)
    try:
        return result, _recording(*launches[0], tensors, result) if len(launches) == 1 else None
    except _Unrepeatable:
        return result, None


def _recording(
    kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], inputs: Tensors, result: Any
) -> Recording:
    results = result if isinstance(result, tuple) else (result,)
    written = [each for each in results if each is not None]
    new = [each for each in written if not any(each is given for given in inputs)]
    places = _places((*inputs, *new))
    if places is None or not all(each.is_contiguous() for each in new):
        raise _Unrepeatable
    returned = [None if each is None else places[each.data_ptr(), each.dtype] for each in results]
    gaps = {index: make for index, value in enumerate(arguments) if (make := _maker(value, places)) is not None}
    return Recording(
        kernel,
        inputs[0].device,
        [None if index in gaps else value for index, value in enumerate(arguments)],
        options,
        list(gaps.items()),
        [(tuple(each.shape), each.dtype) for each in new],
        returned if isinstance(result, tuple) else places[result.data_ptr(), result.dtype],
        in_place=len(new) < len(written),
    )


def _places(tensors: Tensors) -> dict[tuple[int, torch.dtype], int] | None:
    """A kernel sees only an address and a type, so a view stands for its tensor. None if two look alike."""
    seen = [((each.data_ptr(), each.dtype), place) for place, each in enumerate(tensors) if each is not None]
    places = dict(seen)
    return places if len(places) == len(seen) else None


def _maker(value: Any, places: dict[tuple[int, torch.dtype], int]) -> Maker | None:
    """None for an argument that stays the same."""

    def place_of(tensor: Any) -> int:
        if not isinstance(tensor, torch.Tensor) or (tensor.data_ptr(), tensor.dtype) not in places:
            raise _Unrepeatable
        return places[tensor.data_ptr(), tensor.dtype]

    kind = type(value)
    if isinstance(value, torch.Tensor):
        return None if is_lasting(value) else itemgetter(place_of(value))
    if hasattr(kind, "renewal"):  # scratch memory, which knows how to make its like
        return partial(_renewed, value.renewal())
    if isinstance(value, tuple) and all(map(_is_plain, value[1:])):
        return partial(_view, kind, place_of(value[0]), value[1:])
    if is_dataclass(kind):  # a tensor descriptor
        return partial(_descriptor, kind, place_of(getattr(value, "base", None)), vars(value) | {"base": None})
    if not _is_plain(value):
        raise _Unrepeatable
    return None


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _renewed(make: Callable[[], Any], tensors: Tensors) -> Any:
    return make()


def _view(kind: type[tuple[Any, ...]], place: int, rest: tuple[Any, ...], tensors: Tensors) -> Any:
    return tuple.__new__(kind, (tensors[place], *rest))


def _descriptor(kind: type, place: int, fields: dict[str, Any], tensors: Tensors) -> Any:
    descriptor: Any = object.__new__(kind)
    vars(descriptor).update(fields, base=tensors[place])
    return descriptor
