"""The embedding kernel, which reads a table through its format's decoder."""

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.formats.dense import Strided
from truetile.formats.weight import Weight
from truetile.ops.embed.plan import PLANNER, Problem
from truetile.planning import ceil_div
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs


def gather(arch: Arch, token_ids: torch.Tensor, table: Weight, out: torch.Tensor) -> None:
    plan = PLANNER(Problem(table.shape[1]), arch)
    programs = len(token_ids) * ceil_div(table.shape[1], plan.depth_tile)
    arguments = (token_ids, token_ids.stride(0), table.stored, Strided(out, *out.stride()), *table.shape)
    launch(embed_rows, programs, out.device, arch, plan, *arguments, table.decoder, plan)


@triton.jit(do_not_specialize=["id_stride"], do_not_specialize_on_alignment=["token_ids"])
def embed_rows(
    token_ids: tl.tensor,
    id_stride: int,
    table: tl.tuple,
    out: Strided,
    vocabulary: int,
    hidden: int,
    DECODER: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns one slice of one token's row."""
    await_inputs()
    slices = tl.cdiv(hidden, PLAN.depth_tile)
    token, start = (tl.program_id(0) // slices).to(tl.int64), tl.program_id(0) % slices * PLAN.depth_tile
    token_id = tl.load(token_ids + token * id_stride).to(tl.int64)
    # The decoder gives zeros for the row just past the table.
    row = tl.where((token_id >= 0) & (token_id < vocabulary), token_id, vocabulary)
    values = DECODER.tile(table, row, vocabulary, start, hidden, 1, PLAN.depth_tile, True, DECODER)
    across = (start + tl.arange(0, PLAN.depth_tile))[None, :]
    tl.store(out.base + token * out.row_stride + across.to(tl.int64) * out.column_stride, values, across < hidden)
