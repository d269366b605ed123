"""One attention layer of a vLLM model: its cache write, and its attention."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from truetile.errors import UnsupportedError
from truetile.integrations.vllm.step import Step
from truetile.ops.attention.api import paged_attention, ragged_attention
from truetile.ops.attention.call import WORKSPACE_BYTES
from truetile.ops.rope.api import write_cache
from truetile.runtime.checks import FP8

CACHE_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


class LayerAttention(AttentionImpl):
    """Head counts are this rank's."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        chunk_lookback: int = -1,
        **others: Any,
    ) -> None:
        refused = [*others, *["chunk_lookback"] * (chunk_lookback > -1)]
        refused += [f"kv_cache_dtype {kv_cache_dtype}"] * (kv_cache_dtype not in CACHE_DTYPES)
        if refused:
            raise UnsupportedError(f"{refused[0]} is not supported: use --attention-backend TRITON_ATTN")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = float(scale), kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.sinks, self._window, self._soft_cap = sinks, sliding_window, logits_soft_cap or None
        self._cached = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._fp8 = CACHE_DTYPES[kv_cache_dtype] in FP8

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if self._cached and kv_cache.numel():  # there is no cache yet while vLLM measures its memory
            tokens = min(len(key), len(slot_mapping))  # either may be padded for a graph
            scales = (layer._k_scale_float, layer._v_scale_float) if self._fp8 else (None, None)
            write_cache(key[:tokens], value[:tokens], *self._halves(kv_cache), slot_mapping[:tokens], *scales)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError("a quantised output is not supported: turn vLLM's attention fusion off")
        if (step := attn_metadata) is None:
            # vLLM is measuring its peak, and will give the cache whatever is left.
            query.new_empty(WORKSPACE_BYTES * self._cached, dtype=torch.uint8)
            return output.zero_()
        if self.alibi_slopes is not None:
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        tokens, starts = step.num_actual_tokens, step.query_start_loc
        options: dict[str, Any] = {
            "window": self._window,
            "scale": self.scale,
            "soft_cap": self._soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "max_queries": step.max_query_len,
            "work": step.work_for(self),
            "out": output[:tokens],
        }
        if not self._cached:
            ragged_attention(query[:tokens], key[:tokens], value[:tokens], starts, starts, **options)
            return output
        if self._fp8:
            options |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        pages = *self._halves(kv_cache), step.block_table
        paged_attention(query[:tokens], *pages, step.seq_lens, starts, causal=step.causal, **options)
        return output

    def _halves(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM keeps a token's key and value side by side, in (pages, kv_heads, page_size, 2 * head_size)."""
        if (stored := CACHE_DTYPES[self.kv_cache_dtype]) in FP8:
            kv_cache = kv_cache.view(stored)
        keys, values = kv_cache.transpose(1, 2).split(self.head_size, 3)
        return keys, values
