"""`embed` as a custom op, for `torch.compile`."""

import torch
from torch import Tensor

from truetile.formats.labels import put_together, shape_of, taken_apart
from truetile.formats.weight import Weight
from truetile.ops.embed import api


def embed(token_ids: Tensor, table: Weight) -> Tensor:
    return _embed(token_ids, *taken_apart(table), table.dtype)


@torch.library.custom_op("truetile::embed", mutates_args=())
def _embed(token_ids: Tensor, table: Tensor, label: str, dtype: torch.dtype) -> Tensor:
    return api.embed(token_ids, put_together(table, label, dtype)).contiguous()


@_embed.register_fake
def _(token_ids: Tensor, table: Tensor, label: str, dtype: torch.dtype) -> Tensor:
    return table.new_empty((token_ids.shape[0], shape_of(table, label)[1]), dtype=dtype)
