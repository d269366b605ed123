"""What a model keeps between steps: pages of keys and values, and slots of recurrent state."""

import torch

from truetile.engine.pool import Pool
from truetile.models.config import ModelConfig
from truetile.models.decoder import LayerCache
from truetile.planning import ceil_div


class StateSlots(Pool):
    """A slot holds every recurrent layer's state after some token.

    None is ever cleared: a sequence starts from no slot, and reads only what it or a snapshot has written whole.
    """

    def __init__(self, config: ModelConfig, slots: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(slots, slots)
        self.slots = slots
        self.layers: list[LayerCache] = []
        for _ in range(sum(config.recurrent)):
            history_shape, state_shape = state_shapes(config)
            history = torch.empty(slots, *history_shape, dtype=dtype, device=device)
            self.layers.append((history, history.new_empty(slots, *state_shape, dtype=torch.float32)))

    def take(self) -> int | None:
        """A slot, or None if all are held."""
        return None if (taken := self._take(1)) is None else taken[0]


class PagedCache(Pool):
    """On a GPU every page exists from the start, since graphs hold its address. On the CPU storage grows with use."""

    def __init__(
        self, config: ModelConfig, pages: int, page_size: int, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.pages, self.page_size, self._config = pages, page_size, config
        self.states = StateSlots(config, slots, dtype, device)
        # Idle pages cost a GPU nothing, and would make the CPU's storage grow to its limit.
        super().__init__(pages, ceil_div(config.context, page_size) if device.type == "cpu" else pages)
        # A head's keys within a page lie together, so a key tile is one contiguous read.
        shape = (1 if device.type == "cpu" else pages, config.kv_heads, page_size, config.head_size)
        self._adopt(torch.empty(paged_layers(config), 2, *shape, dtype=dtype, device=device))

    def clear(self) -> None:
        super().clear()
        self.states.clear()

    def take(self, tokens: int) -> tuple[int, ...] | None:
        """Pages for so many tokens, or None if too few are free."""
        return self._take(ceil_div(tokens, self.page_size))

    @property
    def layers(self) -> list[LayerCache]:
        return self.layers_for(self._config)

    def layers_for(self, config: ModelConfig) -> list[LayerCache]:
        """A cache of the right kind for each layer of this model, or of an abridged one."""
        paged, states = iter(self.paged), iter(self.states.layers)
        return [next(states if recurrent else paged) for recurrent in config.recurrent]

    def _provide(self, needed: int) -> None:
        layers, _, held, *page = self._storage.shape
        if needed > held:
            larger = self._storage.new_empty(layers, 2, min(max(needed, 2 * held), self.pages), *page)
            larger[:, :, : self._issued] = self._storage[:, :, : self._issued]
            self._adopt(larger)

    def _adopt(self, storage: torch.Tensor) -> None:
        self._storage = storage
        self.paged: list[LayerCache] = [(layer[0], layer[1]) for layer in storage.transpose(3, 4)]


def paged_layers(config: ModelConfig) -> int:
    """How many layers have keys and values. The last is the prediction head's, if that is loaded."""
    return config.recurrent.count(False) + config.predicting


def state_shapes(config: ModelConfig) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one recurrent layer's history, in the activation type, and of its state, in float32."""
    sizes = config.recurrence
    assert sizes is not None
    return (sizes.width - 1, sizes.channels), (sizes.value_heads, sizes.key_size, sizes.value_size)
