"""The format seam, through a small format that the kernels know nothing of."""

import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

import truetile
from truetile.formats.dense import as_weight
from truetile.formats.weight import Decoder, Weight
from truetile.ops.case import Draw, same_bits

BF16 = torch.bfloat16


class Stored(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor


@triton.jit
def scaled_tile(
    stored, first, columns, start, depth, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr, DECODER
):
    down, across = (first + tl.arange(0, COLUMNS))[:, None], (start + tl.arange(0, DEPTH))[None, :]
    codes = tl.load(stored.codes + down * depth + across, (down < columns) & (across < depth), 0)
    scales = tl.load(stored.scales + down, down < columns, 0.0)
    return (codes.to(tl.float32) * scales).to(tl.bfloat16)


class Scaled(Weight):
    """Integer codes with a scale for each row. With codes under 16 bits the compiler could permute the depth."""

    decoder = Decoder(scaled_tile)

    def __init__(self, rows, columns, device):
        draw = Draw(device, 3)
        self.codes = (draw.integers(256, rows, columns) - 128).to(torch.int16)
        self.scales = draw.normal(rows, 1, dtype=torch.float32, scale=1e-3).abs()
        self.shape, self.dtype, self.device = (rows, columns), BF16, self.codes.device

    @property
    def stored(self):
        return Stored(self.codes, self.scales)

    def decode(self, rows=None):
        rows = slice(None) if rows is None else rows
        return (self.codes[rows] * self.scales[rows]).to(BF16)


@pytest.mark.parametrize("rows", [2, 70])
def test_a_format_gives_the_bits_of_its_decoded_matrix(rows, anywhere):
    x, weight = Draw(anywhere).normal(rows, 80, dtype=BF16), Scaled(48, 80, anywhere)
    packed, decoded = (truetile.linear(x, form, out_dtype=torch.float32) for form in (weight, weight.decode()))
    assert same_bits(packed, decoded)


def test_gate_and_up_may_differ_in_format(anywhere):
    x, dense = Draw(anywhere).normal(3, 80, dtype=BF16), Draw(anywhere, 1).normal(48, 80, dtype=BF16, scale=0.1)
    scaled = Scaled(48, 80, anywhere)
    assert same_bits(truetile.gate_up(x, scaled, dense), truetile.gate_up(x, scaled.decode(), dense))
    assert same_bits(truetile.gate_up(x, dense, scaled), truetile.gate_up(x, dense, scaled.decode()))


def test_embed_reads_a_format(anywhere):
    table, token_ids = Scaled(48, 80, anywhere), torch.tensor([47, 0, 48, -1], device=anywhere)
    assert same_bits(truetile.embed(token_ids, table), truetile.embed(token_ids, table.decode()))


def test_a_dense_weight_is_never_copied():
    view = torch.ones(8, 12).T[1::2]
    weight = as_weight("weight", view, None, view.device)
    assert weight.stored.base is view and weight.decode() is view


def test_decoders_with_other_code_never_share_a_binary():
    dense = as_weight("weight", torch.ones(1, 1), None, torch.device("cpu")).decoder
    assert repr(Decoder(dense.tile)) != repr(Decoder(scaled_tile))


def test_the_references_run_without_triton():
    script = (
        "import os, sys; os.environ.pop('TRITON_INTERPRET', None); sys.modules['triton'] = None\n"
        "import torch, truetile\n"
        "print(truetile.linear(truetile.embed(torch.tensor([1]), torch.ones(2, 3)), torch.ones(1, 3)).item())"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "3.0\n"
