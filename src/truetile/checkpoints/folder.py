"""A model's folder, and the one place where its text files are read."""

import json
from pathlib import Path
from typing import Any

from truetile.errors import CheckpointError

COMPLETE = "use a complete safetensors checkpoint"


def one_line(error: BaseException) -> str:
    """Another library's message, fit to quote in ours."""
    return " ".join(str(error).split())[:200] or type(error).__name__


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer and not the weights: run `git lfs pull`")


class Folder:
    """Files by name."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def find(self, *names: str) -> Path | None:
        """The path of one of these files, or None if there is none."""
        for name in names:
            path = self.root / name
            try:
                if path.exists() or path.is_symlink():  # a dangling link is a fault to report, not an absent file
                    return path
            except OSError as error:
                raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
        return None

    def require(self, *names: str, fix: str = COMPLETE) -> Path:
        path = self.find(*names)
        if path is None:
            raise CheckpointError(f"{self} has no {' or '.join(names)}: {fix}")
        return path

    def optional_json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return {} if path is None else read_json(path)


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 and byte-order marks that Windows tools write."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8, or fetch it again"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({one_line(error)}): repair it, or fetch it again") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, and holds a {type(value).__name__}: fetch it again")
    return value
