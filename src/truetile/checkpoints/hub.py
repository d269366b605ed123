"""A Hugging Face repository as a folder whose files are downloaded when first asked for."""

from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from truetile.checkpoints.folder import Folder, one_line
from truetile.checkpoints.source import Progress
from truetile.errors import CheckpointError

_FAILURES = (OSError, ValueError, RuntimeError, httpx.HTTPError, errors.EntryNotFoundError)


class HubFolder(Folder):
    """Every file comes from the commit that config.json came from."""

    def __init__(self, repository: str, progress: Progress) -> None:
        self.repository, self.progress = repository, progress
        self.commit: str | None = None
        self.offline = False
        try:
            super().__init__(self._download("config.json").parent)
        except _FAILURES as error:
            raise self._refusal("config.json", error) from error
        self.commit = self.root.name

    def __str__(self) -> str:
        return self.repository

    def find(self, *names: str) -> Path | None:
        if cached := super().find(*names):
            return cached
        for name in names:
            if try_to_load_from_cache(self.repository, name, revision=self.commit) is not None:
                continue  # the cache remembers that this commit has no such file
            try:
                return self._download(name)
            except errors.RemoteEntryNotFoundError:
                continue
            except _FAILURES as error:
                if not isinstance(error, errors.LocalEntryNotFoundError) or _status(error) is not None:
                    raise self._refusal(name, error) from error
                self.offline = True  # from here on the cache is all there is
        return None

    def require(self, *names: str) -> Path:
        if self.find(*names) is None and self.offline:
            raise CheckpointError(f"{names[0]} of {self} is not in the cache, and {_unreachable()}")
        return super().require(*names)

    def _download(self, name: str) -> Path:
        bar = _bar_class(f"downloading {name}", self.progress)
        return Path(
            hf_hub_download(self.repository, name, revision=self.commit, local_files_only=self.offline, tqdm_class=bar)
        )

    def _refusal(self, name: str, error: BaseException) -> CheckpointError:
        """The client reports most refusals as a bad connection, and keeps the real one as the cause."""
        cause, status = error.__cause__ or error, _status(error)
        if isinstance(error, errors.GatedRepoError):
            why = "it is gated: accept its terms on the hub, then run `hf auth login`"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            why = "the repository has no such file: use one that holds a safetensors checkpoint"
        elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            why = f"no folder or public repository has that name (HTTP {status}): check it, or run `hf auth login`"
        elif status in (401, 403):
            why = f"the hub refused access (HTTP {status}): check the name, your token (`hf auth login`) and any proxy"
        elif status is not None:
            why = f"the hub answered HTTP {status}: try again later"
        elif isinstance(cause, httpx.TransportError | errors.OfflineModeIsEnabled):
            why = f"it is not in the cache, and {_unreachable(cause)}"
        else:
            why = one_line(cause)
        return CheckpointError(f"cannot fetch {name} of {self}: {why}")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if the hub answered at all."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code
        error = error.__cause__
    return None


def _unreachable(cause: BaseException | None = None) -> str:
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set: unset it to download"
    return f"the hub cannot be reached{f' ({one_line(cause)})' if cause else ''}: check the connection"


def _bar_class(stage: str, progress: Progress) -> Any:
    class Bar:
        """As much of tqdm as a download uses."""

        def __init__(self, total: int | None = None, initial: int = 0, **looks: Any) -> None:
            self.total, self.n = total or 0, initial

        def __enter__(self) -> "Bar":
            return self

        def __exit__(self, *failure: object) -> None:
            return None

        def update(self, count: float = 1) -> None:
            self.n += int(count)
            progress(stage, self.n, max(self.total, self.n))

    return Bar
