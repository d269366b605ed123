"""Skips the checks and the planning of a call that differs from an earlier one only in its tensors' memory."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from truetile import planning
from truetile.runtime.device import cpu_arch, triton_version
from truetile.runtime.tracing import is_tracing

ResultT = TypeVar("ResultT")

_MOST_KNOWN = 4096


def repeated(
    function: Callable[..., ResultT], arguments: tuple[Any, ...], tensors: tuple[Any, ...], facts: Hashable
) -> ResultT:
    """`function(*arguments)`, or the same launches on other tensors.

    `tensors` are all those among the arguments, with None for an absent one, and `facts` is everything else that the
    call depends on. The function may read an address only for its alignment to 16 bytes, or to refuse two alike. It
    returns a tensor or a tuple of them, each an input or from `memory.fresh`, and only its launches write to any.
    """
    if is_tracing():
        return function(*arguments)
    try:
        key = _key(function, tensors, facts)
        known = planning.derived.get(key)
    except (AttributeError, TypeError):  # a bad argument, which the function will name
        key = None
    if key is None:
        return function(*arguments)
    if known is not None and (result := known.repeat(tensors)) is not None:
        return result
    if triton_version() is None:  # the function will say so
        return function(*arguments)
    from truetile.runtime.recording import record

    result, recording = record(function, arguments, tensors)
    if recording is not None:
        if len(planning.derived) >= _MOST_KNOWN:
            planning.derived.clear()
        planning.derived[key] = recording
    return result


def _key(function: Callable[..., Any], tensors: tuple[Any, ...], facts: Hashable) -> Hashable:
    """None where the references run, or a caller chooses the plans."""
    arch = tensors[0].is_cpu and cpu_arch.get()
    if arch is None or planning.chooser.get() is not None:
        return None
    parts = [function, facts, arch, torch.is_grad_enabled()]
    for each in tensors:
        if each is not None:
            each = each.shape, each.stride(), each.dtype, each.device, each.data_ptr() & 15, each.requires_grad
        parts.append(each)
    return tuple(parts)
