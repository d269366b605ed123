"""`sigmoid_gate`: its checks, and the choice between the kernel and the reference."""

import torch

from truetile.errors import InputError
from truetile.ops.gate import reference
from truetile.runtime.checks import FLOATS, expect
from truetile.runtime.device import arch_of


def sigmoid_gate(x: torch.Tensor, gate: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
    """`x * sigmoid(gate) + added` for x[T, G, W], in float32 and rounded once. The gate is [T, G, W] or [T, G, 1]."""
    expect("x", x, ("tokens", "groups", "width"), FLOATS)
    expect("gate", gate, (*x.shape[:2], "width"), x.dtype, x.device)
    if gate.shape[2] not in (1, x.shape[2]):
        raise InputError(f"gate must have a last axis of 1 or {x.shape[2]}, and has shape {tuple(gate.shape)}")
    if added is not None:
        expect("added", added, x.shape, x.dtype, x.device)
    if (arch := arch_of(x.device)) is None:
        return reference.sigmoid_gate(x, gate, added)
    from truetile.ops.gate import kernels

    return kernels.run(arch, x, gate, added)
