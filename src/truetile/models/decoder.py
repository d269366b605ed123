"""The decoder that every family runs. Prefill, decode and mixed batches all take this one path."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from truetile.formats.weight import Weight
from truetile.models.config import ModelConfig
from truetile.models.weights import Layer, Weights
from truetile.ops.attention.api import WorkLists, paged_attention
from truetile.ops.delta_net.api import DeltaWeights, delta_net
from truetile.ops.embed.api import embed
from truetile.ops.gate.api import sigmoid_gate
from truetile.ops.linear.api import gate_up, linear
from truetile.ops.moe.api import moe
from truetile.ops.norm.api import add_rms_norm, rms_norm
from truetile.ops.rope.api import rope_and_cache

# One layer's keys and values, each [pages, page_size, kv_heads, head_size]. A recurrent layer has instead its
# history, [slots, width - 1, channels], and its float32 state, [slots, value_heads, key_size, value_size].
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
    state_reads: torch.Tensor | None = None  # [sequences]: the slot that each starts from, or -1 for zeros
    state_writes: torch.Tensor | None = None  # [tokens]: the slot that gets the state after each, or -1 for none
    state_starts: torch.Tensor | None = None  # the recurrent layers' sequences, if they are not attention's


@dataclass(frozen=True)
class Decoder:
    config: ModelConfig
    weights: Weights
    angles: torch.Tensor  # RoPE's table, with a row for each position

    def logits(self, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Add the batch to the caches, and return float32 logits."""
        return self.project(self.hidden(batch, caches))

    def hidden(self, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        """Add the batch to the caches, and return the hidden states of its `logit_rows`, after the final norm."""
        config, weights = self.config, self.weights
        embedded = _times(embed(batch.token_ids, weights.embedding), config.multipliers.embedding)
        layers = list(zip(weights.layers, config.windows, caches, strict=True))
        return self._run(embedded, layers, weights.final_norm, batch)

    def project(self, hidden: torch.Tensor) -> torch.Tensor:
        return _times(linear(hidden, self.weights.head, out_dtype=torch.float32), self.config.multipliers.logits)

    def predict(self, batch: Batch, hidden: torch.Tensor, cache: LayerCache) -> torch.Tensor:
        """Run the prediction head, whose one attention layer has a cache of its own.

        A row holds the hidden state at its position and the id of the next token. Its result stands in for the hidden
        state of that next token, in `project` or in another call of this.
        """
        predictor, eps = self.weights.predictor, self.config.eps
        assert predictor is not None  # the config is one of `with_predictor`
        pair = hidden.new_empty(len(hidden), 2, self.config.hidden)
        rms_norm(embed(batch.token_ids, self.weights.embedding), predictor.embedding_norm, eps, out=pair[:, 0])
        rms_norm(hidden, predictor.hidden_norm, eps, out=pair[:, 1])
        joined = linear(pair.flatten(1), predictor.joining)
        return self._run(joined, [(predictor.layer, None, cache)], predictor.final_norm, batch)

    def _run(
        self,
        residual: torch.Tensor,
        layers: Sequence[tuple[Layer, int | None, LayerCache]],
        final_norm: torch.Tensor,
        batch: Batch,
    ) -> torch.Tensor:
        """The normalised hidden states after these layers, each with its window and its cache."""
        work, eps, multipliers, update = WorkLists(), self.config.eps, self.config.multipliers, None
        for layer, window, cache in layers:
            if update is None:
                x = rms_norm(residual, layer.attention_norm, eps)
            else:
                x, residual = add_rms_norm(update, residual, layer.attention_norm, eps)
            projected = linear(x, layer.qkv, layer.qkv_bias)
            if layer.convolution is None:
                mixed = self._attention(projected, layer, cache, batch, window, work)
            else:
                mixed = self._delta_net(projected, layer, cache, batch)
            if layer is layers[-1][0] and batch.logit_rows is not None:  # nothing needs the other rows any more
                mixed, residual = (each.index_select(0, batch.logit_rows) for each in (mixed, residual))
            update = _times(linear(mixed.flatten(1), layer.output, layer.output_bias), multipliers.residual)

            x, residual = add_rms_norm(update, residual, layer.mlp_norm, eps)
            update = _times(self._mlp(x, layer), multipliers.residual)

        assert update is not None  # a config has at least one layer
        return add_rms_norm(update, residual, final_norm, eps)[0]

    def _attention(
        self,
        projected: torch.Tensor,
        layer: Layer,
        cache: LayerCache,
        batch: Batch,
        window: int | None,
        work: WorkLists,
    ) -> torch.Tensor:
        config, (keys, values), gate = self.config, cache, None
        heads = [width // config.head_size for width in config.projections]
        q, k, v = projected.view(len(projected), -1, config.head_size).split_with_sizes(heads, 1)
        if config.gated_attention:
            q, gate = q[:, ::2], q[:, 1::2]
        q = rope_and_cache(
            q, k, v, batch.positions, config.rope, keys, values, batch.slots,
            table=self.angles, q_norm=layer.q_norm, k_norm=layer.k_norm, eps=config.eps,
        )  # fmt: skip
        attended = paged_attention(
            q, keys, values, batch.page_table, batch.key_lengths, batch.query_starts,
            window=window, scale=config.multipliers.attention, max_queries=batch.max_queries, work=work,
            out=torch.empty_like(q),
        )  # fmt: skip
        return attended if gate is None else sigmoid_gate(attended, gate)

    def _delta_net(self, projected: torch.Tensor, layer: Layer, cache: LayerCache, batch: Batch) -> torch.Tensor:
        sizes = self.config.recurrence
        assert sizes is not None and batch.state_reads is not None and batch.state_writes is not None
        qkv, gate, strength, step = projected.split_with_sizes(sizes.projections, 1)
        weights = DeltaWeights._make((layer.convolution, layer.decay, layer.step_bias, layer.delta_norm))
        starts = batch.query_starts if batch.state_starts is None else batch.state_starts
        return delta_net(
            qkv, gate.unflatten(1, (sizes.value_heads, -1)), step, strength, weights, *cache,
            batch.state_reads, batch.state_writes, starts,
            eps=self.config.eps, tiled_heads=sizes.tiled_heads,
        )  # fmt: skip

    def _mlp(self, x: torch.Tensor, layer: Layer) -> torch.Tensor:
        if layer.router is None or (mixture := self.config.mixture) is None:
            return linear(gate_up(x, layer.gate, layer.up), layer.down)
        matrices = (layer.router, layer.gate, layer.up, layer.down)
        routed = moe(x, *matrices, top_k=mixture.top_k, renormalize=mixture.renormalize)
        if layer.shared_router is None:
            return routed
        assert layer.shared_gate is not None and layer.shared_up is not None and layer.shared_down is not None
        shared = linear(gate_up(x, layer.shared_gate, layer.shared_up), layer.shared_down)
        return sigmoid_gate(shared[:, None], linear(x, layer.shared_router)[:, None], routed[:, None])[:, 0]

    def abridged(self) -> "Decoder":
        """The same kernels in fewer launches: each layer with a new window or format, and the last."""
        first_with: dict[Hashable, int] = {}
        for index, (layer, window) in enumerate(zip(self.weights.layers, self.config.windows, strict=True)):
            attention = (tuple(map(_kind, layer.qkv)), _kind(layer.output), window, layer.convolution is None)
            mlp = tuple(map(_kind, (layer.router, layer.gate, layer.up, layer.down)))
            shared = tuple(map(_kind, (layer.shared_router, layer.shared_gate, layer.shared_up, layer.shared_down)))
            for block in (attention, mlp, ("shared", shared)):
                first_with.setdefault(block, index)
        kept = sorted({*first_with.values(), self.config.layers - 1})
        config = replace(self.config, windows=tuple(self.config.windows[index] for index in kept))
        if (sizes := config.recurrence) is not None:
            recurrent = frozenset(place for place, index in enumerate(kept) if index in sizes.layers)
            config = replace(config, recurrence=replace(sizes, layers=recurrent))
        weights = replace(self.weights, layers=tuple(self.weights.layers[index] for index in kept))
        return Decoder(config, weights, self.angles)


def _times(values: torch.Tensor, multiplier: float) -> torch.Tensor:
    return values if multiplier == 1 else values.mul_(multiplier)


def _kind(matrix: torch.Tensor | Weight | None) -> Hashable:
    """What a kernel that reads this matrix is compiled for."""
    if not isinstance(matrix, Weight):
        return None if matrix is None else matrix.shape
    return matrix.shape, matrix.decoder, tuple(getattr(part, "dtype", part) for part in matrix.stored)
