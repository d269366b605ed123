"""What the names of GGUF files say: their quantisation tag, and their place in a split."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from truetile.errors import CheckpointError

SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)$", re.IGNORECASE)


def first_shard(name: str) -> str:
    return SHARD.sub(r"-00001-of-\g<count>\g<suffix>", name)


def tagged(names: Iterable[str], tag: str) -> list[str]:
    """The models that a tag could mean, each by its first file. A file's own name means that file alone."""
    models = _models(names)
    if exact := [name for name in models if first_shard(tag) in (name, PurePosixPath(name).name)]:
        return exact
    word = re.compile(rf"(?:^|[-._]){re.escape(tag)}[-.]", re.IGNORECASE)
    found = [name for name in models if word.search(PurePosixPath(name).name)]
    return [name for name in found if not (SHARD.search(name) and SHARD.sub(r"\g<suffix>", name) in found)]


def pick(owner: str, names: Iterable[str], tag: str) -> str:
    """The one model that a tag means."""
    names = list(names)
    found = tagged(names, tag)
    if len(found) == 1:
        return found[0]
    choices = found or _models(names)
    if not choices:
        raise CheckpointError(f"{owner} has no GGUF files: drop :{tag}, or use a repository that has them")
    listed = ", ".join(map(repr, choices[:30])) + (", ..." if len(choices) > 30 else "")
    raise CheckpointError(
        f"{owner} has {len(found) or 'no'} GGUF files tagged {tag}: after the colon, give one of {listed}"
    )


def _models(names: Iterable[str]) -> list[str]:
    """Vision projectors and importance matrices are GGUF files too."""
    files = (name for name in names if name.lower().endswith(".gguf") and ".." not in PurePosixPath(name).parts)
    return sorted({first_shard(name) for name in files if not re.search(r"mmproj|(^|[/.])imatrix[^/]*$", name)})
