"""`embed`: its checks, and the choice between the kernel and the reference."""

import torch

from truetile.formats.dense import as_weight
from truetile.formats.weight import Weight
from truetile.ops.embed import reference
from truetile.runtime.checks import INDICES, expect, expect_apart, expect_writable
from truetile.runtime.device import arch_of


def embed(token_ids: torch.Tensor, table: torch.Tensor | Weight, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The rows of table[V, H] that token_ids[T] name, as [T, H]. An id outside the table gives a row of zeros."""
    expect("token_ids", token_ids, ("tokens",), INDICES)
    table = as_weight("table", table, None, token_ids.device)
    shape = (len(token_ids), table.shape[1])
    if out is not None:
        expect("out", out, shape, table.dtype, table.device)
        expect_writable("out", out)
        expect_apart("out", out, token_ids=token_ids, table=table.plain)
    if (arch := arch_of(table.device)) is None:
        result = reference.embed(token_ids, table)
        return result if out is None else out.copy_(result)

    from truetile.ops.embed.kernels import gather

    if out is None:
        out = torch.empty(shape, dtype=table.dtype, device=table.device)
    gather(arch, token_ids, table, out)
    return out
