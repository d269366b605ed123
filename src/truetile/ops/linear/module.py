"""A quantised linear layer for any PyTorch model."""

from typing import Any, Self

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.formats.gguf import from_gguf
from truetile.formats.labels import put_together, read_label
from truetile.formats.packed import Packed, forget_decoded, row_slices
from truetile.ops.linear.api import linear
from truetile.runtime.checks import FLOATS, expect
from truetile.runtime.tracing import is_tracing

_ROUNDED_FORMATS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")  # those that the gguf package can write


class QuantisedLinear(torch.nn.Module):
    """`truetile.linear` on a packed weight, in place of a `torch.nn.Linear`. It computes in the type of its input."""

    words: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weight: Packed, bias: torch.Tensor | None = None) -> None:
        """`weight` is a quantised matrix from `from_gguf` or `from_mlx`, whose memory the layer shares."""
        super().__init__()
        if not isinstance(weight, Packed):
            raise InputError(
                f"weight must be a quantised matrix, and is a {type(weight).__name__}: use QuantisedLinear.from_linear"
            )
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            bias = bias.detach() if isinstance(bias, torch.Tensor) else bias
            expect("bias", bias, (self.out_features,), FLOATS, weight.device)
        self.label = weight.label
        self.register_buffer("words", weight.words)
        self.register_buffer("bias", bias)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, format: str = "Q8_0") -> Self:
        """Round a layer's weight to a GGUF format as llama.cpp does, with no calibration. The layer is not changed."""
        import gguf

        if not isinstance(layer, torch.nn.Linear):
            raise InputError(f"layer must be a torch.nn.Linear, and is a {type(layer).__name__}")
        if format not in _ROUNDED_FORMATS:
            raise UnsupportedError(f"a layer cannot be rounded to {format!r}: use {', '.join(_ROUNDED_FORMATS)}")
        weight, kind, cpu = layer.weight.detach(), gguf.GGMLQuantizationType[format], torch.device("cpu")
        (rows, depth), (block, block_bytes) = weight.shape, gguf.GGML_QUANT_SIZES[kind]
        if depth % block:
            raise InputError(f"{format} needs in_features in multiples of {block}, not {depth}: leave this layer dense")
        if weight.is_meta or not weight.isfinite().all():
            raise InputError("the layer's weight is not loaded or not finite: load its values before rounding it")
        blocks = torch.empty(rows, depth // block * block_bytes, dtype=torch.uint8, device=cpu)
        for part in row_slices(rows, depth, cpu):
            blocks[part] = torch.from_numpy(gguf.quantize(weight[part].to(cpu, torch.float32).numpy(), kind))
        packed = from_gguf(format, blocks.to(weight.device), depth, weight.dtype)
        assert isinstance(packed, Packed)
        return cls(packed, None if layer.bias is None else layer.bias.detach().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        expect("x", x, None, FLOATS)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if is_tracing():
            from truetile.ops.linear import custom

            return custom.labelled_linear(x, self.words, self.label, x.dtype, bias, None, None)
        return linear(x, put_together(self.words, self.label, x.dtype), bias)

    def get_extra_state(self) -> torch.Tensor:
        """The label, as bytes, since safetensors holds only tensors."""
        return torch.tensor(list(self.label.encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        self.label = _label_in(state)
        forget_decoded(self.words)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Two formats may have words of one shape, so the label is compared before any word is copied."""
        label = state.get(f"{prefix}_extra_state")
        if label is None and f"{prefix}words" in state:
            raise InputError(f"the state has {prefix}words without {prefix}_extra_state, its format: pass both")
        if label is not None and read_label(_label_in(label))[:2] != read_label(self.label)[:2]:
            raise InputError(
                f"{prefix}words was saved as ({_label_in(label)}) and the layer is ({self.label}): build it as saved"
            )
        own, has_words = self.label, f"{prefix}words" in state
        if label is not None and has_words and read_label(own)[2] > read_label(_label_in(label))[2]:
            self.words = self.words.clone()  # whoever shares them would keep a label that the new words do not earn
        super()._load_from_state_dict(state, prefix, *others)
        if not has_words:  # a label speaks only for the words that it was saved with
            self.label = own

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={read_label(self.label)[0].name}"


def _label_in(state: torch.Tensor) -> str:
    return bytes(state.tolist()).decode(errors="replace")
