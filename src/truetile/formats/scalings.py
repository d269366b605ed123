"""The ways of storing scales that several formats share, each in PyTorch and on the device."""

from __future__ import annotations

from functools import partial

import torch

from truetile.formats.format import Scaling
from truetile.formats.language import halves, jit, repeat, tl
from truetile.formats.slabs import Field

SUPER_BLOCK = 256


def single(span: int) -> Scaling:
    """A float16 scale."""
    return Scaling((Field(16, span),), lambda words: (_half(words),), _single, torch.float16)


def affine(span: int, dtype: torch.dtype) -> Scaling:
    """A scale and an offset: in one word, the scale lowest, or in float32 a field each."""
    if dtype is torch.float32:
        return Scaling((Field(32, span),) * 2, lambda a, b: (a.view(dtype), b.view(dtype)), _affine_32, exact=False)
    device = _affine_fp16 if dtype is torch.float16 else _affine_bf16
    return Scaling((Field(32, span),), lambda words: (_half(words, dtype), _half(words >> 16, dtype)), device, dtype)


def nested(span: int) -> Scaling:
    """A signed byte, times a float16 that a super-block shares."""

    def reference(steps: torch.Tensor, shared: torch.Tensor) -> tuple[torch.Tensor]:
        return (_half(shared).repeat_interleave(SUPER_BLOCK // span, 1) * steps.to(torch.int8),)

    return Scaling((Field(8, span), Field(32, SUPER_BLOCK)), reference, _nested)


def nested_affine(span: int, bits: int) -> Scaling:
    """A scale and a minimum of 4 or 8 bits each, the scale lowest, times two float16 that a super-block shares."""
    fields = (Field(2 * bits, span), Field(32, SUPER_BLOCK))
    return Scaling(fields, partial(_nested_affine_reference, span, bits), {4: _nested_nibbles, 8: _nested_bytes}[bits])


def _half(words: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return words.to(torch.int16).view(dtype).float()


def _nested_affine_reference(
    span: int, bits: int, steps: torch.Tensor, shared: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    shared = shared.repeat_interleave(SUPER_BLOCK // span, 1)
    return _half(shared) * (steps & (2**bits - 1)), -(_half(shared >> 16) * (steps >> bits))


@jit
def _single(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor]:
    return (halves(fields[0], tl.float16)[0].to(tl.float32) * FACTOR,)


@jit
def _affine_fp16(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    scales, offsets = halves(fields[0], tl.float16)
    return scales.to(tl.float32) * FACTOR, offsets.to(tl.float32)


@jit
def _affine_bf16(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return (fields[0] << 16).to(tl.float32, bitcast=True) * FACTOR, (fields[0] & -0x10000).to(tl.float32, bitcast=True)


@jit
def _affine_32(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return fields[0].to(tl.float32, bitcast=True) * FACTOR, fields[1].to(tl.float32, bitcast=True)


@jit
def _nested(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor]:
    shared = repeat(halves(fields[1], tl.float16)[0].to(tl.float32) * FACTOR, fields[0].shape[2])
    return (shared * fields[0].to(tl.int8).to(tl.float32),)


@jit
def _nested_nibbles(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _nested_affine(fields[0] & 15, fields[0] >> 4, fields[1], FACTOR)


@jit
def _nested_bytes(fields: tl.tuple, FACTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return _nested_affine(fields[0] & 255, fields[0] >> 8, fields[1], FACTOR)


@jit
def _nested_affine(
    scales: tl.tensor, minimums: tl.tensor, shared: tl.tensor, FACTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    unit, minimum_unit = halves(shared, tl.float16)
    if FACTOR < 2.0**128:
        unit = unit.to(tl.float32) * FACTOR
    else:  # it is no float32
        unit = unit.to(tl.float32) * 2.0**64 * (FACTOR / 2.0**64)
    unit = repeat(unit, scales.shape[2])
    minimum_unit = repeat(minimum_unit.to(tl.float32) * -1.0, scales.shape[2])
    return unit * scales.to(tl.float32), minimum_unit * minimums.to(tl.float32)
