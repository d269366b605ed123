"""The paged cache of keys and values, and which of its pages are in use."""

import torch

from truetile.models.config import ModelConfig
from truetile.models.decoder import LayerCache
from truetile.planning import ceil_div


class PagedCache:
    """On a GPU every page exists from the start, since graphs hold its address. On the CPU storage grows with use."""

    def __init__(
        self, config: ModelConfig, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pages, self.page_size = pages, page_size
        self._issued = 0  # no page from this one on has ever been taken
        self._returned: list[int] = []
        # A head's keys within a page lie together, so a key tile is one contiguous read.
        shape = (config.layers, 2, 1 if device.type == "cpu" else pages, config.kv_heads, page_size, config.head_size)
        self._adopt(torch.empty(shape, dtype=dtype, device=device))

    @property
    def free_pages(self) -> int:
        return self.pages - self._issued + len(self._returned)

    def take(self, tokens: int) -> tuple[int, ...] | None:
        """Pages for so many tokens, or None if too few are free."""
        count = ceil_div(tokens, self.page_size)
        if count > self.free_pages:
            return None
        fresh = range(self._issued, self._issued + max(count - len(self._returned), 0))
        if fresh.stop > self._storage.shape[2]:
            self._grow(fresh.stop)
        self._issued = fresh.stop
        return (*(self._returned.pop() for _ in range(count - len(fresh))), *fresh)

    def give_back(self, pages: tuple[int, ...]) -> None:
        self._returned += reversed(pages)

    def _grow(self, needed: int) -> None:
        layers, _, held, *page = self._storage.shape
        larger = self._storage.new_empty(layers, 2, min(max(needed, 2 * held), self.pages), *page)
        larger[:, :, : self._issued] = self._storage[:, :, : self._issued]
        self._adopt(larger)

    def _adopt(self, storage: torch.Tensor) -> None:
        self._storage = storage
        self.layers: list[LayerCache] = [(layer[0], layer[1]) for layer in storage.transpose(3, 4)]
