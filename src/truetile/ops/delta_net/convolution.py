"""The causal convolution of some channels of one sequence, and its history."""

from typing import NamedTuple

import triton
import triton.language as tl

from truetile.ops.delta_net.records import columns_of, is_slot
from truetile.ops.delta_net.rule import sigmoid

_SEARCHED = tl.constexpr(256)  # the write slots that are looked through at once


class Inputs(NamedTuple):
    """A sequence's inputs: the rows of `qkv` from `start` on, and before them a slot of the history, or zeros."""

    qkv: tl.tensor
    qkv_stride: tl.tensor
    history: tl.tensor
    history_stride: tl.tensor
    start: tl.tensor
    slot: tl.tensor
    is_held: tl.tensor


@triton.jit
def opened(
    inputs: Inputs, convolution: tl.tensor, row: tl.tensor, channels: tl.tensor, inside: tl.tensor, LAYER: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """Each tap's weights, and the window of inputs before a row. Channels that are not inside hold zeros."""
    WIDTH: tl.constexpr = LAYER.width
    window: tl.tuple = ()
    for tap in tl.static_range(WIDTH - 1):
        window += (_load(inputs, row - (WIDTH - 1 - tap), channels, inside, LAYER).to(tl.float32),)
    places, wanted = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :], tl.trans(inside)
    if WIDTH < places.shape[1]:
        wanted &= places < WIDTH
    weights = columns_of(tl.load(convolution + tl.trans(channels) * WIDTH + places, wanted, 0.0))
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        taps += (tl.trans(weights[tap]),)
    return taps, window


@triton.jit
def slid(
    inputs: Inputs, taps: tl.tuple, window: tl.tuple, row: tl.tensor, channels: tl.tensor, inside: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """The window after a row, and that row's convolution after SiLU. It is one chain, from the oldest input on."""
    window += (tl.load(inputs.qkv + row * inputs.qkv_stride + channels, inside, 0.0).to(tl.float32),)
    total = window[0] * taps[0]
    after: tl.tuple = ()
    for tap in tl.static_range(1, len(taps)):
        total = tl.fma(window[tap], taps[tap], total)
        after += (window[tap],)
    return after, total * sigmoid(total)


@triton.jit
def _load(inputs: Inputs, rows: tl.tensor, channels: tl.tensor, wanted: tl.tensor, LAYER: tl.constexpr) -> tl.tensor:
    is_old, places = rows < inputs.start, rows - inputs.start + (LAYER.width - 1)
    new = tl.load(inputs.qkv + rows.to(tl.int64) * inputs.qkv_stride + channels, wanted & ~is_old, 0.0)
    old = inputs.history + inputs.slot.to(tl.int64) * inputs.history_stride + (places * LAYER.channels + channels)
    return tl.where(is_old, tl.load(old, wanted & is_old & inputs.is_held, 0.0), new)


@triton.jit
def keep_history(
    inputs: Inputs,
    write_slots: tl.tensor,
    end: tl.tensor,
    slots: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    LAYER: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
) -> None:
    """Write the history after each token of a sequence that names a slot, in order."""
    if ONE_TOKEN:
        _keep(inputs, inputs.start, tl.load(write_slots + inputs.start), slots, channels, inside, LAYER)
    else:
        start, slot, is_held = inputs.start, inputs.slot.to(tl.int64), inputs.is_held
        for first in range(inputs.start, end, _SEARCHED):
            rows = first + tl.arange(0, _SEARCHED)
            writers = tl.where(is_slot(tl.load(write_slots + rows, rows < end, -1), slots), rows, end)
            row = tl.min(writers)
            while row < end:
                written = tl.load(write_slots + row).to(tl.int64)
                since = Inputs(
                    inputs.qkv, inputs.qkv_stride, inputs.history, inputs.history_stride, start, slot, is_held
                )
                _keep(since, row, written, slots, channels, inside, LAYER)
                tl.debug_barrier()
                # The slot that was read may be overwritten now. This one holds all that later tokens need of it.
                start, slot, is_held = row + 1, written, is_slot(written, slots)
                row = tl.min(tl.where(writers > row, writers, end))


@triton.jit
def _keep(
    inputs: Inputs,
    row: tl.tensor,
    slot: tl.tensor,
    slots: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    LAYER: tl.constexpr,
) -> None:
    places = tl.arange(0, triton.next_power_of_2(LAYER.width - 1))[:, None]
    wanted = (places < LAYER.width - 1) & inside & is_slot(slot, slots)
    kept = _load(inputs, row - (LAYER.width - 2) + places, channels, wanted, LAYER)
    tl.debug_barrier()  # every warp has read the slot that this may overwrite
    target = inputs.history + slot.to(tl.int64) * inputs.history_stride
    tl.store(target + (places * LAYER.channels + channels), kept, wanted)
