"""Cosines and sines on the device: read from a table, or worked out from positions.

A float32 angle is off by 0.004 radians at position 131,071. So a frequency is kept as a 64-bit fraction of a turn, and
its wrapping product with the position drops whole turns exactly. What is left needs only a short polynomial.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.ops.rope.spec import Rope, frequency_words
from truetile.planning import Plan
from truetile.runtime.launch import launch
from truetile.runtime.memory import lasting
from truetile.runtime.primitives import await_inputs

_RADIANS_PER_UNIT = tl.constexpr(math.pi / 2 / 2**32)  # where a quarter turn is 2**32 units


class Table(NamedTuple):
    base: tl.tensor
    row_stride: tl.tensor
    step: tl.tensor


class Angles(NamedTuple):
    """Where a program's angles come from. Exactly one of `table` and `frequencies` is None."""

    positions: tl.tensor  # a column of addresses
    live: tl.tensor
    table: Table | None
    table_length: tl.tensor
    frequencies: tl.tensor | None
    attention_factor: tl.tensor


@triton.jit
def cos_sin(angles: Angles, PAIRS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two float32 tiles of `[tokens, PAIRS rounded up to a power of two]`."""
    # Loaded at the shape of a tile of Q, these get its layout. A single row would reach it through shared memory.
    pairs = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    pairs, positions = tl.broadcast(pairs, tl.load(angles.positions, angles.live, 0).to(tl.int64))
    if angles.table is not None:
        inside = (pairs < PAIRS) & (positions >= 0) & (positions < angles.table_length)
        row = angles.table.base + positions * angles.table.row_stride
        cos = tl.load(row + pairs.to(tl.int64) * angles.table.step, inside, 0.0)
        sin = tl.load(row + (PAIRS + pairs).to(tl.int64) * angles.table.step, inside, 0.0)
    else:
        high = tl.load(angles.frequencies + pairs, pairs < PAIRS).to(tl.uint32).to(tl.int64)
        low = tl.load(angles.frequencies + PAIRS + pairs, pairs < PAIRS).to(tl.uint32).to(tl.int64)
        phase = (positions * (high << 32 | low) >> 32).to(tl.int32)
        cos, sin = _of_phase(phase, angles.attention_factor)
    return cos, sin


@triton.jit
def _of_phase(phase: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The point at `phase / 2**32` of a turn on a circle of radius `length`, to about 1e-7."""
    quarters = (phase + (1 << 29)) >> 30  # the nearest quarter turn
    angle = (phase << 2).to(tl.float32) * _RADIANS_PER_UNIT  # from there: within an eighth of a turn
    square = angle * angle
    cos = tl.fma(tl.fma(tl.fma(tl.fma(square, 1 / 40320, -1 / 720), square, 1 / 24), square, -1 / 2), square, 1.0)
    sin = tl.fma(tl.fma(tl.fma(square, 1 / 362880, -1 / 5040), square, 1 / 120), square, -1 / 6)
    sin = tl.fma(sin * square, angle, angle)
    odd = (quarters & 1) != 0
    signed = tl.where((quarters & 2) != 0, -length, length)
    return tl.where(odd, -sin, cos) * signed, tl.where(odd, cos, sin) * signed


@dataclass(frozen=True)
class _Words:
    values: tuple[int, ...]


@triton.jit
def write_words_kernel(out: tl.tensor, WORDS: tl.constexpr) -> None:
    """The only program writes every word."""
    await_inputs()
    for index in tl.static_range(len(WORDS.values)):
        tl.store(out + index, WORDS.values[index])


# Never evicted: a captured graph may hold the address of any entry. Each is 4 bytes for an element of a head.
_frequencies: dict[tuple[Rope, torch.device], torch.Tensor] = {}


def frequencies_on(device: torch.device, arch: Arch, spec: Rope) -> torch.Tensor:
    """`frequency_words(spec)` on the device, safe to read on the current stream."""
    if (known := _frequencies.get((spec, device))) is not None:
        return known
    if device.type == "cuda" and _is_capturing(device):
        # A capture allows no copy from the host, and what it writes exists only once it is replayed: keep nothing.
        return written_by_kernel(device, arch, spec)
    return _frequencies.setdefault((spec, device), lasting(frequency_words(spec), device))


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def written_by_kernel(device: torch.device, arch: Arch, spec: Rope) -> torch.Tensor:
    words = torch.empty(spec.rotary_size, dtype=torch.int32, device=device)
    launch(write_words_kernel, 1, device, arch, Plan(warps=1), words, _Words(frequency_words(spec)))
    return words
