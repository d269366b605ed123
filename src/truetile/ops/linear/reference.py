"""What `linear` and `gate_up` compute, in plain PyTorch on decoded weights."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from truetile.runtime.autocast import without_autocast

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square_(),
}
_FEW_ROWS = 64
_WIDENED_ELEMENTS = 2**18  # a megabyte of float32, which stays in a CPU's cache


@without_autocast
def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    """x weight^T + bias, rounded once to `out_dtype`, then activated, and then the residual added."""
    if out_dtype in (None, x.dtype):
        result = _product(x, weight, bias)
    else:
        # Block by block, so that a model's head is never held whole in the wider type.
        wide, blocks = x.to(out_dtype), weight.split(_WIDENED_ELEMENTS // max(weight.shape[1], 1) + 1)
        result = torch.cat([functional.linear(wide, block.to(out_dtype)) for block in blocks], -1)
        if bias is not None:
            result += bias
    if activation is not None:
        result = ACTIVATIONS[activation](result)
    return result if residual is None else result.add_(residual)


@without_autocast
def gate_up(x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor, activation: str) -> torch.Tensor:
    """Gate, up, the activation and their product are each rounded to the type of x."""
    return ACTIVATIONS[activation](_product(x, gate_weight)).mul_(_product(x, up_weight))


def _product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """With few rows the CPU's BLAS may leave all threads but one idle, so each gets its own share of the columns."""
    few = x.is_cpu and x.dtype is torch.float32 and x.ndim == 2 and 0 < x.shape[0] <= _FEW_ROWS
    if not (few and bias is None and weight.is_contiguous() and weight.numel() >= _WIDENED_ELEMENTS):
        return functional.linear(x, weight, bias)
    columns, depth = weight.shape
    parts = math.gcd(columns, torch.get_num_threads())
    products = torch.bmm(x.expand(parts, -1, -1), weight.view(parts, -1, depth).mT)
    return products.transpose(0, 1).reshape(-1, columns)
