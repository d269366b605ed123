"""What a model loader needs from a checkpoint. A new kind of file is one more implementation of `Checkpoint`."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from truetile.checkpoints.tokenizer import Tokenizer

# Gets a stage's name, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Tensors(Protocol):
    """A checkpoint's tensors, under the names and in the row order that transformers uses."""

    def __contains__(self, name: str) -> bool: ...

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuse a tensor that is missing, or of another shape or an unreadable type, without reading it."""

    def read(self, name: str) -> torch.Tensor:
        """One tensor, on the host."""


class Checkpoint(Protocol):
    """A model's files. Each part is fetched when asked for, so a config can be refused before any weight is."""

    def config(self) -> Mapping[str, Any]:
        """The architecture, in the keys of transformers' config.json."""

    def tokenizer(self) -> Tokenizer: ...

    def tensors(self) -> Tensors: ...
