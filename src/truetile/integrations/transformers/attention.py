"""The attention function that a transformers model calls."""

from typing import Any

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.integrations.transformers.masks import Spans, as_bias
from truetile.ops.attention.api import attention, paged_attention, ragged_attention
from truetile.runtime.repeats import repeated

# Models pass on every keyword that they were given. These tensors serve other layers or the loss.
_FOR_OTHERS = frozenset(
    "position_ids cache_position seq_idx token_type_ids mm_token_type_ids labels shift_labels num_items_in_batch "
    "logits_to_keep encoder_hidden_states encoder_attention_mask input_ids image_grid_thw video_grid_thw".split()
)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Spans | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    max_length_q: int | torch.Tensor | None = None,
    max_length_k: int | torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Inputs are (batch, heads, tokens, size), and the result is (batch, tokens, heads, size).

    As in eager attention, a mask says everything. `is_causal` and `sliding_window` count only without one.
    """
    _refuse_unsupported(dropout, others)
    if torch.is_autocast_enabled(kind := query.device.type):  # RoPE leaves q and k in float32 there, and v narrower
        query, key, value = (tensor.to(torch.get_autocast_dtype(kind)) for tensor in (query, key, value))
    sizes = query.shape[2], key.shape[2]
    options: dict[str, Any] = {"scale": scaling, "soft_cap": softcap, "sinks": s_aux}
    mask = attention_mask
    if mask is None:
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        if causal and 1 < sizes[0] != sizes[1] and cu_seq_lens_q is None:
            raise UnsupportedError("this model gives no mask to align its queries with its keys: use 'sdpa' or 'eager'")
        mask = Spans(None, causal, sliding_window)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        _expect_only_packing(mask, cu_seq_lens_q, cu_seq_lens_k)
        assert isinstance(mask, Spans)
        longest = None if isinstance(max_length_q, torch.Tensor) else max_length_q
        return _ragged(*_by_token(query, key, value), mask, cu_seq_lens_q, cu_seq_lens_k, longest, options), None
    if not isinstance(mask, Spans):
        return attention(*_by_token(query, key, value), bias=_bias(mask, query), **options), None
    if mask.sizes is not None and mask.sizes != sizes:
        raise UnsupportedError(
            f"the model made a mask for (queries, keys) = {mask.sizes} and attends over {sizes}: use 'sdpa' or 'eager'"
        )
    if (starts := mask.packed_starts) is not None:
        return _ragged(*_by_token(query, key, value), mask, starts, starts, mask.longest, options), None
    options |= {"causal": mask.causal, "window": mask.window}
    if mask.rows is None:
        facts = scaling, softcap, mask.causal, mask.window
        return repeated(_dense, (query, key, value, options), (query, key, value, s_aux), facts), None
    q, k, v = _by_token(query, key, value)
    rows, starts, lengths = (_beside(q, tensor) for tensor in (mask.rows, mask.key_starts, mask.key_lengths))
    return paged_attention(q, k, v, rows, lengths, key_starts=starts, work=mask.work, **options), None


def _by_token(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _dense(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """A repeat skips the transposes too."""
    return attention(*_by_token(query, key, value), **options)


def _refuse_unsupported(dropout: float, others: dict[str, Any]) -> None:
    if dropout:
        raise UnsupportedError(f"attention dropout is {dropout} and truetile is for inference: call model.eval()")
    if others.get("output_attentions"):
        raise UnsupportedError("truetile never holds the attention weights: use 'eager' for output_attentions")
    for name, given in others.items():
        if isinstance(given, torch.Tensor) and name not in _FOR_OTHERS:
            raise UnsupportedError(f"truetile's attention does not take {name}: use 'sdpa' or 'eager' for this model")


def _expect_only_packing(mask: Any, *starts: torch.Tensor | None) -> None:
    if any(each is None for each in starts):
        raise InputError("cu_seq_lens_q and cu_seq_lens_k go together: pass both")
    if not isinstance(mask, Spans) or mask.rows is not None:
        raise UnsupportedError("cu_seq_lens cannot be joined with padding, cached tokens or a custom mask: pass one")


def _ragged(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Spans,
    query_starts: Any,
    key_starts: Any,
    longest: int | None,
    options: dict[str, Any],
) -> torch.Tensor:
    inputs = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), _beside(q, query_starts), _beside(q, key_starts)
    out = ragged_attention(
        *inputs, causal=mask.causal, window=mask.window, max_queries=longest, work=mask.work, **options
    )
    return out.unflatten(0, q.shape[:2])


def _bias(mask: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.ndim != 4:
        raise InputError("a prepared attention mask must be a tensor of (batch, 1 or heads, queries, keys): pass one")
    return as_bias(mask, q.dtype) if mask.dtype is torch.bool else mask


def _beside(q: torch.Tensor, tensor: Any) -> Any:
    """A model may lie on several devices, and its mask is made on the first."""
    return tensor if tensor is None or tensor.device == q.device else tensor.to(q.device)
