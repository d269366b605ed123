"""The paged cache of keys and values, which of its pages are in use, and which prefixes they hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import torch

from truetile.models.config import ModelConfig
from truetile.models.decoder import LayerCache
from truetile.planning import ceil_div


class PagedCache:
    """On a GPU every page exists from the start, since graphs hold its address. On the CPU storage grows with use.

    A full page may be published under a key. It can then be shared, and once nobody holds it, it idles until its room
    is needed.
    """

    def __init__(
        self, config: ModelConfig, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pages, self.page_size = pages, page_size
        # Idle pages cost a GPU nothing, and would make the CPU's storage grow to its limit.
        self._most_idle = ceil_div(config.context, page_size) if device.type == "cpu" else pages
        self.clear()
        # A head's keys within a page lie together, so a key tile is one contiguous read.
        shape = (config.layers, 2, 1 if device.type == "cpu" else pages, config.kv_heads, page_size, config.head_size)
        self._adopt(torch.empty(shape, dtype=dtype, device=device))

    def clear(self) -> None:
        """Free every page, and forget every prefix."""
        self._issued = 0  # no page from this one on has been taken
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._published: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the longest unused first

    @property
    def free_pages(self) -> int:
        return self.pages - len(self._holders)

    def take(self, tokens: int) -> tuple[int, ...] | None:
        """Pages for so many tokens, or None if too few are free."""
        count = ceil_div(tokens, self.page_size)
        if count > self.free_pages:
            return None
        while count > self.pages - self._issued + len(self._returned):
            self._evict()
        fresh = range(self._issued, self._issued + max(count - len(self._returned), 0))
        if fresh.stop > self._storage.shape[2]:
            self._grow(fresh.stop)
        self._issued = fresh.stop
        pages = (*(self._returned.pop() for _ in range(count - len(fresh))), *fresh)
        self._holders |= dict.fromkeys(pages, 1)
        return pages

    def share(self, keys: Iterable[bytes]) -> tuple[int, ...]:
        """Hold the pages that are published under these keys, up to the first that is not."""
        pages = []
        for key in keys:
            if (page := self._published.get(key)) is None:
                break
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
            pages.append(page)
        return tuple(pages)

    def publish(self, page: int, key: bytes) -> None:
        """Offer a held page that nothing will write again."""
        if key not in self._published:
            self._published[key], self._keys[page] = page, key

    def give_back(self, pages: tuple[int, ...]) -> None:
        for page in reversed(pages):  # a prefix is then evicted from its end
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._returned.append(page)
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._published[self._keys.pop(page)]
        self._returned.append(page)

    def _grow(self, needed: int) -> None:
        layers, _, held, *page = self._storage.shape
        larger = self._storage.new_empty(layers, 2, min(max(needed, 2 * held), self.pages), *page)
        larger[:, :, : self._issued] = self._storage[:, :, : self._issued]
        self._adopt(larger)

    def _adopt(self, storage: torch.Tensor) -> None:
        self._storage = storage
        self.layers: list[LayerCache] = [(layer[0], layer[1]) for layer in storage.transpose(3, 4)]


def page_key(previous: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a page by its tokens and, through the key of the page before it, all earlier ones."""
    return hashlib.sha256(previous + array("i", token_ids).tobytes()).digest()
