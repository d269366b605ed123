"""The vLLM plugin. It only adds a name to vLLM's attention backends, and loads nothing until that name is chosen."""

import logging
from importlib import metadata
from typing import Any

from truetile.errors import UnsupportedError

NAME = "TRUETILE"
_SUPPORTED = "0.35"


def register() -> Any:
    """Add the backend to vLLM's list, and return its member. vLLM calls this in each of its processes."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if NAME not in AttentionBackendEnum.__members__:
            register_backend(NAME, f"{__name__}.backend.Backend")
        member = AttentionBackendEnum[NAME]
    except Exception:
        if (refusal := _refusal()) is None:
            raise
        logging.getLogger(__name__).warning(refusal)  # this vLLM takes no new names, and must go on without ours
        return None
    # A spawned worker unpickles its config before it loads any plugin, so the name has to bring itself along.
    member.__reduce_ex__ = lambda protocol: (register, ())
    return member


def expect_supported_version() -> None:
    if (refusal := _refusal()) is not None:
        raise UnsupportedError(refusal)


def _refusal() -> str | None:
    version = metadata.version("vllm")
    if version.startswith(f"{_SUPPORTED}."):
        return None
    return (
        f"the {NAME} attention backend is written for vLLM {_SUPPORTED}, and this is {version}: "
        f"install vllm=={_SUPPORTED}.*, or choose another backend"
    )
