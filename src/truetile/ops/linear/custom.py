"""`linear` and `gate_up` as custom ops, for `torch.compile`."""

from typing import Any

import torch
from torch import Tensor

from truetile.formats.labels import put_together, shape_of, taken_apart
from truetile.formats.weight import Weight
from truetile.ops.linear import api


def linear(x: Tensor, weight: Weight, *options: Any) -> Tensor:
    return labelled_linear(x, *taken_apart(weight), *options)


def gate_up(x: Tensor, gate: Weight, up: Weight, activation: str) -> Tensor:
    return _gate_up(x, *taken_apart(gate), *taken_apart(up), activation)


@torch.library.custom_op("truetile::linear", mutates_args=())
def labelled_linear(
    x: Tensor,
    weight: Tensor,
    label: str,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
) -> Tensor:
    matrix = put_together(weight, label, x.dtype)
    return api.linear(x, matrix, bias, activation=activation, residual=residual, out_dtype=out_dtype).contiguous()


@labelled_linear.register_fake
def _(x: Tensor, weight: Tensor, label: str, out_dtype: torch.dtype, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(weight, label)[0]), dtype=out_dtype)


@torch.library.custom_op("truetile::gate_up", mutates_args=())
def _gate_up(x: Tensor, gate: Tensor, gate_label: str, up: Tensor, up_label: str, activation: str) -> Tensor:
    weights = put_together(gate, gate_label, x.dtype), put_together(up, up_label, x.dtype)
    return api.gate_up(x, *weights, activation=activation).contiguous()


@_gate_up.register_fake
def _(x: Tensor, gate: Tensor, gate_label: str, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], shape_of(gate, gate_label)[0]))
