"""GGUF's tensor types, one to a file."""

from numbers import Integral

import torch

from truetile.errors import InputError, UnsupportedError
from truetile.formats.dense import Dense
from truetile.formats.gguf import iq4_nl, iq4_xs, mxfp4, q2_k, q3_k, q4_0, q4_1, q4_k, q5_0, q5_1, q5_k, q6_k, q8_0
from truetile.formats.gguf.blocks import Plain, Quantised
from truetile.formats.packed import Packed, check_activation_type, row_slices
from truetile.formats.weight import Weight
from truetile.runtime.checks import expect

__all__ = ["TYPES", "from_gguf"]

_MODULES = (q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4)
TYPES: dict[str, Plain | Quantised] = {
    "F32": Plain(torch.float32),
    "F16": Plain(torch.float16),
    "BF16": Plain(torch.bfloat16),
    **{module.TYPE.format.name: module.TYPE for module in _MODULES},
}


def from_gguf(type_name: str, blocks: torch.Tensor, depth: int, dtype: torch.dtype) -> Weight:
    """Repack a tensor's bytes, uint8 [rows, bytes a row], on the device where they lie, for activations of `dtype`.

    The result shares no memory with `blocks`.
    """
    if not isinstance(type_name, str) or type_name not in TYPES:
        raise UnsupportedError(f"GGUF type {type_name!r} is not supported: use {', '.join(TYPES)}")
    kind = TYPES[type_name]
    if not isinstance(depth, Integral) or depth < 0 or depth % kind.block:
        raise InputError(f"depth must be a whole number of {type_name} blocks of {kind.block}, and is {depth!r}")
    depth = int(depth)
    expect("blocks", blocks, ("rows", depth // kind.block * kind.block_bytes), torch.uint8)
    check_activation_type(dtype)
    if isinstance(kind, Plain):
        matrix = torch.empty(len(blocks), depth, dtype=dtype, device=blocks.device)
        for part in row_slices(len(blocks), depth, blocks.device):
            matrix[part] = blocks[part].flatten().clone().view(kind.dtype).view(-1, depth)  # the clone is aligned
        return Dense(matrix)

    def split(part: slice) -> list[torch.Tensor]:
        rows = blocks[part]
        parts = rows.reshape(-1, kind.block_bytes).split(list(kind.parts), 1)
        return [entries.reshape(len(rows), -1) for entries in kind.split(*parts)]

    return Packed(kind.format, (len(blocks), depth), dtype, blocks.device).fill(split)
