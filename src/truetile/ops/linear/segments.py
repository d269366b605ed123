"""The segments that a weight's depth is summed in, and which weights can therefore be joined."""

from collections.abc import Sequence

import torch

from truetile.formats import concatenate
from truetile.formats.weight import Weight
from truetile.numerics import packed_segment_depth

Matrix = torch.Tensor | Weight


def segment_depth(weight: Matrix, columns: int | None = None) -> int:
    """For the weight itself, or for one of its format and depth with `columns` columns. 0 is one chain."""
    if not isinstance(weight, Weight) or weight.plain is not None:
        return 0
    return packed_segment_depth(weight.shape[0] if columns is None else columns, weight.shape[1])


def side_by_side(weights: Sequence[Matrix]) -> tuple[Matrix, ...]:
    """Join the neighbours that share a format and keep their segments, so that `linear` gives the same bits sooner."""
    runs: list[Matrix] = []
    for weight in weights:
        joined = None
        if runs:
            segments = segment_depth(weight, runs[-1].shape[0] + weight.shape[0])
            if segment_depth(runs[-1]) == segment_depth(weight) == segments:
                joined = concatenate([runs[-1], weight])
        if joined is None:
            runs.append(weight)
        else:
            runs[-1] = joined
    return tuple(runs)
