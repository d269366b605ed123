"""Where a model runs, in which type, and how much of that device's memory its cache gets."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from truetile import numerics
from truetile.engine.limits import LEAST_SLOTS, Limits
from truetile.engine.pages import paged_layers, state_shapes
from truetile.errors import DeviceError, InputError
from truetile.formats.packed import KEPT_BYTES
from truetile.models.config import ModelConfig
from truetile.models.weights import parameter_count
from truetile.ops.attention.call import WORKSPACE_BYTES
from truetile.ops.linear.tiles import SCRATCH_BYTES
from truetile.ops.sample import logprobs
from truetile.planning import ceil_div, ceil_power_of_two
from truetile.runtime.checks import FLOATS, dtype_name
from truetile.runtime.device import INTERPRETING, arch_of, free_gpu_bytes, shares_host_memory

MIB, GIB = 2**20, 2**30

_DTYPES = {dtype_name(dtype): dtype for dtype in FLOATS}
_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_REFERENCE_PAGE_SIZE = 16
_GPU_CODE = 256 * MIB  # kernels and graphs, which lie outside torch's allocator
# The share of the memory left over that the cache may take. Other programs need the host's, and the CPU's cache
# doubles for a moment as it grows.
_CACHE_SHARE, _HOST_CACHE_SHARE = 0.9, 0.5


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, or else a GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() and not INTERPRETING else "cpu"
    named = re.fullmatch(r"cpu(?::0)?|(cuda)(?::(\d{1,9}))?", str(device))
    if named is None:
        raise InputError(f"device must be 'cpu', or 'cuda' or 'cuda:N' for an AMD or NVIDIA GPU, and is {device!r}")
    if named[1] is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise DeviceError(f"device is '{device}' and torch sees no GPU: use 'cpu', or install a GPU build of torch")
    index = torch.cuda.current_device() if named[2] is None else int(named[2])
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"device is '{device}' and there is no such GPU: use cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def parse_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if (found := _DTYPES.get(_SHORT_NAMES.get(name, name))) is None:
        raise InputError(f"dtype must be one of {', '.join(_DTYPES)}, and is {dtype!r}")
    return found


def default_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if arch_of(device) is None:
        return torch.float32
    return torch.float16 if config.stored_dtype == "float16" else torch.bfloat16


def what_runs(device: torch.device) -> str:
    arch = arch_of(device)
    if arch is None:
        return "the PyTorch references on the CPU"
    if INTERPRETING:
        return "the kernels in Triton's interpreter on the CPU"
    if device.type == "cpu":
        return f"the kernels for {arch.name}, emulated on the CPU"
    return f"the kernels for {arch.name} on {torch.cuda.get_device_name(device)} ({device})"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return free_gpu_bytes(device)
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**62]
    with suppress(OSError):
        bounds += [1024 * int(kib) for kib in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    with suppress(OSError, ValueError):  # a container's limit, or the word "max"
        bounds.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(bounds)


@dataclass(frozen=True)
class Budget:
    """What a model needs of a device's memory."""

    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    limits: Limits
    stored_bytes: int | None = None  # of the weights, once their headers have been read

    @property
    def page_size(self) -> int:
        """One page is one key tile."""
        arch, head_size = arch_of(self.device), self.config.head_size
        if arch is None:
            return _REFERENCE_PAGE_SIZE
        return numerics.attention_numerics(arch, self.dtype.itemsize, head_size, head_size, cached=True).key_tile

    @property
    def weight_bytes(self) -> int:
        if self.stored_bytes is not None:
            return self.stored_bytes
        count = parameter_count(self.config)
        return count // 4 if self.config.packed else count * self.dtype.itemsize  # no format has under two bits

    @property
    def page_bytes(self) -> int:
        """A page in every attention layer, and the rows of RoPE's table that it may call for."""
        keys_and_values = 2 * paged_layers(self.config) * self.config.kv_heads * self.dtype.itemsize
        return self.page_size * self.config.head_size * (keys_and_values + 4)

    @property
    def slot_bytes(self) -> int:
        return slot_bytes(self.config, self.dtype)

    @property
    def working_bytes(self) -> int:
        """A bound on the activations and logits of the largest step, and on a GPU those that the graphs keep."""
        config, mlp = self.config, 3 * self.config.intermediate
        if (mixture := config.mixture) is not None:  # two rows and four integers a slot, and the router's logits
            mlp = max(mlp, mixture.top_k * (mixture.intermediate + config.hidden + 8) + 2 * mixture.experts)
        widths = 6 * config.hidden + mlp + 5 * config.q_heads * config.head_size
        if config.recurrence is not None:  # its inputs and their convolution, in float32 at worst
            widths += 6 * config.recurrence.channels
        widths += 5 * config.hidden * config.predicting
        activations = ceil_power_of_two(self.limits.chunk_tokens) * widths * self.dtype.itemsize
        logits, rows = self.limits.step_chunks * config.vocabulary * 4, self.limits.step_rows
        scores = (12 * rows + logprobs.SCRATCH_BYTES * min(rows, logprobs.ROWS_AT_ONCE)) * config.vocabulary
        if self.device.type == "cpu":
            return activations + 4 * logits + scores + self.decoded_bytes
        logits *= 6 + len(self.limits.graphed_tokens) + 2 * (config.recurrence is not None)  # for drafted graphs
        return 2 * (activations + WORKSPACE_BYTES + self.decoded_bytes) + logits + scores + _GPU_CODE

    @property
    def decoded_bytes(self) -> int:
        """How much of packed weights is held decoded: a GPU's scratch, or what the CPU keeps and one matrix more."""
        config, size = self.config, self.dtype.itemsize
        if not config.packed:
            return 0
        if self.device.type != "cpu":
            return SCRATCH_BYTES
        largest = max(config.vocabulary, 2 * config.intermediate) * config.hidden * size
        return min(parameter_count(config) * size, KEPT_BYTES + largest)

    def cache_pages(self, *, loaded: bool) -> int:
        return self.sizes(loaded=loaded)[0]

    def sizes(self, *, loaded: bool) -> tuple[int, int]:
        """How many pages and state slots to allocate. Refuses a model, or a size asked for, that does not fit."""
        free = free_bytes(self.device) + (self.weight_bytes if loaded else 0)
        spare = free - self.weight_bytes - self.working_bytes
        share = _HOST_CACHE_SHARE if shares_host_memory(self.device) else _CACHE_SHARE
        least = self.page_bytes + LEAST_SLOTS * self.slot_bytes
        if spare * share < least:
            narrower = "dtype bfloat16, " if self.dtype == torch.float32 else ""
            raise DeviceError(
                f"the model does not fit: its weights need {self.weight_bytes / GIB:,.1f} GiB and its steps "
                f"{(self.working_bytes + least) / GIB:,.1f} GiB, and {self.device} has {free / GIB:,.1f} GiB "
                f"free: use {narrower}a smaller model or another device"
            )
        usable = self.limits.max_batch * ceil_div(self.config.context, self.page_size)
        pages = min(usable, ceil_div(self.limits.cache_tokens or 1, self.page_size))
        allowed = int(spare * share)
        slots = self._slots(allowed - self.page_bytes, spare - pages * self.page_bytes)
        allowed, spare = (room - slots * self.slot_bytes for room in (allowed, spare))
        if self.limits.cache_tokens is None:
            return min(usable, allowed // self.page_bytes, 2**30 // self.page_size), slots
        if pages * self.page_bytes > spare:
            raise DeviceError(
                f"cache_tokens is {self.limits.cache_tokens:,} and {self.device} has room for "
                f"{spare // self.page_bytes * self.page_size:,} beside the model: lower it"
            )
        return pages, slots

    def _slots(self, allowed: int, beside_pages: int) -> int:
        """Unless their number was asked for, they take at most half of the cache's memory, and yield to its pages."""
        asked, size = self.limits.state_slots, self.slot_bytes
        if size == 0:
            if asked is not None:
                raise InputError(
                    f"state_slots is for recurrent layers, and {self.config.family} has none: leave it out"
                )
            return 0
        if asked is None:
            return max(min(self.limits.useful_slots, min(allowed // 2, beside_pages) // size), LEAST_SLOTS)
        if asked * size > allowed:
            raise DeviceError(
                f"state_slots is {asked:,} and {self.device} has room for {allowed // size:,} of "
                f"{size / MIB:,.1f} MiB beside the model: lower it"
            )
        return asked


def slot_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """One sequence's state in every recurrent layer."""
    if config.recurrence is None:
        return 0
    history, state = map(math.prod, state_shapes(config))
    return sum(config.recurrent) * (history * dtype.itemsize + state * 4)
