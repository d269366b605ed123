"""The decoder that every family runs. Prefill, decode and mixed batches all take this one path."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from truetile.formats.weight import Weight
from truetile.models.config import ModelConfig
from truetile.models.weights import Layer, Weights
from truetile.ops.attention.api import WorkLists, paged_attention
from truetile.ops.embed.api import embed
from truetile.ops.linear.api import gate_up, linear
from truetile.ops.moe.api import moe
from truetile.ops.norm.api import add_rms_norm, rms_norm
from truetile.ops.rope.api import rope_and_cache

# One layer's keys and values, each [pages, page_size, kv_heads, head_size].
LayerCache = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Batch:
    """A step's tokens, one sequence after another. Every tensor is int32."""

    token_ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    slots: torch.Tensor  # [tokens]: where each key and value goes in the cache, or -1 for nowhere
    page_table: torch.Tensor  # [sequences, width]
    key_lengths: torch.Tensor  # [sequences], this step's tokens included
    query_starts: torch.Tensor | None  # [sequences + 1], or None for one token each
    max_queries: int
    logit_rows: torch.Tensor | None  # the tokens whose logits are wanted, or None for all


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    weights: Weights
    angles: torch.Tensor  # RoPE's table, with a row for each position

    def logits(self, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Add the batch's keys and values to the caches, and return float32 logits."""
        config, weights, eps = self.config, self.weights, self.config.eps
        tokens, heads = len(batch.token_ids), (config.q_heads, config.kv_heads, config.kv_heads)
        work, multipliers = WorkLists(), config.multipliers

        residual, update = _times(embed(batch.token_ids, weights.embedding), multipliers.embedding), None
        for layer, window, (keys, values) in zip(weights.layers, config.windows, caches, strict=True):
            if update is None:
                x = rms_norm(residual, layer.attention_norm, eps)
            else:
                x, residual = add_rms_norm(update, residual, layer.attention_norm, eps)
            q, k, v = linear(x, layer.qkv, layer.qkv_bias).view(tokens, -1, config.head_size).split_with_sizes(heads, 1)
            q = rope_and_cache(
                q, k, v, batch.positions, config.rope, keys, values, batch.slots,
                table=self.angles, q_norm=layer.q_norm, k_norm=layer.k_norm, eps=eps,
            )  # fmt: skip
            attended = paged_attention(
                q, keys, values, batch.page_table, batch.key_lengths, batch.query_starts,
                window=window, scale=multipliers.attention, max_queries=batch.max_queries, work=work,
                out=torch.empty_like(q),
            )  # fmt: skip
            if layer is weights.layers[-1] and batch.logit_rows is not None:  # nothing needs the other rows any more
                attended, residual = (rows.index_select(0, batch.logit_rows) for rows in (attended, residual))
            update = _times(linear(attended.flatten(1), layer.output, layer.output_bias), multipliers.residual)

            x, residual = add_rms_norm(update, residual, layer.mlp_norm, eps)
            update = _times(self._mlp(x, layer), multipliers.residual)

        assert update is not None  # a config has at least one layer
        x, _ = add_rms_norm(update, residual, weights.final_norm, eps)
        return _times(linear(x, weights.head, out_dtype=torch.float32), multipliers.logits)

    def _mlp(self, x: torch.Tensor, layer: Layer) -> torch.Tensor:
        if layer.router is None or (mixture := self.config.mixture) is None:
            return linear(gate_up(x, layer.gate, layer.up), layer.down)
        matrices = (layer.router, layer.gate, layer.up, layer.down)
        return moe(x, *matrices, top_k=mixture.top_k, renormalize=mixture.renormalize)

    def abridged(self) -> "Decoder":
        """The same kernels in fewer launches: each layer with a new window or format, and the last."""
        first_with: dict[Hashable, int] = {}
        for index, (layer, window) in enumerate(zip(self.weights.layers, self.config.windows, strict=True)):
            attention = (tuple(map(_kind, layer.qkv)), _kind(layer.output), window)
            for block in (attention, tuple(map(_kind, (layer.router, layer.gate, layer.up, layer.down)))):
                first_with.setdefault(block, index)
        kept = sorted({*first_with.values(), self.config.layers - 1})
        config = replace(self.config, windows=tuple(self.config.windows[index] for index in kept))
        weights = replace(self.weights, layers=tuple(self.weights.layers[index] for index in kept))
        return Decoder(config, weights, self.angles)


def _times(values: torch.Tensor, multiplier: float) -> torch.Tensor:
    return values if multiplier == 1 else values.mul_(multiplier)


def _kind(matrix: torch.Tensor | Weight | None) -> Hashable:
    """What a kernel that reads this matrix is compiled for."""
    if not isinstance(matrix, Weight):
        return None if matrix is None else matrix.shape
    return matrix.shape, matrix.decoder, tuple(getattr(part, "dtype", part) for part in matrix.stored)
