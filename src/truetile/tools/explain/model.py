"""The calls that the decoder makes in one step of a model, from its config and the formats of its weights."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from truetile.arch import Arch
from truetile.checkpoints.folder import read_json
from truetile.checkpoints.locate import locate, open_located
from truetile.checkpoints.source import Progress, silent
from truetile.engine.limits import Limits
from truetile.models.config import ModelConfig, describe
from truetile.models.parts import Part, Present, all_fields
from truetile.numerics import attention_numerics, keeps_segments
from truetile.ops.linear.tiles import goes_abreast
from truetile.tools.explain.call import ELEMENT_BYTES, Call, choice
from truetile.tools.explain.calls import Attention, Embed, Gate, Linear, Moe, Norm, Rope, Sample
from truetile.tools.explain.delta_net import DeltaNet
from truetile.tools.explain.formats import DENSE, is_cheap

# The engine's defaults. On a GPU, a short prefill is padded so that it can replay a graph.
MAX_BATCH, CHUNK_TOKENS, GRAPHED_TOKENS = Limits.max_batch, Limits.chunk_tokens, Limits().graphed_tokens

_MLP = ("gate", "up", "down")

# For each field of the weights, the format of each of its parts.
Formats = Mapping[str, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class Loading:
    dtype: str = choice("", *ELEMENT_BYTES)  # by default, the one that a GPU would get


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    dtype: str
    outer: Formats
    layers: Sequence[Formats]

    def step(self, arch: Arch, sequences: int, queries: int, keys: int, tokens: int) -> Counter[tuple[str, Call]]:
        """How often each named call is made, in order. A sequence runs up to `queries` tokens, and draws one."""
        return Counter(self._calls(arch, sequences, queries, keys, tokens))

    def _calls(self, arch: Arch, sequences: int, queries: int, keys: int, rows: int) -> Iterator[tuple[str, Call]]:
        config, dtype = self.config, self.dtype
        hidden = config.hidden
        yield "embedding", Embed(dtype=dtype, tokens=rows, hidden=hidden, format=self.outer["embedding"][0])
        for index, (layer, window) in enumerate(zip(self.layers, config.windows, strict=True)):
            yield "norm", Norm(dtype=dtype, rows=rows, width=hidden)
            if (sizes := config.recurrence) is not None and index in sizes.layers:
                yield from self._projections(arch, ("qkv", "z", "b", "a"), sizes.projections, layer["qkv"], rows)
                shape = {name: value for name, value in asdict(sizes).items() if name != "layers"}
                yield "delta net", DeltaNet(dtype=dtype, batch=sequences, queries=queries, **shape)
                depth = sizes.value_heads * sizes.value_size
            else:
                yield from self._projections(arch, "qkv", config.projections, layer["qkv"], rows)
                yield from self._attention(arch, window, sequences, queries, keys, rows)
                depth = config.q_heads * config.head_size
            if index == config.layers - 1:  # from here on, only the rows whose logits are wanted
                rows = sequences
            yield "output", Linear(dtype=dtype, rows=rows, columns=hidden, depth=depth, format=layer["output"][0])
            yield "norm", Norm(dtype=dtype, rows=rows, width=hidden)
            yield from self._mlp(layer, rows)
        yield "norm", Norm(dtype=dtype, rows=rows, width=hidden)
        head, vocabulary = self.outer.get("head", self.outer["embedding"])[0], config.vocabulary
        yield "head", Linear(dtype=dtype, rows=rows, columns=vocabulary, depth=hidden, format=head, float32_out=True)
        yield "sampling", Sample(rows=rows, vocabulary=vocabulary)

    def _attention(
        self, arch: Arch, window: int | None, sequences: int, queries: int, keys: int, rows: int
    ) -> Iterator[tuple[str, Call]]:
        config, dtype, size = self.config, self.dtype, self.config.head_size
        heads: dict[str, Any] = {"q_heads": config.q_heads, "kv_heads": config.kv_heads, "head_size": size}
        paging: dict[str, Any] = {
            "page_size": attention_numerics(arch, ELEMENT_BYTES[dtype], size, size, cached=True).key_tile,
            "layout": "ragged" if queries > 1 else "bshd",
            **{"batch": sequences, "queries": queries, "keys": keys},
        }
        yield "rope and cache", Rope(dtype=dtype, tokens=rows, rotary_size=config.rope.rotary_size, cache=True, **heads)
        yield "attention", Attention(dtype=dtype, window=window or 0, **paging, **heads)
        if config.gated_attention:
            yield "attention's gate", Gate(dtype=dtype, tokens=rows, groups=config.q_heads, width=size)

    def _projections(
        self, arch: Arch, parts: Sequence[str], widths: Sequence[int], formats: Sequence[str], rows: int
    ) -> Iterator[tuple[str, Call]]:
        """A layer's first products, joined as `side_by_side` and `by_launch` do. A launch goes by its first format."""
        config, runs = self.config, list[tuple[str, int, str]]()
        for name, columns, format in zip(parts, widths, formats, strict=True):
            if runs and runs[-1][2] == format:
                names, before, _ = runs[-1]
                if format == DENSE or keeps_segments((before, columns), config.hidden):
                    runs[-1] = names + name, before + columns, format
                    continue
            runs.append((name, columns, format))
        while runs:
            name, columns, format = runs.pop(0)
            if runs and DENSE not in (format, runs[0][2]) and ELEMENT_BYTES[self.dtype] == 2:
                cheap = is_cheap(format), is_cheap(runs[0][2])
                if goes_abreast(arch, rows, config.hidden, (columns, runs[0][1]), cheap):
                    name, columns = name + runs[0][0], columns + runs.pop(0)[1]
            yield name, Linear(dtype=self.dtype, rows=rows, columns=columns, depth=config.hidden, format=format)

    def _mlp(self, layer: Formats, rows: int) -> Iterator[tuple[str, Call]]:
        dtype, hidden, mixture = self.dtype, self.config.hidden, self.config.mixture
        if mixture is None or "router" not in layer:
            yield from self._dense_mlp("", [layer[name][0] for name in _MLP], self.config.intermediate, rows)
            return
        keys = {"format": "gate", "up_format": "up", "down_format": "down", "router_format": "router"}
        described: dict[str, Any] = {key: layer[name][0] for key, name in keys.items()}
        described |= {"experts": mixture.experts, "top_k": mixture.top_k, "intermediate": mixture.intermediate}
        yield "experts", Moe(dtype=dtype, tokens=rows, hidden=hidden, **described)
        if mixture.shared:
            yield from self._dense_mlp("shared ", [layer[f"shared_{name}"][0] for name in _MLP], mixture.shared, rows)
            router = layer["shared_router"][0]
            yield "shared router", Linear(dtype=dtype, rows=rows, columns=1, depth=hidden, format=router)
            yield "shared expert's gate", Gate(dtype=dtype, tokens=rows, width=hidden, shared=True)

    def _dense_mlp(self, kind: str, formats: Sequence[str], wide: int, rows: int) -> Iterator[tuple[str, Call]]:
        (gate, up, down), hidden, product = formats, self.config.hidden, partial(Linear, dtype=self.dtype, rows=rows)
        yield f"{kind}gate and up", product(columns=wide, depth=hidden, paired=True, format=gate, up_format=up)
        yield f"{kind}down", product(columns=hidden, depth=wide, format=down)


