"""Makes Triton's interpreter compute as a GPU does.

As shipped it treats bf16 and fp8 as integers, rounds an FMA twice, sums a dot in an order that follows the tile, and
on Triton 3.6 with a current NumPy cannot loop to a run-time bound. Once repaired, its results do not depend on the
plan, so bit-equality can be tested on a CPU. They are not a GPU's bits.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The types that NumPy lacks, which the interpreter stores as unsigned integers.
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_INSTRUCTION_DEPTH = 16


def _is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _NARROW


def _widen(value: Any) -> Any:
    if not isinstance(value, TensorHandle) or not _is_narrow(value.dtype):
        return value
    stored = torch.from_numpy(np.array(value.data))
    return TensorHandle(stored.view(_NARROW[value.dtype.scalar.name]).float().numpy(), tl.float32)


def _narrow(data: Any, dtype: Any) -> TensorHandle:
    target, values = _NARROW[dtype.name], torch.from_numpy(np.array(data, dtype=np.float32))
    if target is torch.bfloat16:
        return TensorHandle(values.to(target).view(torch.uint16).numpy(), dtype)
    largest = torch.finfo(target).max  # a GPU's conversion to fp8 saturates
    return TensorHandle(values.clamp(-largest, largest).to(target).view(torch.uint8).numpy(), dtype)


def _in_float32(operation: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def widened(builder: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
        result = operation(builder, _widen(first), *map(_widen, rest))
        if result.data.dtype == np.bool_:
            return TensorHandle(result.data, tl.int1)
        return _narrow(result.data, first.dtype.scalar) if _is_narrow(first.dtype) else result

    return widened


def _fma(builder: Any, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _dot(builder: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *precision: Any) -> TensorHandle:
    """An ascending chain of matrix instructions, each of which rounds the running total once."""
    left, right = (_widen(operand).data.astype(np.float64) for operand in (a, b))
    result = total.data
    for start in range(0, left.shape[-1], _INSTRUCTION_DEPTH):
        step = slice(start, start + _INSTRUCTION_DEPTH)
        result = (result + left[..., step] @ right[..., step, :]).astype(total.data.dtype)
    return TensorHandle(result, total.dtype.scalar)


def _unless_patched(patch_language: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The interpreter patches the whole language again at each call of a device function, which is most of its time."""

    @cache
    def languages(function: Any) -> list[Any]:
        return [value for value in function.__globals__.values() if value is tl or value is tl.core]

    def patch(function: Any) -> Any:
        if all(not tl.core.is_builtin(language.load) for language in languages(function)):
            return interpreter._LangPatchScope()
        return patch_language(function)

    return patch


@cache
def repair() -> None:
    """Patch the interpreter, once."""
    builder, plain_cast, patch_tensor = InterpreterBuilder, InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def cast(self: Any, source: TensorHandle, dtype: Any, rounding: Any = None) -> TensorHandle:
        wide = _widen(source)
        return _narrow(wide.data, dtype.scalar) if _is_narrow(dtype) else plain_cast(self, wide, dtype)

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    plain_reduce = interpreter.ReduceOps.apply_impl

    def reduce(self: Any, inputs: Any) -> Any:
        if self.combine_fn is not tl.standard._xor_combine:
            return plain_reduce(self, inputs)
        # tl.sort is made of these, and the interpreter would take them an element at a time.
        folded = np.bitwise_xor.reduce(inputs[0].handle.data, axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(folded, inputs[0].dtype)

    interpreter.ReduceOps.apply_impl = reduce
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.get_bf16 = lambda self, value: _narrow([value], tl.bfloat16)
    builder.binary_op, builder.unary_op = _in_float32(builder.binary_op), _in_float32(builder.unary_op)
    builder.create_fma, builder.create_dot = _in_float32(_fma), _dot
    interpreter._patch_lang_tensor = patch_index
    # The overflow checks only report in debug mode, and triple the cost of integer arithmetic.
    interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    interpreter._patch_lang = _unless_patched(interpreter._patch_lang)
