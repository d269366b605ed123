"""The three attention functions as one custom op, for `torch.compile`. Its arguments are the fields of a `Call`."""

import torch
from torch import Tensor

from truetile.ops.attention import api
from truetile.ops.attention.call import Call, Mask, expect_own_memory
from truetile.runtime.checks import expect_apart


def attend(call: Call) -> None:
    """A graph cannot hold `call.work`, so each call builds its own work list."""
    _attend(
        *(call.q, call.k, call.v, call.out, call.lse),
        *(call.query_starts, call.query_lengths, call.key_starts, call.key_lengths, call.page_table, call.max_queries),
        *(call.mask.left, call.mask.right, call.mask.top_left),
        *(call.scale, call.soft_cap, call.bias, call.alibi_slopes, call.sinks, call.k_scale, call.v_scale),
        call.workspace_bytes,
    )


@torch.library.custom_op("truetile::attend", mutates_args=("out", "lse"))
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    query_starts: Tensor | None,
    query_lengths: Tensor | None,
    key_starts: Tensor | None,
    key_lengths: Tensor | None,
    page_table: Tensor | None,
    max_queries: int | None,
    left: int | None,
    right: int | None,
    top_left: bool,
    scale: float,
    soft_cap: float | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    workspace_bytes: int,
) -> None:
    expect_own_memory(out, q, k, v)
    expect_apart("out", out, bias=bias)
    call = Call(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        query_starts=query_starts,
        query_lengths=query_lengths,
        key_starts=key_starts,
        key_lengths=key_lengths,
        page_table=page_table,
        max_queries=max_queries,
        mask=Mask(left, right, top_left),
        scale=scale,
        soft_cap=soft_cap,
        bias=bias,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        workspace_bytes=workspace_bytes,
    )
    api.run(call)
