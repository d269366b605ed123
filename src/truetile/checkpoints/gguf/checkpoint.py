"""A GGUF model, in one file or split over several."""

import re
from functools import cached_property
from typing import Any

from gguf import ReaderTensor

from truetile.checkpoints.folder import Folder
from truetile.checkpoints.gguf.file import GgufFile
from truetile.checkpoints.gguf.hybrid import HybridTensors
from truetile.checkpoints.gguf.names import SHARD, first_shard
from truetile.checkpoints.gguf.settings import HYBRIDS, architecture_of, pairs_rows, read_settings
from truetile.checkpoints.gguf.tensors import GgufTensors
from truetile.checkpoints.gguf.vocabulary import read_tokenizer
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.errors import CheckpointError


class GgufCheckpoint:
    """`name` is the file, or any one of its shards. What the first refuses is refused before another is fetched."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name = folder, first_shard(name)
        self.first = self._open(self.name)
        self.architecture = architecture_of(self.first)
        self._tokenizer = read_tokenizer(self.first)

    def config(self) -> dict[str, Any]:
        return read_settings(self.first, GgufTensors(str(self.first.path), self._tensors))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def tensors(self) -> GgufTensors:
        if self.architecture in HYBRIDS:
            return HybridTensors(str(self.first.path), self._tensors, self.config())
        paired_head = self.config()["head_dim"] if pairs_rows(self.architecture) else None
        return GgufTensors(str(self.first.path), self._tensors, paired_head)

    def _open(self, name: str) -> GgufFile:
        return GgufFile(self.folder.require(name, fix="put every shard of the GGUF in one folder"))

    @cached_property
    def _tensors(self) -> dict[str, ReaderTensor]:
        first, shard = self.first, re.search(SHARD, self.name)
        count = first.get("split.count", int, 0) or 1
        if count > 1 and (shard is None or int(shard["count"]) != count):
            raise CheckpointError(
                f"{first.path} is one of {count} shards and is not named so: "
                f"restore the names that end in -00001-of-{count:05}.gguf and so on"
            )
        tensors: dict[str, ReaderTensor] = {}
        listed = 0
        for number in range(count):
            name = re.sub(SHARD, rf"-{number + 1:05}-of-\g<count>\g<suffix>", self.name)
            file = self._open(name) if number else first
            if file.get("split.no", int, 0) != number:
                file.refuse("split.no", f"{number}, as its name implies")
            tensors |= {tensor.name: tensor for tensor in file.tensors}
            listed += len(file.tensors)
        if not len(tensors) == listed == first.get("split.tensors.count", int, listed):
            raise CheckpointError(f"the shards of {first.path} repeat or lack tensors: use shards of one split")
        return tensors
