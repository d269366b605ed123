"""Turns the mask that a model asks for into lengths and a window where that is exact, and otherwise into a bias."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import masking_utils

from truetile.errors import UnsupportedError
from truetile.ops.attention.call import Causal, WorkLists
from truetile.runtime.tracing import is_tracing

_NOT_A_TENSOR = "this model computes with its attention mask, which truetile keeps as lengths: use 'sdpa' or 'eager'"


class _NoSuchAttribute(UnsupportedError, AttributeError):
    """An AttributeError too, for `hasattr`."""


@dataclass(eq=False)
class Spans:
    """Which keys each row of a batch has, and how its queries see them. All layers of a step share it.

    It is no tensor, so that a model which would compute with its mask fails, and does not go wrong unseen.
    """

    sizes: tuple[int, int] | None  # the queries and keys that it was made for, unless any will do
    causal: Causal
    window: int | None = None
    rows: torch.Tensor | None = None  # 0, 1, 2...: each row of the cache is one page
    key_starts: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    packed_starts: torch.Tensor | None = None  # of the sequences in the flattened batch, and then their end
    longest: int | None = None  # of those
    work: WorkLists = field(default_factory=lambda: WorkLists())  # Dynamo takes no class as a factory

    ndim = 4  # which tells transformers that this is no padding mask

    def contiguous(self) -> "Spans":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(_NOT_A_TENSOR)

    def __getitem__(self, index: Any) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)

    __add__ = __radd__ = __and__ = __rand__ = __or__ = __ror__ = __mul__ = __rmul__ = __rsub__ = __getitem__


class _Pattern(NamedTuple):
    causal: bool = False
    window: int | None = None  # a query sees keys less than this far away
    sequence_ids: torch.Tensor | None = None  # [batch, tokens], rising along each row


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | Spans | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **others: Any,
) -> Spans | torch.Tensor:
    """What `AttentionMaskInterface` calls, once a step for each kind of layer."""
    if isinstance(attention_mask, Spans):  # `generate` made it ahead of the model, as it does for a static cache
        return attention_mask
    device, spans = torch.device(device), None
    can_read = not is_tracing() and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    if (pattern := _pattern_of(mask_function)) is not None:
        sizes = q_length, kv_length
        # A static cache counts its tokens in a tensor, and adds to that in place before the first layer attends.
        end = q_offset - kv_offset + q_length
        if pattern.sequence_ids is not None:
            spans = _packed(pattern, pattern.sequence_ids) if can_read and attention_mask is None else None
        elif attention_mask is None:
            spans = _unpadded(pattern, batch_size, sizes, end, device)
        elif can_read:
            real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
            spans = _padded(pattern, real[:, kv_offset : kv_offset + kv_length].expand(batch_size, -1), sizes, end)
    if spans is not None:
        return spans
    seen = masking_utils.sdpa_mask(
        *(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask),
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=device,
    )
    return as_bias(seen, dtype)


def as_bias(seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros(seen.shape, dtype=dtype, device=seen.device).masked_fill_(~seen, -math.inf)


def _unpadded(
    pattern: _Pattern, batch: int, sizes: tuple[int, int], end: int | torch.Tensor, device: torch.device
) -> Spans | None:
    """`end` is the index of the key after the last query's own. A static cache has more keys than that."""
    (queries, keys), (causal, window, _) = sizes, pattern
    if not causal and window is None:
        return Spans(None, False)
    if isinstance(end, torch.Tensor):
        if not causal:
            return None
        lengths = end.repeat(batch)
    elif end > keys or (end < keys and not causal):
        return None
    elif queries == keys:
        return Spans(sizes, causal, window) if end == keys else None
    else:
        lengths = torch.full((batch,), end, device=device)
    return Spans(sizes, causal, window, torch.arange(batch, device=device), key_lengths=lengths)


def _padded(pattern: _Pattern, real: torch.Tensor, sizes: tuple[int, int], end: int | torch.Tensor) -> Spans | None:
    """`real` is [batch, keys]. This waits for the device once, to learn where the padding lies."""
    (queries, keys), (causal, window, _) = sizes, pattern
    if real.numel() == 0:
        return None
    places = torch.arange(keys, device=real.device)
    real = real.bool() & (places < end) if causal else real.bool()
    starts, lengths = real.int().argmax(1), real.sum(1)
    ends = starts + lengths
    facts = (
        real == (places >= starts[:, None]) & (places < ends[:, None]),
        lengths == keys,
        starts == 0,
        (ends == end) | (lengths == 0),
        places[:1] + queries == end,
    )
    unbroken, whole, from_first, to_last, no_past = torch.stack([fact.all() for fact in facts]).tolist()
    if whole and (spans := _unpadded(pattern, len(real), sizes, end, real.device)) is not None:
        return spans
    if not unbroken:
        return None
    rows = torch.arange(len(real), device=real.device)
    if to_last or (not causal and window is None):
        return Spans(sizes, causal, window, rows, None if from_first else starts, lengths)
    if causal and from_first and no_past:
        return Spans(sizes, "top_left", window, rows, None, lengths)
    return None


def _packed(pattern: _Pattern, sequence_ids: torch.Tensor) -> Spans:
    tokens = sequence_ids.shape[1]
    firsts = torch.diff(sequence_ids, prepend=sequence_ids[:, :1] - 1).flatten().nonzero()[:, 0]
    starts = torch.nn.functional.pad(firsts, (0, 1), value=sequence_ids.numel())
    longest = int(starts.diff().max())
    return Spans((tokens, tokens), pattern.causal, pattern.window, packed_starts=starts, longest=longest)


def _pattern_of(function: Callable[..., Any]) -> _Pattern | None:
    """What a mask function means, if transformers built it from parts that we know. Its arguments do not say."""
    if function is masking_utils.causal_mask_function:
        return _Pattern(causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return _Pattern()
    if is_tracing():  # Dynamo cannot look into a closure
        return None
    maker, held = _opened(function)
    if maker == "sliding_window_bidirectional_overlay":
        return _Pattern(window=held["sliding_window"] + 1)
    if maker != "and_masks" or len(held["mask_functions"]) != 2:
        return None
    first, second = held["mask_functions"]
    (first_maker, first_held), (second_maker, second_held) = _opened(first), _opened(second)
    if first_maker == "sliding_window_overlay" and second is masking_utils.causal_mask_function:
        return _Pattern(True, first_held["sliding_window"])
    if first_maker == "sliding_window_bidirectional_overlay" and second is masking_utils.bidirectional_mask_function:
        return _pattern_of(first)
    if second_maker == "packed_sequence_mask_function":
        # Positions rise by one within a packed sequence, so measuring by them changes no distance.
        within = _pattern_of(first_held["mask_function"] if first_maker.startswith("remap_positions") else first)
        if within is not None and within.sequence_ids is None:
            return within._replace(sequence_ids=second_held["packed_sequence_mask"])
    return None


def _opened(function: Any) -> tuple[str, dict[str, Any]]:
    """The name of the function in `masking_utils` that made this closure, and what the closure holds."""
    if getattr(function, "__module__", None) != masking_utils.__name__ or not getattr(function, "__closure__", None):
        return "", {}
    values = (cell.cell_contents for cell in function.__closure__)
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))
