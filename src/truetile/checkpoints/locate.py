"""From what a user types to a checkpoint."""

import os
import re
from contextlib import suppress
from pathlib import Path

from truetile.checkpoints.folder import Folder
from truetile.checkpoints.source import Checkpoint, Progress, silent
from truetile.errors import CheckpointError, InputError, UnsupportedError

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./+-]*))?", re.ASCII)


def open_checkpoint(model: str | Path, progress: Progress = silent) -> Checkpoint:
    """A local folder or GGUF file if there is one of that name, and otherwise a hub repository."""
    return open_located(*locate(model, progress))


def locate(model: str | Path, progress: Progress = silent) -> tuple[Folder, str | None]:
    """A model's folder, and its GGUF's name if it is one. This needs no torch."""
    if not isinstance(model, str | Path) or model == "":
        raise InputError(f"model must be a hub name such as owner/name or a path, and is {model!r}")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Folder(Path(path)), None
    if os.path.exists(path):
        if not os.path.isfile(path) or not _is_gguf(path):
            raise UnsupportedError(
                f"model {path!r} is a file and not a GGUF: give a folder that holds config.json and safetensors weights"
            )
        return Folder(Path(path).parent), Path(path).name
    named = None if isinstance(model, Path) else _HUB_NAME.fullmatch(model)
    if path.lower().endswith(".gguf") and not (named and named[2]):
        raise CheckpointError(f"model {path!r} does not exist: check the path, or give owner/name:TAG for the hub")
    if named is None:
        raise CheckpointError(f"model {path!r} is neither a folder nor a hub name such as owner/name: check the path")
    from truetile.checkpoints.hub import HubFolder  # the hub's client is slow to import

    folder = HubFolder(named[1], progress, named[2])
    return folder, None if named[2] is None else folder.first


def _is_gguf(path: str) -> bool:
    """By its name or its first bytes: Ollama names a file by its hash."""
    with suppress(OSError), open(path, "rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.lower().endswith(".gguf")


def open_located(folder: Folder, gguf: str | None) -> Checkpoint:
    if gguf is None:
        from truetile.checkpoints.safetensors import SafetensorsCheckpoint

        return SafetensorsCheckpoint(folder)
    from truetile.checkpoints.gguf.checkpoint import GgufCheckpoint  # only these files need the gguf package

    return GgufCheckpoint(folder, gguf)
