"""`moe` and `moe_experts` as custom ops, for `torch.compile`.

The weights come as a list: any router, gate, up and down, and any shared expert's three. Their labels come as one line,
since Inductor quotes a string in a comment of the code that it writes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truetile.formats.labels import put_together, taken_apart
from truetile.ops.moe import api
from truetile.ops.moe.api import Matrix


def moe(x: Tensor, matrices: Sequence[Matrix], *options: Any) -> Tensor:
    return _moe(x, *_apart(matrices), *options)


def moe_experts(x: Tensor, ids: Tensor, weights: Tensor, matrices: Sequence[Matrix], activation: str) -> Tensor:
    return _moe_experts(x, ids, weights, *_apart(matrices), activation)


def _apart(matrices: Sequence[Matrix]) -> tuple[list[Tensor], str]:
    parts = [taken_apart(matrix) for matrix in matrices]
    return [stored for stored, _ in parts], ";".join([label for _, label in parts])


def _together(x: Tensor, stored: list[Tensor], labels: str) -> list[Any]:
    return [put_together(tensor, label, x.dtype) for tensor, label in zip(stored, labels.split(";"), strict=True)]


@torch.library.custom_op("truetile::moe", mutates_args=())
def _moe(
    x: Tensor, matrices: list[Tensor], labels: str, top_k: int, scoring: str, renormalize: bool, activation: str
) -> Tensor:
    router, gate, up, down, *shared = _together(x, matrices, labels)
    options: dict[str, Any] = {"scoring": scoring, "renormalize": renormalize, "shared": shared or None}
    return api.moe(x, router, gate, up, down, top_k=top_k, activation=activation, **options).contiguous()


@torch.library.custom_op("truetile::moe_experts", mutates_args=())
def _moe_experts(
    x: Tensor, expert_ids: Tensor, expert_weights: Tensor, matrices: list[Tensor], labels: str, activation: str
) -> Tensor:
    gate, up, down, *shared = _together(x, matrices, labels)
    options: dict[str, Any] = {"activation": activation, "shared": shared or None}
    return api.moe_experts(x, expert_ids, expert_weights, gate, up, down, **options).contiguous()


@_moe.register_fake
@_moe_experts.register_fake
def _(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)
