"""Reading one value of a config, and refusing it by name."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from truetile.errors import CheckpointError, UnsupportedError

Settings = Mapping[str, Any]


def count(settings: Settings, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
    value = default if settings.get(key) is None else settings[key]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        malformed(key, value, f"an integer from {least} to {most:,}")
    return value


def positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 1e300:
        malformed(key, value, "a positive number")
    return float(value)


def flag(settings: Settings, key: str) -> bool:
    value = settings.get(key)
    if value not in (None, True, False):
        malformed(key, value, "true or false")
    return bool(value)


def honour(key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        fix = f"with {' or '.join(map(_spelled, supported))}" if supported else "without it"
        raise UnsupportedError(f"the config's {key} is {_spelled(value)}, which is not supported: use a model {fix}")


def honour_stated(settings: Settings, supported: Mapping[str, tuple[Any, ...]]) -> None:
    """`honour` each of these keys that is neither absent nor null."""
    for key, values in supported.items():
        if settings.get(key) is not None:
            honour(key, settings[key], *values)


def honour_layer_types(kinds: Any, layers: int, *supported: str) -> None:
    if not isinstance(kinds, list) or len(kinds) != layers:
        malformed("layer_types", kinds, f"a list of {layers} entries, one for each layer")
    for kind in kinds:
        honour("layer_types", kind, *supported)


def malformed(key: str, value: Any, wanted: str) -> NoReturn:
    raise CheckpointError(f"the config's {key} must be {wanted}, and is {_spelled(value)}: correct config.json")


def _spelled(value: Any) -> str:
    text = "missing" if value is None else json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
