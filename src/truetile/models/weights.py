"""A model's weights, and loading them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from truetile.checkpoints.source import Progress, Stored, Tensors, silent
from truetile.errors import UnsupportedError
from truetile.formats.weight import Weight
from truetile.models.config import ModelConfig
from truetile.models.parts import EMBEDDING, HEAD, PREDICTOR, Fields, Form, Part, Present, all_fields
from truetile.ops.linear.api import side_by_side
from truetile.runtime.checks import dtype_name

Matrix = torch.Tensor | Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: tuple[Matrix, ...]  # the rows of a layer's `projections`, in as few matrices as their formats allow
    output: Matrix
    mlp_norm: torch.Tensor
    gate: Matrix  # with a router, this and the next two hold one expert's rows after another's
    up: Matrix
    down: Matrix
    router: Matrix | None = None
    qkv_bias: torch.Tensor | None = None
    output_bias: torch.Tensor | None = None
    q_norm: torch.Tensor | None = None
    k_norm: torch.Tensor | None = None
    shared_router: Matrix | None = None  # one row, for the gate of the expert that the next three make up
    shared_gate: Matrix | None = None
    shared_up: Matrix | None = None
    shared_down: Matrix | None = None
    convolution: torch.Tensor | None = None  # this and the next three are a recurrent layer's `DeltaWeights`
    decay: torch.Tensor | None = None
    step_bias: torch.Tensor | None = None
    delta_norm: torch.Tensor | None = None


@dataclass(frozen=True)
class Predictor:
    """A multi-token-prediction head. It shares the model's embedding and head."""

    embedding_norm: torch.Tensor
    hidden_norm: torch.Tensor
    joining: Matrix
    layer: Layer
    final_norm: torch.Tensor


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: torch.Tensor
    head: Matrix
    predictor: Predictor | None = None


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of a checkpoint, as the family's makers publish it."""
    return {part.name: part.shape for part in _parts(all_fields(config, lambda name: False))}


def parameter_count(config: ModelConfig) -> int:
    return sum(math.prod(part.taken) for part in _parts(all_fields(config, lambda name: True)))


