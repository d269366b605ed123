"""The drop-in for vLLM's `unified_attention`."""

import inspect
import math

import pytest
import torch
from attention_kit import DTYPE, Form, Sequence, assert_right, integers, sequences_of, starts

from truetile.compat.vllm import unified_attention
from truetile.errors import InputError, UnsupportedError

pytestmark = pytest.mark.usefixtures("poisoned")

FP8, FP8_PER_TENSOR = torch.float8_e4m3fn, 1
PER_HEAD = torch.tensor([0.02, 0.1, 0.2, 0.4])


def test_signature():
    parameters = inspect.signature(unified_attention).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == (
        "q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size, "
        "block_table, softcap, q_descale, k_descale, v_descale, seq_threshold_3D=None, num_par_softmax_segments=None, "
        "softmax_segm_output=None, softmax_segm_max=None, softmax_segm_expsum=None, alibi_slopes=None, "
        "output_scale=None, qq_bias=None, sinks=None, mm_prefix_range=None, rswa_prefix_lens=None, rswa_window=None, "
        "use_alibi_sqrt=False, kv_quant_mode=0, k_scale_cache=None, v_scale_cache=None, chunk_lookback=-1, "
        "use_td=False, mm_prefix_clamp_sliding_window=False, window_aware_segments=True"
    )


def backend_call(device, cache_dtype=None):
    """Sequences, and the arguments as vLLM's Triton backend passes them."""
    queries, keys = [1, 6, 0, 3], [150, 20, 0, 3]
    sequences = sequences_of(zip(queries, keys, strict=True), device)
    if cache_dtype is not None:
        sequences = [Sequence(*(tensor.to(cache_dtype).to(DTYPE) for tensor in each)) for each in sequences]
    k, v, table = Form("paged", storage="fused", cache_dtype=cache_dtype).cache(sequences)
    q, scratch = torch.cat([each.q for each in sequences]), torch.full((8, 4, 16, 64), math.nan, device=device)
    return sequences, {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.empty_like(q),
        "cu_seqlens_q": starts(queries, device),
        "max_seqlen_q": 6,
        "seqused_k": integers(keys, device),
        "max_seqlen_k": 150,
        "softmax_scale": 0.2,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": table,
        "softcap": 0,
        "q_descale": None,
        "k_descale": torch.tensor(0.5, device=device).expand(4, 1),
        "v_descale": torch.tensor(3.0, device=device).expand(4, 1),
        "seq_threshold_3D": 8,
        "num_par_softmax_segments": 16,
        "softmax_segm_output": scratch,
        "softmax_segm_max": scratch[..., 0],
        "softmax_segm_expsum": scratch[..., 1],
    }


def test_descales_are_not_applied_to_an_unquantised_cache(anywhere):
    sequences, arguments = backend_call(anywhere)
    assert unified_attention(**arguments) is None
    assert_right(arguments["out"], None, sequences, causal=True, scale=0.2)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"window_size": (7, 0), "softcap": 1.5}, {"window": (7, 0), "soft_cap": 1.5}),
        ({"window_size": (0, 0), "sinks": PER_HEAD}, {"window": (0, 0), "sinks": PER_HEAD}),
        ({"alibi_slopes": PER_HEAD}, {"causal": True, "alibi_slopes": PER_HEAD}),
        ({"causal": False, "use_td": True, "window_aware_segments": False}, {}),
        ({"causal": False, "window_size": (2, 0)}, {"window": (2, 2)}),
    ],
)
def test_options(theirs, ours, references):
    sequences, arguments = backend_call("cpu")
    unified_attention(**arguments | theirs)
    assert_right(arguments["out"], None, sequences, scale=0.2, **ours)


@pytest.mark.parametrize("fp8_queries", [False, True])
def test_fp8_with_a_scale_for_each_tensor(fp8_queries, anywhere):
    sequences, arguments = backend_call(anywhere, FP8)
    if fp8_queries:
        arguments |= {"q": arguments["q"].to(FP8), "q_descale": torch.tensor(0.75, device=anywhere)}
    unified_attention(**arguments, kv_quant_mode=FP8_PER_TENSOR)
    scale = 0.2 * (0.75 if fp8_queries else 1)
    assert_right(arguments["out"], None, sequences, causal=True, scale=scale, k_scale=0.5, v_scale=3.0)


@pytest.mark.parametrize(
    "changes",
    [
        {"causal": torch.ones(4, dtype=torch.bool)},
        {"output_scale": torch.tensor(0.5)},
        {"qq_bias": torch.zeros(6, 6)},
        {"mm_prefix_range": torch.zeros(4, 1, 2)},
        {"rswa_prefix_lens": torch.zeros(4), "rswa_window": 8},
        {"use_alibi_sqrt": True},
        {"kv_quant_mode": 3},
        {"k_scale_cache": torch.ones(1)},
        {"v_scale_cache": torch.ones(1)},
        {"chunk_lookback": 0},
        {"alibi_slopes": PER_HEAD, "causal": False},
        {"alibi_slopes": PER_HEAD, "sinks": PER_HEAD},
        {"q": torch.ones(10, 4, 64, dtype=DTYPE, requires_grad=True)},
    ],
    ids=" ".join,
)
def test_what_is_not_honoured_is_refused_by_name(changes, references):
    with pytest.raises(UnsupportedError, match=".*".join(rf"\b{name}\b" for name in changes)):
        unified_attention(**backend_call("cpu")[1] | changes)


@pytest.mark.parametrize(
    ("cache_dtype", "changes"),
    [
        (None, {"window_size": None}),
        (None, {"softcap": None}),
        (None, {"max_seqlen_q": -1}),
        (None, {"out": None}),
        (None, {"k": torch.ones(2, 16, 1, 32, dtype=DTYPE)}),
        (None, {"cu_seqlens_q": torch.zeros(4, dtype=torch.int32)}),
        (None, {"block_table": torch.zeros(3, 2, dtype=torch.int32)}),
        (None, {"q_descale": torch.ones(1)}),
        (None, {"kv_quant_mode": FP8_PER_TENSOR}),
        (FP8, {"k_descale": None, "kv_quant_mode": FP8_PER_TENSOR}),
        (FP8, {"q": torch.ones(10, 4, 64).to(FP8)}),
    ],
)
def test_errors_name_the_argument(cache_dtype, changes, references):
    with pytest.raises(InputError, match=f"^{next(iter(changes))} "):
        unified_attention(**backend_call("cpu", cache_dtype)[1] | changes)
