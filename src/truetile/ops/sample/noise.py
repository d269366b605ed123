"""The Gumbel noise of `reference.py`, as device functions."""

import triton
import triton.language as tl


@triton.jit
def noise_of_run(seed: tl.tensor, position: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The noise of COUNT tokens from `first` on. Both are multiples of four, so every random word is used."""
    a, b, c, d = _words(seed, position, first // 4 + tl.arange(0, COUNT // 4))
    return _gumbel(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))


@triton.jit
def noise_of(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    a, b, c, d = _words(seed, position, tokens >> 2)
    even = (tokens & 1) == 0
    return _gumbel(tl.where((tokens & 2) == 0, tl.where(even, a, b), tl.where(even, c, d)))


@triton.jit
def _words(seed: tl.tensor, position: tl.tensor, counters: tl.tensor) -> tuple:
    zeros = counters * 0
    return tl.philox(seed, counters, zeros + position.to(tl.int32), zeros, zeros)


@triton.jit
def _gumbel(words: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Tokens win on small values, which 1 - uniform would round away. There -log(1 - uniform) is its series.
    series = tl.fma(uniform, 1 / 6, 1 / 5)
    for power in tl.static_range(4, 0, -1):
        series = tl.fma(uniform, series, 1 / power)
    return -tl.log(tl.where(uniform < 1 / 16, uniform * series, -tl.log(1 - uniform)))
