"""One GGUF file: its metadata and its mapped tensors."""

import math
from pathlib import Path
from typing import Any, NoReturn

from gguf import GGUFReader, GGUFValueType, ReaderTensor

from truetile.checkpoints.folder import one_line
from truetile.checkpoints.gguf.header import check_header
from truetile.errors import CheckpointError

_REQUIRED: Any = object()
_KIND_NAMES = {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}


class _Reader(GGUFReader):
    """Steps over the arrays, which the check has read. The package would make several NumPy views of every item."""

    def __init__(self, path: Path) -> None:
        self.arrays = check_header(path)
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if orig_offs in self.arrays:
            return self.arrays[orig_offs].size, [], [], [GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)

    def metadata(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, field in self.fields.items():
            if field.types[0] == GGUFValueType.ARRAY:
                values[key] = self.arrays[field.offset + sum(part.nbytes for part in field.parts[:3])].items
            elif field.types[0] == GGUFValueType.STRING:
                values[key] = field.parts[-1].tobytes().decode(errors="replace")
            else:
                values[key] = field.contents()
        return values


class GgufFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            reader = _Reader(path)
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {error.strerror or one_line(error)}") from error
        except (KeyError, ValueError) as error:  # a name that is repeated, or an alignment of the wrong type
            raise CheckpointError(f"{path} is corrupt ({one_line(error)}): delete it and fetch it again") from error
        self.metadata = reader.metadata()
        self.tensors: list[ReaderTensor] = reader.tensors

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A single value. One that is given for each layer counts if the layers agree."""
        if key not in self.metadata and default is not _REQUIRED:
            return default
        value = self.metadata.get(key)
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            self.refuse(key, _KIND_NAMES[kind])
        return value

    def positive(self, key: str, kind: type = int, default: Any = _REQUIRED) -> Any:
        value = self.get(key, kind, default)
        if key in self.metadata and not 0 < value < (2**31 if kind is int else math.inf):
            self.refuse(key, "above 0 and below 2^31" if kind is int else "above 0")
        return value

    def array(self, key: str, kind: type, default: Any = _REQUIRED, length: int | None = None) -> list[Any]:
        items = self.metadata.get(key, default)
        if not isinstance(items, list) or (items and type(items[0]) is not kind) or length not in (None, len(items)):
            self.refuse(key, f"an array{'' if length is None else f' of {length:,}'} with {_KIND_NAMES[kind]} in each")
        return items

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise CheckpointError(
            f"{key} in {self.path} must be {wanted}, and is {self.spelled(key)}: fetch or convert the model again"
        )

    def spelled(self, key: str) -> str:
        value = self.metadata.get(key)
        if isinstance(value, list):
            return f"an array of {len(value):,}"
        return "missing" if value is None else f"{value!r:.60}"
