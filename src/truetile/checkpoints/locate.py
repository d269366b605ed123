"""From what a user types to a checkpoint."""

import os
import re
from pathlib import Path

from truetile.checkpoints.folder import Folder
from truetile.checkpoints.safetensors import SafetensorsCheckpoint
from truetile.checkpoints.source import Checkpoint, Progress, silent
from truetile.errors import CheckpointError, InputError, UnsupportedError


def open_checkpoint(model: str | Path, progress: Progress = silent) -> Checkpoint:
    """A local folder if there is one of that name, and otherwise a hub repository."""
    if not isinstance(model, str | Path) or model == "":
        raise InputError(f"model must be a hub name such as owner/name or a folder's path, and is {model!r}")
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return SafetensorsCheckpoint(Folder(Path(path)))
    if os.path.exists(path):
        raise UnsupportedError(
            f"model {path!r} is a file: give a folder that holds config.json and safetensors weights"
        )
    if isinstance(model, Path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII):
        raise CheckpointError(f"model {path!r} is neither a folder nor a hub name such as owner/name: check the path")
    from truetile.checkpoints.hub import HubFolder  # the hub's client is slow to import

    return SafetensorsCheckpoint(HubFolder(model, progress))
