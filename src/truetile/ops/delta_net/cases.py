"""Gated DeltaNet's cases."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from truetile.ops.case import TOLERANCE, Case, Draw, Part, Trial
from truetile.ops.delta_net import reference
from truetile.ops.delta_net.api import delta_net
from truetile.ops.delta_net.call import Call, DeltaWeights
from truetile.ops.delta_net.plan import Layer
from truetile.runtime.device import INTERPRETING


def drawn(
    draw: Draw,
    layer: Layer,
    dtype: torch.dtype,
    slots: int,
    reads: Sequence[int],
    writes: Sequence[int],
    lengths: Sequence[int] | None,
) -> Call:
    """A call on random inputs, with a row for each of `writes`. Its heads' memories range from long to short."""
    tokens, heads = len(writes), layer.value_heads
    normal = partial(draw.normal, dtype=torch.float32)
    integers = partial(torch.tensor, dtype=torch.int32, device=draw.device)
    decay = -torch.logspace(-2, 0, heads).to(draw.device)
    weights = DeltaWeights(
        normal(layer.channels, layer.width, scale=0.5), decay, normal(heads), normal(layer.value_size)
    )
    return Call(
        draw.padded(tokens, layer.channels, dtype),
        draw.padded(tokens, heads * layer.value_size, dtype).unflatten(1, (heads, -1)),
        draw.padded(tokens, heads, dtype, scale=2),
        draw.padded(tokens, heads, dtype, scale=2),
        weights,
        draw.normal(slots, layer.width - 1, layer.channels, dtype=dtype),
        normal(slots, heads, layer.key_size, layer.value_size, scale=0.2),
        integers(reads),
        integers(writes),
        None if lengths is None else integers([0, *accumulate(lengths)]),
        1e-6,
        layer.tiled_heads,
    )


def outputs_of(call: Call) -> list[torch.Tensor]:
    """The result, and the history and the state that a call leaves in copies of its own."""
    call = call._replace(history=call.history.clone(), state=call.state.clone())
    return [delta_net(*call[:-2], eps=call.eps, tiled_heads=call.tiled_heads), call.history, call.state]


def exact_outputs_of(call: Call) -> list[torch.Tensor]:
    call = call._replace(gate=call.gate.double(), history=call.history.clone(), state=call.state.double())
    return [reference.delta_net(call), call.history, call.state]


def rows_of(call: Call, rows: slice) -> Call:
    """The call with only some rows. Its sequences are still to be replaced."""
    by_row = ("qkv", "gate", "step", "strength", "write_slots")
    return call._replace(**{name: getattr(call, name)[rows] for name in by_row})


def _trial(call: Call, part: Part | None) -> Trial:
    return Trial(partial(outputs_of, call), partial(exact_outputs_of, call), TOLERANCE[call.qkv.dtype], part)


def _decode(device: torch.device) -> Trial:
    return _trial(drawn(Draw(device), Layer(1, 1, 128, 128, 4), torch.bfloat16, 2, [1], [1], None), None)


def _prefill(device: torch.device) -> Trial:
    """The interpreter has no time for a sequence of several tiles, nor for the staged kernel's whole blocks."""
    length = 2 if INTERPRETING else 70
    writes = [2, *[-1] * (length - 1), 1, -1]
    call = drawn(Draw(device), Layer(1, 1, 128, 32, 4), torch.bfloat16, 3, [2, 1], writes, [1, length])
    alone = rows_of(call, slice(1, None))._replace(
        read_slots=call.read_slots[1:], query_starts=torch.tensor([0, length], dtype=torch.int32, device=device)
    )
    return _trial(call, Part(lambda: outputs_of(alone)[:1], slice(1, None)))


def _drafts(device: torch.device) -> Trial:
    """The first token is also decoded alone, by other kernels."""
    call = drawn(Draw(device), Layer(2, 4, 20, 6, 3, True), torch.float32, 3, [1, 0, 9], [1, 2, 3], [2, 0, 1])
    alone = rows_of(call, slice(1))._replace(read_slots=call.read_slots[:1], query_starts=None)
    return _trial(call, Part(lambda: outputs_of(alone)[:1], slice(1)))


CASES = [
    Case("decode-128-bf16", _decode),
    Case("prefill-128-bf16", _prefill),
    Case("drafts-odd-fp32", _drafts, aligned=False),
]