def read_model(model: str, dtype: str = "", progress: Progress = silent) -> Model:
    """A plain model needs only its config.json. A quantised one needs its tensors' headers, and torch to read them."""
    config, (outer, *layers) = _random(model) if model.startswith("random:") else _checkpoint(model, progress)
    return Model(config, dtype or ("float16" if config.stored_dtype == "float16" else "bfloat16"), outer, layers)


def _checkpoint(model: str, progress: Progress) -> tuple[ModelConfig, list[Formats]]:
    folder, gguf = locate(model, progress)
    if gguf is None and (found := folder.find("config.json")) and not (config := describe(read_json(found))).packed:
        return config, _formats(config, lambda field, part: DENSE)
    from truetile.models.weights import as_stored

    checkpoint = open_located(folder, gguf)
    config, tensors = describe(checkpoint.config()), checkpoint.tensors()

    def stored(field: str, part: Part) -> str:
        packing: Any = tensors.find(part.name, part.shape).packing
        if packing is None:
            return DENSE
        return packing.type_name.lower() if gguf else f"affine{packing.bits}_g{packing.group_size}"

    config = as_stored(config, tensors)
    return config, _formats(config, stored, tensors.__contains__)


def _random(model: str) -> tuple[ModelConfig, list[Formats]]:
    from truetile.models.shapes import packed_type
    from truetile.tools.named_models import random_shape

    config, quantisation = random_shape(model)

    def drawn(field: str, part: Part) -> str:
        if quantisation is None or field.endswith("router"):
            return DENSE
        return packed_type(config, quantisation, part.name).lower().replace("mlx", "affine")

    return config, _formats(config, drawn)


def _formats(
    config: ModelConfig, of: Callable[[str, Part], str], present: Present = lambda name: True
) -> list[Formats]:
    groups = all_fields(config, present)
    return [{field: [of(field, part) for part in parts] for field, parts in each.items()} for each in groups]
