"""What the backend tells vLLM that it can do. vLLM refuses any other model or option at start-up."""

from typing import Any, ClassVar

import torch

from truetile.integrations.vllm import NAME, expect_supported_version

expect_supported_version()  # first, since another version may lack what follows

from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf  # noqa: E402

from truetile.integrations.vllm.layer import CACHE_DTYPES, LayerAttention  # noqa: E402
from truetile.integrations.vllm.step import StepBuilder  # noqa: E402
from truetile.ops.attention.call import LARGEST_HEAD  # noqa: E402
from truetile.runtime.checks import FLOATS  # noqa: E402


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = list(FLOATS)
    supported_kv_cache_dtypes: ClassVar = list(CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return LayerAttention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(8)]  # any size is right, and these keep Hopper's scheduled kernel

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 2 <= head_size <= LARGEST_HEAD

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        kinds = AttentionType.DECODER, AttentionType.ENCODER, AttentionType.ENCODER_ONLY, AttentionType.ENCODER_DECODER
        return attn_type in kinds

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        stored = CACHE_DTYPES.get(kv_cache_dtype or "auto")
        if stored is not None and stored.itemsize > 1 and stored != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that type: use --kv-cache-dtype auto"
        if stored is torch.float8_e4m3fn and torch.version.hip is None and tuple(device_capability) < (8, 9):
            return "this GPU cannot read an e4m3 cache: use --kv-cache-dtype fp8_e5m2"
        return None
