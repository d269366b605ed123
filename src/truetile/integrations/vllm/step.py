"""One step's lengths and pages, as vLLM hands them to every layer."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from truetile.errors import UnsupportedError
from truetile.ops.attention.api import WorkLists


@dataclass
class Step:
    """The fields have vLLM's names. Its tensors are vLLM's own buffers, which a graph reads afresh at each replay."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    causal: bool
    _work: WorkLists = field(default_factory=WorkLists)
    _served: set[int] = field(default_factory=set)

    def work_for(self, layer: object) -> WorkLists:
        """The layers of one pass share a work list. A layer that comes again starts a new pass.

        vLLM may warm up and then capture with one step, and a list from outside the graph would never be rebuilt.
        """
        if id(layer) in self._served:
            self.forget_work()
        self._served.add(id(layer))
        return self._work

    def forget_work(self) -> None:
        self._work, self._served = WorkLists(), set()


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        for asked, feature in (
            (isinstance(common.causal, torch.Tensor), "a mask for each request"),
            (common.mm_req_doc_ranges is not None, "attention both ways within an image"),
        ):
            if asked:
                raise UnsupportedError(f"{feature} is not supported: use --attention-backend TRITON_ATTN")
        sequences = len(common.query_start_loc) - 1
        return Step(
            common.num_actual_tokens,
            common.max_query_len,
            common.query_start_loc,
            common.seq_lens[:sequences],
            common.block_table_tensor[:sequences],
            common.slot_mapping,
            common.causal,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        step.seq_lens.fill_(1)  # no launch depends on the lengths, so the warm-up may as well be short
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A drafter has moved the lengths on in place."""
        metadata.forget_work()
