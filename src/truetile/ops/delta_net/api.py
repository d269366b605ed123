"""Gated DeltaNet: a causal convolution, the gated delta rule and a gated RMSNorm, over a ragged batch."""

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.ops.delta_net import reference
from truetile.ops.delta_net.call import Call, DeltaWeights
from truetile.ops.delta_net.plan import LARGEST_HEAD, WIDEST_CONVOLUTION
from truetile.ops.norm.api import check_eps
from truetile.runtime.checks import FLOATS, INDICES, expect, expect_apart, expect_writable
from truetile.runtime.device import arch_of
from truetile.runtime.tracing import delivered, is_tracing

__all__ = ["DeltaWeights", "delta_net"]


def delta_net(
    qkv: torch.Tensor,
    gate: torch.Tensor,
    step: torch.Tensor,
    strength: torch.Tensor,
    weights: DeltaWeights,
    history: torch.Tensor,
    state: torch.Tensor,
    read_slots: torch.Tensor,
    write_slots: torch.Tensor,
    query_starts: torch.Tensor | None = None,
    *,
    eps: float = 1e-6,
    tiled_heads: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Qwen3.5's linear attention between its projections, as [tokens, value_heads, value_size].

    - `qkv` [tokens, channels] holds all query heads, all key heads and all value heads, before the convolution.
    - `gate` [tokens, value_heads, value_size], `step` and `strength` [tokens, value_heads] are the z, a and b
      projections.
    - `history` [slots, width - 1, channels] holds the convolution's last inputs, oldest first, and `state`
      [slots, value_heads, key_size, value_size] is float32.
    - Sequence `i` is rows `query_starts[i]` to `query_starts[i + 1]`, or row `i` if that is None. It starts from slot
      `read_slots[i]`, or from zeros if there is no such slot. Rows outside every sequence give zeros.
    - Slot `write_slots[t]`, if there is one, gets the history and the state after row `t`. A sequence may write the
      slot that it reads, and none that another sequence reads or writes.
    - Value head `h` uses key head `h // (value_heads // key_heads)`, or `h % key_heads` with `tiled_heads`.
    """
    call = Call(
        qkv, gate, step, strength, weights, history, state, read_slots, write_slots, query_starts, eps, tiled_heads
    )
    _check_shapes(call)
    _check_indices(call)
    _check_written(call, out)
    check_eps(eps)
    if is_tracing():
        from truetile.ops.delta_net import custom

        return delivered(custom.delta_net(call), out)
    arch = arch_of(qkv.device)
    if arch is None:
        result = reference.delta_net(call)
    else:
        from truetile.ops.delta_net import launcher

        result = launcher.run(call, arch, out)
    return result if out is None or out is result else out.copy_(result)


def _check_shapes(call: Call) -> None:
    expect("qkv", call.qkv, ("tokens", "channels"), FLOATS)
    (tokens, channels), dtype, device = call.qkv.shape, call.qkv.dtype, call.qkv.device
    expect("state", call.state, ("slots", "value_heads", "key_size", "value_size"), torch.float32, device)
    slots, value_heads, key_size, value_size = call.state.shape
    if 0 in call.state.shape[1:]:
        raise InputError(f"state must have at least one head, key and value, and has shape {tuple(call.state.shape)}")
    if max(key_size, value_size) > LARGEST_HEAD:
        raise UnsupportedError(f"state has heads of {key_size} x {value_size}: use sizes of at most {LARGEST_HEAD}")
    key_heads = call.key_heads
    if key_heads < 1 or channels != 2 * key_heads * key_size + value_heads * value_size or value_heads % key_heads:
        raise InputError(
            f"qkv must have 2 * key_heads * {key_size} + {value_heads} * {value_size} channels to match state, "
            f"where key_heads divides {value_heads}, and has {channels}"
        )
    expect("gate", call.gate, (tokens, value_heads, value_size), dtype, device)
    expect("step", call.step, (tokens, value_heads), FLOATS, device)
    expect("strength", call.strength, (tokens, value_heads), FLOATS, device)

    if not isinstance(call.weights, DeltaWeights):
        raise InputError(f"weights must be a truetile.DeltaWeights, and is a {type(call.weights).__name__}")
    shapes = (channels, "width"), (value_heads,), (value_heads,), (value_size,)
    for name, weight, shape in zip(DeltaWeights._fields, call.weights, shapes, strict=True):
        expect(f"weights.{name}", weight, shape, torch.float32, device)
    if not 1 <= (width := call.weights.convolution.shape[1]) <= WIDEST_CONVOLUTION:
        raise UnsupportedError(f"weights.convolution has a width of {width}: use 1 to {WIDEST_CONVOLUTION}")
    expect("history", call.history, (slots, width - 1, channels), dtype, device)


def _check_indices(call: Call) -> None:
    tokens, device = len(call.qkv), call.qkv.device
    expect("write_slots", call.write_slots, (tokens,), INDICES, device)
    expect("read_slots", call.read_slots, (tokens if call.query_starts is None else "sequences",), INDICES, device)
    if call.query_starts is not None:
        expect("query_starts", call.query_starts, (len(call.read_slots) + 1,), INDICES, device)


def _check_written(call: Call, out: torch.Tensor | None) -> None:
    inputs = {"qkv": call.qkv, "gate": call.gate, "step": call.step, "strength": call.strength}
    for name, table in (("history", call.history), ("state", call.state)):
        if table.numel() and not (
            table[0].is_contiguous() and (len(table) == 1 or table.stride(0) >= table[0].numel())
        ):
            raise InputError(
                f"each slot of {name} must be contiguous and apart from the next: pass a contiguous tensor"
            )
    if out is not None:
        expect("out", out, call.gate.shape, call.gate.dtype, call.gate.device)
        expect_writable("out", out)
        expect_apart("out", out, history=call.history, state=call.state, **inputs)
