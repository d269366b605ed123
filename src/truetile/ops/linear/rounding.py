"""From a tile's fp32 totals to its result, rounding wherever separate launches would."""

import triton
import triton.language as tl


@triton.jit
def combine(total: tl.tensor, up_total: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """The result of a product that has no bias."""
    return activated(settle(total), up_total, DTYPE, FORM)


@triton.jit
def activated(settled: tl.tensor, up_total: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    if FORM.activation is not None:
        settled = _activate(_rounded(settled, DTYPE), FORM)
    if FORM.paired:
        settled = _rounded(settled, DTYPE) * _rounded(settle(up_total), DTYPE)
    return settled.to(DTYPE)


@triton.jit
def settle(total: tl.tensor) -> tl.tensor:
    """Make a total that underflowed to -0 into +0, as a padded depth step does under some plans only.

    It is an FMA because Triton would fold this sum, or the bias after it, into the dot.
    """
    return tl.fma(total, 1.0, 0.0)


@triton.jit
def _rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values.to(DTYPE).to(tl.float32)


@triton.jit
def _activate(gate: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.activation == "gelu":
        result = 0.5 * gate * (1.0 + tl.erf(gate * 0.7071067811865476))
    elif FORM.activation == "relu2":
        result = tl.where(gate < 0.0, 0.0, gate * gate)  # a maximum would drop NaN
    elif FORM.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2 u
        result = gate / (1.0 + tl.exp(-1.5957691216057308 * gate * tl.fma(gate * gate, 0.044715, 1.0)))
    else:
        tl.static_assert(FORM.activation == "silu")
        result = gate / (1.0 + tl.exp(-gate))
    return result
