"""Rotary position embedding on `[tokens, heads, head size]` tensors of any strides."""

from numbers import Real

import torch

from truetile.arch import Arch
from truetile.errors import InputError, UnsupportedError
from truetile.ops.norm.api import check_eps
from truetile.ops.rope import reference
from truetile.ops.rope.spec import LARGEST_HEAD, Rope
from truetile.runtime.checks import FLOATS, FP8, INDICES, dtype_name, expect, expect_writable
from truetile.runtime.device import arch_of
from truetile.runtime.repeats import repeated
from truetile.runtime.tracing import is_tracing

__all__ = ["Rope", "rope", "rope_and_cache", "write_cache"]

_FLOAT32 = torch.finfo(torch.float32)


def rope(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    spec: Rope,
    *,
    table: torch.Tensor | None = None,
    inplace: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Rotate each head of `q` and `k` by its token's position, and return both.

    The angles come from `positions` and `spec`, or from `table`, which is laid out as `spec.table(...)` is. A position
    outside the table gives zeros in the rotary part.
    """
    return repeated(_rope, (q, k, positions, spec, table, inplace), (q, k, positions, table), (spec, inplace))


def _rope(
    q: torch.Tensor,
    k: torch.Tensor | None,
    positions: torch.Tensor,
    spec: Rope,
    table: torch.Tensor | None,
    inplace: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    _check(q, positions, spec, table)
    if k is not None:
        expect("k", k, (q.shape[0], "kv_heads", q.shape[2]), q.dtype, q.device)
    if inplace:
        _check_targets("q", q, "k", k)
    if is_tracing():
        from truetile.ops.rope import custom

        new_q, new_k = custom.rope(q, k, positions, spec, table)
    elif (arch := arch_of(q.device)) is None:
        new_q, new_k = reference.rope(q, k, positions, spec, table)
    else:
        from truetile.ops.rope import launches

        return launches.rope(arch, q, k, positions, spec, table, inplace)
    if not inplace:
        return new_q, new_k
    return q.copy_(new_q), None if k is None or new_k is None else k.copy_(new_k)


def rope_and_cache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    positions: torch.Tensor,
    spec: Rope,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    table: torch.Tensor | None = None,
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    eps: float = 1e-6,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> torch.Tensor:
    """Normalise and rotate `q` and `k`, write `k` and `v` to a paged cache, and return the new `q`, in one launch.

    The bits are those of `rms_norm` with the weights `q_norm` and `k_norm`, where given, and then `rope`. A cache is
    `[pages, page_size, kv_heads, head_size]`, and a token's slot is `page * page_size + offset`. A slot outside the
    cache, such as -1, writes nothing. An fp8 cache stores `value / scale`, saturating.
    """
    _check(q, positions, spec, table)
    (tokens, _, head_size), dtype, device = q.shape, q.dtype, q.device
    expect("k", k, (tokens, "kv_heads", head_size), dtype, device)
    arch = _check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            expect(name, weight, (head_size,), FLOATS, device)
    check_eps(eps)
    arguments = q, k, v, positions, spec, k_cache, v_cache, slots, table, q_norm, k_norm, eps, k_scale, v_scale
    if is_tracing():
        from truetile.ops.rope import custom

        return custom.rope_and_cache(*arguments)
    if arch is None:
        return reference.rope_and_cache(*arguments)
    from truetile.ops.rope import launches

    return launches.rope_and_cache(arch, *arguments)


def write_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> None:
    """The write of `rope_and_cache` alone, for the drop-ins and backends whose callers rotate their own keys."""
    expect("k", k, ("tokens", "kv_heads", "head_size"), FLOATS)
    if not 2 <= k.shape[2] <= LARGEST_HEAD:
        raise UnsupportedError(f"k has heads of {k.shape[2]}: a cache write takes 2 to {LARGEST_HEAD}")
    arch = _check_write(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    if is_tracing():
        from truetile.ops.rope import custom

        return custom.write_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    if arch is None:
        return reference.write_cache(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    from truetile.ops.rope import launches

    launches.rope_and_cache(
        arch, k[:, :0], k, v, positions=slots, spec=None, k_cache=k_cache, v_cache=v_cache, slots=slots, table=None,
        q_norm=None, k_norm=None, eps=0.0, k_scale=k_scale, v_scale=v_scale,
    )  # fmt: skip


def _check_write(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: float | None,
    v_scale: float | None,
) -> Arch | None:
    """Returns the chip that will write, or None for the reference and while tracing."""
    shape, dtype, device = k.shape, k.dtype, k.device
    expect("v", v, shape, dtype, device)
    expect("k_cache", k_cache, ("pages", "page_size", shape[1], shape[2]), (dtype, *FP8), device)
    expect("v_cache", v_cache, k_cache.shape, k_cache.dtype, device)
    _check_targets("k_cache", k_cache, "v_cache", v_cache)
    expect("slots", slots, (shape[0],), INDICES, device)
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if scale is not None:
            _check_scale(name, scale, k_cache.dtype)
    arch = None if is_tracing() else arch_of(device)
    if arch is not None and k_cache.dtype == torch.float8_e4m3fn and not arch.is_amd and arch.capability < 89:
        raise UnsupportedError(f"k_cache is float8_e4m3fn, which Triton cannot write on {arch.name}: use float8_e5m2")
    return arch


def _check(q: torch.Tensor, positions: torch.Tensor, spec: Rope, table: torch.Tensor | None) -> None:
    expect("q", q, ("tokens", "heads", "head_size"), FLOATS)
    tokens, _, head_size = q.shape
    expect("positions", positions, (tokens,), INDICES, q.device)
    if not isinstance(spec, Rope):
        raise InputError(f"spec must be a truetile.Rope, and is a {type(spec).__name__}")
    if spec.rotary_size > head_size:
        raise InputError(f"rotary_size is {spec.rotary_size} and must be at most the head size of q, {head_size}")
    if head_size > LARGEST_HEAD:
        raise UnsupportedError(f"q has heads of {head_size} and the limit is {LARGEST_HEAD}: view it as more heads")
    if table is not None:
        expect("table", table, ("length", spec.rotary_size), torch.float32, q.device)


def _check_targets(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor | None) -> None:
    expect_writable(name, tensor)
    if other is not None:
        expect_writable(other_name, other)
        if not is_tracing() and tensor.data_ptr() == other.data_ptr() and tensor.numel() and other.numel():
            raise InputError(f"{name} and {other_name} are both written to and share memory: pass separate tensors")


def _check_scale(name: str, scale: float, cache_dtype: torch.dtype) -> None:
    if cache_dtype not in FP8:
        raise InputError(f"{name} is for an fp8 cache, and the cache is {dtype_name(cache_dtype)}: leave it out")
    if not isinstance(scale, Real):
        raise InputError(f"{name} must be a Python float, and is a {type(scale).__name__}")
    if not _FLOAT32.tiny <= float(scale) <= _FLOAT32.max:
        raise InputError(f"{name} must be positive and within float32's range, and is {scale}")
