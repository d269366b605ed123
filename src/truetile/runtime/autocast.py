"""Keeps a caller's `torch.autocast` from changing the types and roundings of our own PyTorch code."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def without_autocast(function: Callable[Arguments, ResultT]) -> Callable[Arguments, ResultT]:
    """Run `function` with autocast off. Entering a context takes microseconds, so that is done only when it is on."""

    @wraps(function)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> ResultT:
        if not any(map(torch.is_autocast_enabled, _DEVICE_TYPES)):
            return function(*arguments, **options)
        with ExitStack() as stack:
            for device_type in filter(torch.is_autocast_enabled, _DEVICE_TYPES):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*arguments, **options)

    return guarded