def as_stored(config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """The config, corrected by what the tensors show.

    As in transformers, a stored head that differs from the embedding outranks a config that ties them. MLX may have
    converted to another type than the config names, and its scales have the type that it used. Converters may drop a
    prediction head and leave it in the config.
    """
    config = replace(config, predictor_layers=max(config.predictor_layers, 1) if PREDICTOR in tensors else 0)
    embedding = tensors.find(EMBEDDING, (config.vocabulary, config.hidden))
    if len(embedding.planes) > 1:
        config = replace(config, stored_dtype=dtype_name(embedding.planes[-1].dtype))
    if config.tied_head and HEAD in tensors:
        head = tensors.find(HEAD, (config.vocabulary, config.hidden))
        same = head.encoding == embedding.encoding and all(map(torch.equal, head.planes, embedding.planes))
        return replace(config, tied_head=same)
    return config


def device_bytes(config: ModelConfig, dtype: torch.dtype, tensors: Tensors) -> int:
    """What `load_weights` will hold, from headers alone, apart from the padding of packed rows."""
    return sum(
        math.prod(part.taken) * (4 if part.form else dtype.itemsize)
        if each.packing is None
        else sum(plane.nbytes for plane in each.planes)
        for part, each in _find_all(config, tensors).items()
    )


def load_weights(
    config: ModelConfig, dtype: torch.dtype, device: torch.device, tensors: Tensors, progress: Progress = silent
) -> Weights:
    """Check every tensor, then move them to the device one weight at a time. Packed ones stay packed."""
    found, done = _find_all(config, tensors), 0

    def copy(part: Part, *places: torch.Tensor) -> None:
        nonlocal done
        for place, plane in zip(places, found[part].planes, strict=True):
            plane = plane.reshape(place.shape)
            place.copy_(plane if device.type == "cpu" else plane.to(place.dtype))  # a GPU would convert a second copy
        done += 1
        progress("loading weights", done, len(found))

    def stack(parts: Sequence[Part]) -> Matrix:
        first = found[parts[0]]
        if first.packing is None:
            return _plain(parts, copy, dtype, device)
        rows = [part.taken[0] for part in parts]
        planes = [torch.empty(sum(rows), each.shape[-1], dtype=each.dtype, device=device) for each in first.planes]
        for part, *places in zip(parts, *(plane.split(rows) for plane in planes), strict=True):
            copy(part, *places)
        return first.packing.weight(planes, parts[0].shape[-1], dtype)

    def make(field: str, parts: Sequence[Part]) -> Any:
        if parts[0].form:
            return _in_float32(parts[0], copy, device, found[parts[0]].formed)
        if field != "qkv":
            return stack(parts)
        if all(found[part].packing is None for part in parts):
            return (stack(parts),)
        return side_by_side([stack([part]) for part in parts])

    return _assemble(config, tensors.__contains__, make)


def build_weights(
    config: ModelConfig,
    fill: Callable[[str, torch.Tensor], None],
    dtype: torch.dtype,
    device: torch.device,
    pack: Callable[[Sequence[Part]], Weight] | None = None,
) -> Weights:
    """Allocate plain weights, and have `fill` write the place of each of a checkpoint's tensors.

    Given `pack`, that makes every matrix but the routers instead, from the parts whose rows it stacks. A norm is
    filled with what it multiplies by.
    """

    def make(field: str, parts: Sequence[Part]) -> Any:
        if form := parts[0].form:
            return _in_float32(parts[0], lambda part, place: fill(part.name, place), device, form is Form.PLUS_ONE)
        if pack is not None and len(parts[0].shape) > 1 and not field.endswith("router"):
            return side_by_side([pack([part]) for part in parts]) if field == "qkv" else pack(parts)
        whole = _plain(parts, lambda part, place: fill(part.name, place), dtype, device)
        return (whole,) if field == "qkv" else whole

    return _assemble(config, lambda name: True, make)


def _parts(groups: Iterable[Fields]) -> Iterable[Part]:
    return (part for fields in groups for parts in fields.values() for part in parts)


def _find_all(config: ModelConfig, tensors: Tensors) -> dict[Part, Stored]:
    found = {}
    for fields in all_fields(config, tensors.__contains__):
        for field, parts in fields.items():
            for part in parts:
                found[part] = each = _find(part, tensors)
                if part.form and each.packing:
                    raise UnsupportedError(f"tensor {each.name} is quantised: use a file that has it in floating point")
                if field != "qkv" and each.encoding != (first := found[parts[0]]).encoding:
                    raise UnsupportedError(
                        f"tensors {first.name} and {each.name} are quantised differently: "
                        "use a file whose experts share a type in each layer"
                    )
    tensors.expect_only({part.name for part in found} | {HEAD})
    return found


def _find(part: Part, tensors: Tensors) -> Stored:
    stored, half = tensors.find(part.name, part.shape), part.half
    return stored if half is None else stored.viewed(lambda plane: plane.chunk(2, 1)[half])


def _plain(
    parts: Sequence[Part],
    fill: Callable[[Part, torch.Tensor], None],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    rows, columns = [part.taken[0] for part in parts], parts[0].taken[1:]
    whole = torch.empty(sum(rows), *columns, dtype=dtype, device=device)
    for part, place in zip(parts, whole.split(rows), strict=True):
        fill(part, place)
    return whole


def _in_float32(
    part: Part, fill: Callable[[Part, torch.Tensor], None], device: torch.device, formed: bool
) -> torch.Tensor:
    values = torch.empty(part.taken, dtype=torch.float32, device=device)
    fill(part, values)
    if formed or part.form is Form.SAME:
        return values
    return values.add_(1) if part.form is Form.PLUS_ONE else values.exp_().neg_()


def _assemble(config: ModelConfig, present: Present, make: Callable[[str, Sequence[Part]], Any]) -> Weights:
    """The embedding and the head come first, so their repacking, the largest, has an empty device to work in."""
    groups = all_fields(config, present)
    outer, *rest = ({field: make(field, parts) for field, parts in fields.items()} for fields in groups)
    layers = tuple(Layer(**fields) for fields in rest[: config.layers])
    predictor = Predictor(layer=Layer(**rest[-1]), **rest[-2]) if config.predicting else None
    return Weights(outer["embedding"], layers, outer["final_norm"], outer.get("head", outer["embedding"]), predictor)
