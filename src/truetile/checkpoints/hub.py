"""A Hugging Face repository as a folder whose files are downloaded when first asked for."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import tqdm

from truetile.checkpoints.folder import COMPLETE, Folder, one_line
from truetile.checkpoints.gguf.names import pick, tagged
from truetile.checkpoints.source import Progress
from truetile.errors import CheckpointError

_LISTING = "the list of files"


class HubFolder(Folder):
    """Every file comes from the commit that `first` came from: config.json, or the GGUF that a tag picks."""

    def __init__(self, repository: str, progress: Progress, tag: str | None = None) -> None:
        self.repository, self.progress = repository, progress
        self.commit: str | None = None
        self.outage: Exception | None = None  # once the hub has failed, the cache is all there is
        self.first = "config.json" if tag is None else self._pick(tag)
        try:
            super().__init__(self._download(self.first).parents[self.first.count("/")])
        except Exception as error:  # the client lets its transports' errors through
            raise self._refusal(self.first, error) from error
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
            except Exception as error:
                if _status(error) == 404:  # a mirror's lacks the header that the client knows an absent file by
                    continue
                if not isinstance(error, errors.LocalEntryNotFoundError):
                    raise self._refusal(name, error) from error
                self.outage = self.outage or error
        return None

    def require(self, *names: str, fix: str = COMPLETE) -> Path:
        path = self.find(*names)
        if path is None and self.outage is not None:
            raise self._refusal(names[0], self.outage) from self.outage
        return path or super().require(*names, fix=fix)

    def _pick(self, tag: str) -> str:
        """From the hub's list of files, or else from the newest cached commit that has the tag."""
        try:
            listing = HfApi().model_info(self.repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:
            home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.repository, repo_type="model"))
            for snapshot in sorted(home.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime):
                names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
                if tagged(names, tag):
                    self.commit, self.outage = snapshot.name, error
                    return pick(self.repository, names, tag)
            raise self._refusal(_LISTING, error) from error
        self.commit = listing.sha
        return pick(self.repository, [file.rfilename for file in listing.siblings or ()], tag)

    def _download(self, name: str) -> Path:
        bar, offline = _bar_class(f"downloading {name}", self.progress), self.outage is not None
        return Path(
            hf_hub_download(self.repository, name, revision=self.commit, local_files_only=offline, tqdm_class=bar)
        )

    def _refusal(self, name: str, error: BaseException) -> CheckpointError:
        """The client reports most refusals as a bad connection, and keeps the real one as the cause."""
        cause, status = error.__cause__ or error, _status(error)
        if isinstance(error, errors.GatedRepoError):
            why = "it is gated: accept its terms on the hub, then run `hf auth login`"
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            why = "the repository has no such file: use a safetensors checkpoint, or for GGUF add a tag (:Q4_K_M)"
        elif isinstance(error, errors.RepositoryNotFoundError) or status == 404:
            why = f"no folder or public repository has that name (HTTP {status}): check it, or run `hf auth login`"
        elif status in (401, 403):
            why = f"the hub refused access (HTTP {status}): check the name, your token (`hf auth login`) and any proxy"
        elif status is not None:
            why = f"the hub answered HTTP {status}: try again later"
        elif constants.HF_HUB_OFFLINE:
            why = "it is not in the cache and HF_HUB_OFFLINE is set: unset it to download"
        elif isinstance(error, errors.LocalEntryNotFoundError) or name == _LISTING:
            why = f"it is not in the cache and the hub cannot be reached ({one_line(cause)}): check the connection"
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


def _bar_class(stage: str, progress: Progress) -> Any:
    class Bar(tqdm):
        """Draws nothing, and reports the bytes that have arrived."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})
            self.written, self.received = self.n, 0

        def update(self, n: float | None = 1) -> None:
            self.written += int(n or 0)
            self.update_transfer(0)

        def update_transfer(self, count: int) -> None:
            """Xet downloads count the network's bytes here, ahead of the disk's. Without it they open a second bar."""
            self.received += count
            total = int(self.total or self.written)
            progress(stage, min(max(self.written, self.received), total), total)

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            """Xet's note of its speed."""

    return Bar
