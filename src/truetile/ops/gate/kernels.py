"""The sigmoid gate's kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from truetile.arch import Arch
from truetile.ops.gate.plan import Problem, planner
from truetile.planning import ceil_div
from truetile.runtime.launch import launch
from truetile.runtime.primitives import await_inputs


class Groups(NamedTuple):
    base: tl.tensor
    token_stride: tl.tensor
    group_stride: tl.tensor
    step: tl.tensor


@triton.jit
def _load(source: Groups, rows: tl.tensor, columns: tl.tensor, inside: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    start = source.base + (rows // GROUPS) * source.token_stride + (rows % GROUPS) * source.group_stride
    return tl.load(start + columns * source.step, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["row_count"])
def gate_rows(
    x: Groups,
    gate: Groups,
    added: Groups | None,
    out: tl.tensor,
    row_count: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ONE_GATE: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """A program owns one tile of the output, whose rows are the groups of one token after another."""
    ACROSS: tl.constexpr = (WIDTH + PLAN.columns - 1) // PLAN.columns
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)[:, None]
    columns = (tl.program_id(0) % ACROSS * PLAN.columns + tl.arange(0, PLAN.columns)[None, :]).to(tl.int64)
    inside = (rows < row_count) & (columns < WIDTH)
    await_inputs()
    logits = _load(gate, rows, 0, rows < row_count, GROUPS) if ONE_GATE else _load(gate, rows, columns, inside, GROUPS)
    gated = _load(x, rows, columns, inside, GROUPS) / (1.0 + tl.exp(-logits))
    if added is not None:
        gated += _load(added, rows, columns, inside, GROUPS)
    tl.store(out + rows * WIDTH + columns, gated.to(out.dtype.element_ty), inside)


def run(arch: Arch, x: torch.Tensor, gate: torch.Tensor, added: torch.Tensor | None) -> torch.Tensor:
    (tokens, groups, width), out = x.shape, x.new_empty(x.shape)
    if out.numel():
        plan = planner(Problem(width), arch)
        programs = ceil_div(tokens * groups, plan.rows) * ceil_div(width, plan.columns)
        inputs = (None if each is None else Groups(each, *each.stride()) for each in (x, gate, added))
        sizes = tokens * groups, groups, width, gate.shape[2] == 1
        launch(gate_rows, programs, x.device, arch, plan, *inputs, out, *sizes, plan)
    return out
