"""What a model loader needs from a checkpoint. A new kind of file is one more implementation of `Checkpoint`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from truetile.checkpoints.tokenizer import Tokenizer
    from truetile.formats.weight import Weight

# Gets a stage's name, how much of it is done, and its total.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Packing(Protocol):
    """A file's way of quantising rows. The rows of equal packings can be stacked."""

    def weight(self, planes: Sequence[torch.Tensor], depth: int, dtype: torch.dtype) -> Weight:
        """The matrix that 2-D planes hold, repacked on their device."""


@dataclass(frozen=True)
class Stored:
    """A tensor as views of its mapped file, which is not read until they are.

    A plain tensor is one plane. A packed one has a plane for each of its arrays, such as codes and scales. All but a
    plane's last axis run over the rows, so rows can be picked and reordered without decoding them.
    """

    name: str  # as the file spells it
    planes: tuple[torch.Tensor, ...]
    packing: Packing | None = None
    formed: bool = False  # a converter has added a zero-centred norm's 1, or made a decay of its logarithm

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> Stored:
        return replace(self, planes=tuple(map(view, self.planes)))

    @property
    def encoding(self) -> object:
        """Equal for tensors whose planes can be stacked."""
        return self.packing and (self.packing, [plane.dtype for plane in self.planes])


class Tensors(Protocol):
    """A checkpoint's tensors, under the names and in the row order that transformers uses."""

    def __contains__(self, name: str) -> bool: ...

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        """One tensor, unread. It is refused if it is missing, or of another shape or an unreadable type."""

    def expect_only(self, used: Set[str]) -> None:
        """Refuse any other tensor that stands for an option of the model."""


class Checkpoint(Protocol):
    """A model's files. Each part is fetched when asked for, so a config can be refused before any weight is."""

    def config(self) -> Mapping[str, Any]:
        """The architecture, in the keys of transformers' config.json."""

    def tokenizer(self) -> Tokenizer | None: ...

    def tensors(self) -> Tensors: ...
