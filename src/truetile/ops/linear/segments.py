"""The segments that a weight's depth is summed in, and which weights can therefore be joined."""

from collections.abc import Sequence

import torch

from truetile.arch import Arch
from truetile.formats import concatenate
from truetile.formats.packed import Packed
from truetile.formats.weight import Weight
from truetile.numerics import packed_segment_depth
from truetile.ops.linear.tiles import decodes_cheaply, goes_abreast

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


def by_launch(weights: Sequence[Weight], rows: int, arch: Arch | None) -> list[tuple[Weight, ...]]:
    """Each weight alone, or with the next if the two share a launch."""
    runs: list[tuple[Weight, ...]] = []
    for weight in weights:
        last = runs[-1][0] if runs and len(runs[-1]) == 1 else None
        if arch is not None and isinstance(last, Packed) and isinstance(weight, Packed) and weight.dtype.itemsize == 2:
            cheap = decodes_cheaply(last.format.name), decodes_cheaply(weight.format.name)
            if goes_abreast(arch, rows, weight.shape[1], (last.shape[0], weight.shape[0]), cheap):
                runs[-1] = last, weight
                continue
        runs.append((weight,))
    return runs
