"""`embed`: its checks, and the choice between the kernel and the reference."""

import torch

from truetile.formats.dense import as_weight
from truetile.formats.weight import Weight
from truetile.ops.embed import reference
from truetile.runtime.checks import INDICES, expect, expect_apart, expect_writable
from truetile.runtime.device import arch_of
from truetile.runtime.tracing import delivered, is_tracing


def embed(token_ids: torch.Tensor, table: torch.Tensor | Weight, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The rows of table[V, H] that token_ids[T] name, as [T, H]. An id outside the table gives a row of zeros."""
    expect("token_ids", token_ids, ("tokens",), INDICES)
    table = as_weight("table", table, None, token_ids.device)
    shape = (token_ids.shape[0], table.shape[1])
    if out is not None:
        expect("out", out, shape, table.dtype, table.device)
        expect_writable("out", out)
        expect_apart("out", out, token_ids=token_ids, table=table.plain)
    if is_tracing():
        from truetile.ops.embed import custom

        return delivered(custom.embed(token_ids, table), out)
    if (arch := arch_of(table.device)) is None:
        return delivered(reference.embed(token_ids, table), out)

    from truetile.ops.embed.kernels import gather

    if out is None:
        out = torch.empty(shape, dtype=table.dtype, device=table.device)
    gather(arch, token_ids, table, out)
    return out
