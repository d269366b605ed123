"""Everything that orders a sum or places a rounding, and so fixes the bits.

It depends on the chip's family, the element size, the head size and a weight's shape and format alone: never on the
batch, a length or a plan.
Any change that moves a bit, here or in a kernel, raises `VERSION`.

What needs no record:
- A dense matmul is one fp32 chain over the depth, in ascending order, rounded once.
- A row sum adds in pairs, neighbours in a norm and halves in a softmax: a built-in sum's order follows the layout.
- The compiler never fuses a multiply and an add. Each FMA is written out.
"""

from dataclasses import dataclass

from truetile.arch import Arch, Family
from truetile.planning import ceil_div, ceil_power_of_two

VERSION = 1

# AMD's compiler would otherwise pick the matrix instruction and the operand packing from the tile, and both order sums.
AMD_MATRIX_OPTIONS = {"matrix_instr_nonkdim": 16, "kpack": 1}

# The delta rule takes one token at a time in fp32, in prefill as in decode. A sum over a head's key rows deals them out
# to strands, a run at a time. Each strand is an ascending chain of FMAs, and the strands are added as neighbours.
DELTA_STRANDS, DELTA_RUN = 8, 4
DELTA_KEY_EPS = 1e-6  # under the root that makes its queries and keys unit vectors

SEGMENT_GRAIN = 256  # every depth step and every format's block divides it
_SHORTEST_SEGMENT, _MOST_SEGMENTS = 512, 8
_WIDE_COLUMNS = 8192


def packed_segment_depth(columns: int, depth: int) -> int:
    """The length of the segments that a packed weight's depth is summed in, or 0 if it is one chain, as a dense one is.

    Each segment is an ascending fp32 chain from zero, and the segments are added left to right. With few rows, decoding
    needs more threads than a narrow matrix has columns for. Many rows pay for segments with a second accumulator, so a
    wide matrix has none.
    """
    segments = min(depth // _SHORTEST_SEGMENT, _MOST_SEGMENTS)
    if segments < 2 or columns >= _WIDE_COLUMNS:
        return 0
    return ceil_div(depth, segments * SEGMENT_GRAIN) * SEGMENT_GRAIN


def keeps_segments(widths: tuple[int, int], depth: int) -> bool:
    """Whether two packed weights with these columns are summed in the same segments alone and as one."""
    return len({packed_segment_depth(columns, depth) for columns in (*widths, sum(widths))}) == 1


@dataclass(frozen=True)
class AttentionNumerics:
    """Where attention's softmax steps and segments lie, in absolute key positions.

    Each segment starts from an empty softmax, and segments merge left to right. `zones` lists (first position,
    segment length) in ascending order, and the last zone has no end. With no zones all keys are one segment.
    """

    key_tile: int
    zones: tuple[tuple[int, int], ...] = ()
    lanes: int = 8  # the columns that a row's sum is kept in, so that a step needs no exchange between threads

    def segments(self, keys: int) -> int:
        """How many segments hold the first `keys` positions."""
        if not self.zones:
            return min(keys, 1)
        ends = [start for start, _ in self.zones[1:]] + [keys]
        spans = ((min(end, keys) - start, length) for (start, length), end in zip(self.zones, ends, strict=True))
        return sum(ceil_div(span, length) for span, length in spans if span > 0)


# Segments grow with position: a short decode needs many to fill the chip, and a long prefill pays for each merge.
CACHE_ZONES = ((0, 128), (1024, 256), (2048, 512), (8192, 1024), (65536, 2048))

# Per family: the most keys in a softmax step, and the most bytes in that step's tile of K or V.
_KEY_TILE_LIMITS = {
    Family.CDNA: (64, 16384),
    Family.RDNA2: (16, 16384),
    Family.RDNA: (16, 16384),  # as wide as the matrix instruction, so that a tile usually lies within one page
    Family.GFX125: (128, 32768),
    Family.AMPERE: (64, 16384),
    Family.HOPPER: (128, 32768),
    Family.BLACKWELL: (128, 32768),
}


def attention_numerics(
    arch: Arch, element_bytes: int, value_size: int, head_size: int, cached: bool
) -> AttentionNumerics:
    """The numerics of a call that reads a cache, or of one that does not and so needs no segments."""
    if element_bytes == 4:  # no matrix instruction: the operands of a step must fit in registers
        return AttentionNumerics(16, CACHE_ZONES if cached else ())
    most_keys, most_bytes = _KEY_TILE_LIMITS[arch.family]
    widest = max(value_size, head_size)
    if arch.family is Family.HOPPER and not cached and (head_size, value_size) == (192, 128):
        widest = value_size  # without a running total, shared memory has room for the wider keys
    if arch.family is Family.GFX125 and widest <= 64:
        most_keys = 64  # as Composable Kernel has it on gfx1250
    tile = min(most_keys, most_bytes // (ceil_power_of_two(widest) * element_bytes))
    lanes = 16 if arch.family in (Family.RDNA, Family.GFX125) else 8  # a WMMA layout is never narrower
    return AttentionNumerics(max(tile, 16), CACHE_ZONES if cached else (), lanes)
