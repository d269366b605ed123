"""The checkpoints that transformers and MLX save: config.json, tokenizer.json and safetensors, whole or in shards."""

import re
from collections.abc import Set
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from truetile.checkpoints.folder import Folder, one_line, read_json, refuse_lfs_pointer
from truetile.checkpoints.mlx import Recipe
from truetile.checkpoints.source import Stored
from truetile.checkpoints.tokenizer import Tokenizer, read_tokenizer
from truetile.errors import CheckpointError, UnsupportedError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32")
# What a language model's names gain beside a vision tower: in transformers, and in MLX.
_NESTING = re.compile(r"(?<=^model\.)language_model\.|^language_model\.")
_CONVOLUTION = ".conv1d.weight"


class SafetensorsCheckpoint:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def config(self) -> dict[str, Any]:
        self._recipe()  # refuses a quantisation that cannot be read
        return self._settings

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)

    def tensors(self) -> "Shards":
        found = self.folder.require(_WHOLE, _INDEX)
        paths = [found] if found.name == _WHOLE else [self.folder.require(name) for name in _shard_names(found)]
        return Shards(str(self.folder), paths, self._recipe())

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return read_json(self.folder.require("config.json", fix="for a GGUF, give the path of the file"))

    def _recipe(self) -> Recipe | None:
        record = self._settings.get("quantization")
        return None if record is None else Recipe(record)


class Shards:
    """Tensors in memory-mapped files. Opening a file checks its header against its length."""

    def __init__(self, owner: str, paths: list[Path], recipe: Recipe | None) -> None:
        self.owner, self.recipe = owner, recipe
        self.files: dict[str, Any] = {}
        for path in paths:
            file = _open(path)
            self.files |= dict.fromkeys(file.keys(), file)
        self.spellings = {_NESTING.sub("", name): name for name in self.files}
        # MLX moves a convolution's axes when it adds 1 to the norms, and tells its own files by that.
        convolutions = (self._shape(name) for name in self.files if name.endswith(_CONVOLUTION))
        self.from_mlx = next(convolutions, [])[-1:] == [1]

    def __contains__(self, name: str) -> bool:
        """mlx-lm drops a prediction head, so nothing says what the norms of one in its files would hold."""
        return name in self.spellings and not (self.from_mlx and name.startswith("mtp."))

    def find(self, name: str, shape: tuple[int, ...]) -> Stored:
        formed, name = self.from_mlx and not name.endswith(".A_log"), self.spellings.get(name, name)
        if self.from_mlx and name.endswith(_CONVOLUTION):
            shape = (shape[0], shape[2], 1)
        module = name.removesuffix(".weight")
        if self.recipe and len(shape) > 1 and f"{module}.scales" in self.files:
            codes = self._mapped(name, ("U32",)).view(torch.int32)
            scales = self._mapped(f"{module}.scales", _FLOATS)
            planes = (codes, scales, self._mapped(f"{module}.biases", (self._type(f"{module}.scales"),)))
            return Stored(name, planes, self.recipe.packing(module, planes, shape))
        tensor = self._mapped(name, (*_FLOATS, "F64"))
        if tensor.shape != shape:
            raise CheckpointError(
                f"tensor {name} has shape {tuple(tensor.shape)} and config.json implies {shape}: "
                "use files that go together"
            )
        return Stored(name, (tensor,), formed=formed)

    def expect_only(self, used: Set[str]) -> None:
        """The config states every option, and other tensors are leftovers that transformers ignores too."""

    def _shape(self, name: str) -> list[int]:
        return self.files[name].get_slice(name).get_shape()

    def _type(self, name: str) -> str:
        return self.files[name].get_slice(name).get_dtype()

    def _mapped(self, name: str, types: tuple[str, ...]) -> torch.Tensor:
        if name not in self.files:
            raise CheckpointError(f"{self.owner} lacks the tensor {name}: use the weights that go with its config.json")
        if (found := self._type(name)) not in types:
            raise UnsupportedError(f"tensor {name} is {found}: use a checkpoint that has it in {' or '.join(types)}")
        return self.files[name].get_tensor(name)


def _shard_names(index: Path) -> list[str]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise CheckpointError(f"{index} needs a weight_map from tensor names to file names: fetch it again")
    names = sorted(set(homes.values()))
    for name in names:
        if not name.isprintable() or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{index} names {name!r}, which is not within its folder: fetch it again")
    return names


def _open(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(24))
        return safe_open(path, framework="pt")
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or one_line(error)}") from error
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or corrupt ({one_line(error)}): delete it and fetch it again"
        ) from error
