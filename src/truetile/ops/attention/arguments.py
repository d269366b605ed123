"""The groups in which the attention kernels take their arguments. A tensor on the host is a pointer in a kernel."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class View(NamedTuple):
    """A tensor of (batch, tokens, heads, size), with its strides."""

    base: Any
    batch: Any
    token: Any
    head: Any
    column: Any


def view_of(tensor: torch.Tensor) -> View:
    """An axis of one element has no meaningful stride, so it gets one that neither spoils alignment nor recompiles."""
    batch, token, head = (tensor.stride(axis) if tensor.shape[axis] > 1 else 16 for axis in range(3))
    return View(tensor, batch, token, head, tensor.stride(3))


class Sizes(NamedTuple):
    """The integers that may change from call to call without a new compile."""

    sequences: Any
    queries: Any  # the length of q's token axis
    keys: Any  # the most that one sequence can have
    pages: Any
    kv_heads: Any
    group: Any
    head_blocks: Any  # the tiles that cover one run of tokens in every head
    section: Any  # how many (sequence, head block) pairs or list entries run together, to share L2
    left: Any
    right: Any
    table_row: Any  # strides from here on
    table_column: Any
    slopes_row: Any
    lse_batch: Any
    lse_token: Any
    lse_head: Any
    bias_batch: Any
    bias_head: Any
    bias_query: Any
    bias_key: Any

    def disguised(self) -> "Sizes":
        """Triton specialises a tuple's integers on being 1 or a multiple of 16. An odd number above 1 is neither."""
        return Sizes(*(2 * size + 3 for size in self))


@triton.jit
def revealed(sizes: Sizes) -> Sizes:
    return Sizes(*[(size >> 1) - 1 for size in sizes])


class Scale(NamedTuple):
    """What turns a score into a base-2 exponent. See `softmax.frame`."""

    exact: Any
    coarse: Any


class Extras(NamedTuple):
    """The inputs that change logits or values. An absent tensor is None."""

    scale: Any
    soft_cap: Any
    bias: Any
    slopes: Any
    sinks: Any
    k_scale: Any
    v_scale: Any


class Results(NamedTuple):
    """Where rows go: finished, or as one segment's partial result when a sequence is split.

    It starts with the output's `View`, field by field, because Triton 3.6 loses the constants of a nested tuple.
    """

    base: Any
    batch: Any
    token: Any
    head: Any
    column: Any
    lse: Any
    partial_values: Any  # (slots, heads, value_size)
    partial_softmax: Any  # (slots, heads, 2): the top score and the sum of weights


@triton.jit
def row_pointers(view: View, batch: tl.tensor, token: tl.tensor, head: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    """The first element of each row."""
    offset = batch.to(tl.int64) * stride_of(view.batch, TRAITS) + head.to(tl.int64) * stride_of(view.head, TRAITS)
    return view.base + (offset + token.to(tl.int64) * stride_of(view.token, TRAITS))


@triton.jit
def stride_of(stride: tl.tensor, TRAITS: tl.constexpr) -> tl.tensor:
    # The compiler learns only of multiples of 16 by itself, and 8 is enough for 16-byte loads.
    return stride // 8 * 8 if TRAITS.aligned else stride
