"""What `embed` computes, in plain PyTorch."""

import torch

from truetile.formats.weight import Weight


def embed(token_ids: torch.Tensor, table: Weight) -> torch.Tensor:
    """The table's row for each id, and zeros for an id outside the table."""
    vocabulary, hidden = table.shape
    if vocabulary == 0:
        return torch.zeros(len(token_ids), hidden, dtype=table.dtype, device=table.device)
    nearest = token_ids.long().clamp(0, vocabulary - 1)
    return table.decode(nearest).masked_fill_((nearest != token_ids)[:, None], 0)
