"""Joining the rows of several weights into one."""

from collections.abc import Hashable, Iterable

import torch

from truetile.errors import InputError
from truetile.formats.dense import Dense
from truetile.formats.packed import Packed
from truetile.formats.weight import Weight


def concatenate(weights: Iterable[Weight | torch.Tensor], rows: int | None = None) -> Weight | None:
    """One weight with the rows of each in turn, or None if their formats differ.

    Given the total of `rows`, it takes the weights one at a time, so a generator of them never doubles the memory.
    """
    if rows is None:
        weights = list(weights)
        if len({_kind(weight) for weight in weights}) > 1:
            return None
        rows = sum(weight.shape[0] for weight in weights)
    whole: Packed | Dense | None = None
    filled = 0
    for weight in weights:
        part = Dense(weight) if isinstance(weight, torch.Tensor) else weight
        if not isinstance(part, Packed | Dense):
            return None
        whole = whole or _like(part, rows)
        if _kind(part) != _kind(whole):
            return None
        if (part.shape[1], part.dtype, part.device) != (whole.shape[1], whole.dtype, whole.device):
            raise InputError("weights must have one depth, dtype and device to be concatenated")
        if filled + part.shape[0] > rows:
            raise InputError(f"weights have more than the {rows} rows that were stated: pass their total as rows")
        if isinstance(whole, Dense):
            whole.matrix[filled : filled + part.shape[0]] = part.decode()
        elif isinstance(part, Packed):
            whole.place(filled, part)
        filled += part.shape[0]
    if whole is None:
        raise InputError("weights is empty: pass at least one weight to concatenate")
    if filled < rows:
        raise InputError(f"weights have {filled} of the {rows} rows that were stated: pass their total as rows")
    return whole


def _kind(weight: Weight | torch.Tensor) -> Hashable:
    return weight.format if isinstance(weight, Packed) else None


def _like(part: Packed | Dense, rows: int) -> Packed | Dense:
    if isinstance(part, Packed):
        return Packed(part.format, (rows, part.shape[1]), part.dtype, part.device)
    return Dense(part.matrix.new_empty(rows, part.shape[1]))
