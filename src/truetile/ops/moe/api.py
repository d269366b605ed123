"""`moe` and `moe_experts`: their checks, and the choice between the kernels and the reference."""

from collections.abc import Collection
from numbers import Integral

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.formats.dense import as_weight
from truetile.formats.labels import likeness
from truetile.formats.weight import Weight
from truetile.ops.linear.api import gate_up, linear
from truetile.ops.linear.reference import ACTIVATIONS
from truetile.ops.moe import reference
from truetile.ops.moe.plan import MOST_EXPERTS, MOST_PAIRS, MOST_SLOTS
from truetile.ops.moe.stack import Stack, as_stacks
from truetile.runtime.checks import FLOATS, INDICES, expect
from truetile.runtime.device import arch_of
from truetile.runtime.repeats import repeated
from truetile.runtime.tracing import is_tracing

Matrix = torch.Tensor | Weight


def moe(
    x: torch.Tensor,
    router: Matrix,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    activation: str = "silu",
    shared: tuple[Matrix, Matrix, Matrix] | None = None,
) -> torch.Tensor:
    """Send each row of x[T, H] to the `top_k` experts with the highest logits under router[E, H], and sum them.

    A tie goes to the lower index. An expert's weight is its "softmax" or "sigmoid" score, and `renormalize` makes a
    token's weights sum to one. The other arguments are those of `moe_experts`.
    """
    stacks = _check(x, gate, up, down, activation, shared)
    experts = stacks[0].experts
    _expect_matrix("router", router, (experts, x.shape[1]), x)
    if isinstance(top_k, bool) or not isinstance(top_k, Integral) or not 1 <= top_k <= experts:
        raise InputError(f"top_k must be an integer from 1 to the number of experts, {experts}, and is {top_k!r}")
    top_k = int(top_k)
    _expect_choice("scoring", scoring, ("softmax", "sigmoid"))
    if not isinstance(renormalize, bool):
        raise InputError(f"renormalize must be True or False, and is {renormalize!r}")
    _check_sizes(x.shape[0], top_k, experts)
    if is_tracing():
        from truetile.ops.moe import custom

        return custom.moe(x, (router, gate, up, down, *(shared or ())), top_k, scoring, renormalize, activation)

    logits = linear(x, router, out_dtype=torch.float32)
    if (arch := arch_of(x.device)) is None:
        ids, weights = reference.route(logits, top_k, scoring, renormalize)
    else:
        from truetile.ops.moe.launcher import route

        ids, weights = route(arch, logits, top_k, scoring, renormalize)
    return _run(x, ids, weights, stacks, activation, shared)


def moe_experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    *,
    activation: str = "silu",
    shared: tuple[Matrix, Matrix, Matrix] | None = None,
) -> torch.Tensor:
    """For each row of x[T, H], the results of the experts in expert_ids[T, k], summed with expert_weights[T, k].

    An expert computes `linear(gate_up(x, gate[e], up[e]), down[e])`. Gate and up are [E, N, H] and down is [E, H, N],
    or each is a matrix in any format that stacks the experts' rows. An id outside 0 to E - 1 adds nothing, and a
    repeated one counts each time. `shared` is the (gate, up, down) of one more expert, which every token adds whole.
    """
    arguments = x, expert_ids, expert_weights, gate, up, down, activation, shared
    if shared is not None:
        return _moe_experts(*arguments)
    stored, kinds = zip(likeness(gate), likeness(up), likeness(down), strict=True)
    return repeated(_moe_experts, arguments, (x, expert_ids, expert_weights, *stored), (kinds, activation))


def _moe_experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    activation: str,
    shared: tuple[Matrix, Matrix, Matrix] | None,
) -> torch.Tensor:
    stacks = _check(x, gate, up, down, activation, shared)
    expect("expert_ids", expert_ids, (x.shape[0], "slots"), INDICES, x.device)
    expect("expert_weights", expert_weights, expert_ids.shape, FLOATS, x.device)
    _check_sizes(x.shape[0], expert_ids.shape[1], stacks[0].experts)
    if is_tracing():
        from truetile.ops.moe import custom

        return custom.moe_experts(x, expert_ids, expert_weights, (gate, up, down, *(shared or ())), activation)
    return _run(x, expert_ids.contiguous(), expert_weights.contiguous(), stacks, activation, shared)


def _run(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    stacks: tuple[Stack, Stack, Stack],
    activation: str,
    shared: tuple[Matrix, Matrix, Matrix] | None,
) -> torch.Tensor:
    added = None if shared is None else linear(gate_up(x, shared[0], shared[1], activation=activation), shared[2])
    if (arch := arch_of(x.device)) is None:
        return reference.experts(x, ids, weights, stacks, activation, added)
    from truetile.ops.moe.launcher import experts

    return experts(arch, x, ids, weights, stacks, activation, added)


def _check(
    x: torch.Tensor,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    activation: str,
    shared: tuple[Matrix, Matrix, Matrix] | None,
) -> tuple[Stack, Stack, Stack]:
    expect("x", x, ("tokens", "hidden"), FLOATS)
    if (hidden := x.shape[1]) == 0:
        raise InputError(f"x must have at least one column, and has shape {tuple(x.shape)}")
    _expect_choice("activation", activation, ACTIVATIONS)
    if shared is not None:
        if not isinstance(shared, tuple | list) or len(shared) != 3:
            raise InputError("shared must be None or three matrices: pass the shared expert's (gate, up, down)")
        width = as_weight("shared down", shared[2], x.dtype, x.device).shape[1]
        shapes = {"shared gate": (width, hidden), "shared up": (width, hidden), "shared down": (hidden, width)}
        for (name, shape), matrix in zip(shapes.items(), shared, strict=True):
            _expect_matrix(name, matrix, shape, x)
    return as_stacks(x, gate, up, down)


def _expect_matrix(name: str, matrix: Matrix, shape: tuple[int, int], x: torch.Tensor) -> None:
    if (found := as_weight(name, matrix, x.dtype, x.device).shape) != shape:
        raise InputError(f"{name} must have shape {shape}, and has {found}")


def _expect_choice(name: str, value: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UnsupportedError(f"{name} {value!r} is not supported: use {', '.join(choices)}")


def _check_sizes(tokens: int, slots: int, experts: int) -> None:
    if experts > MOST_EXPERTS or slots > MOST_SLOTS:
        raise UnsupportedError(
            f"{slots} of {experts:,} experts a token is not supported: use at most {MOST_SLOTS} of {MOST_EXPERTS:,}"
        )
    if tokens * slots > MOST_PAIRS:
        raise UnsupportedError(f"x has {tokens:,} tokens, which is too many: pass {MOST_PAIRS // slots:,} at a time")
