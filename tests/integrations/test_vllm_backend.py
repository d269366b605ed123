"""Our backend beside vLLM's Triton backend, each within vLLM's own attention layer. `.ci/vllm` runs these."""

import json
import pickle
import subprocess
import sys
from importlib import metadata
from itertools import accumulate

import pytest
import torch

pytest.importorskip("vllm")

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from truetile.errors import UnsupportedError
from truetile.integrations import vllm as plugin

PAGE, PAGES, SIZE = 16, 40, 32
# Each sequence's tokens in the cache, and its new ones.
BATCHES = {
    "prefill": [(0, 37), (0, 5)],
    "decode": [(150, 1), (16, 1), (3, 1)],
    "mixed": [(40, 1), (0, 19), (30, 4), (70, 1)],
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    from vllm.config import DeviceConfig, ModelConfig, VllmConfig

    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 8 * SIZE, "num_attention_heads": 8, "num_hidden_layers": 2, "vocab_size": 64}
    model = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **sizes}
    (folder / "config.json").write_text(json.dumps(model))
    load_general_plugins()
    model_config = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="float16", enforce_eager=True)
    made = VllmConfig(model_config=model_config, device_config=DeviceConfig("cpu"))
    made.cache_config.block_size = PAGE
    with set_current_vllm_config(made):
        yield made


@pytest.fixture(autouse=True)
def capability(device, monkeypatch):
    """vLLM's own cache write asks for one, even in the interpreter."""
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))


class Rank:
    """One layer of one backend, with its builder and its cache."""

    def __init__(self, config, backend, device, heads=8, kv_heads=4, cache_dtype="auto", **options):
        self.config, self.device = config, device
        self.name = f"layers.{len(config.compilation_config.static_forward_context)}.attention"
        config.cache_config.cache_dtype = cache_dtype
        backend = AttentionBackendEnum[backend].get_class()
        with device:
            self.layer = Attention(
                heads, SIZE, SIZE**-0.5, kv_heads, cache_config=config.cache_config, prefix=self.name,
                attn_backend=backend, **options,
            )  # fmt: skip
        self.layer.query_quant = None  # both sides get the same queries
        stored = self.layer.get_kv_cache_config(config)
        self.builder = backend.get_builder_cls()(stored and stored.spec, [self.name], config, device)
        dtype = torch.float16 if cache_dtype == "auto" else torch.uint8
        self.layer.kv_cache = torch.zeros(PAGES, kv_heads, PAGE, 2 * SIZE, dtype=dtype, device=device)

    def run(self, batch, q, k, v, causal=True, padding=0):
        """`padding` adds empty requests and unused tokens, as a graph's replay has."""
        common = describe(batch, self.device, causal, padding)
        q, k, v = (torch.cat((x, x.new_full((padding, *x.shape[1:]), torch.nan))).flatten(1) for x in (q, k, v))
        step, slots = {self.name: self.builder.build(0, common)}, {self.name: common.slot_mapping}
        with set_forward_context(step, self.config, slot_mapping=slots):
            return self.layer(q, k, v)[: len(q) - padding].unflatten(1, (-1, SIZE))

    def serve(self, batch, tokens, **options):
        """Prefill what the batch has cached, and then run its new tokens."""
        before = [(0, old) for old, _ in batch]
        for part in (before, batch) if any(old for old, _ in batch) else (batch,):
            rows = [sequence[:, old : old + new] for sequence, (old, new) in zip(tokens, part, strict=True)]
            heads = self.layer.num_heads, self.layer.num_kv_heads, self.layer.num_kv_heads
            out = self.run(part, *torch.cat(rows, 1).transpose(0, 1).split(heads, 1), **options)
        return out


def describe(batch, device, causal=True, padding=0):
    pages = torch.randperm(PAGES, generator=torch.Generator().manual_seed(0), dtype=torch.int32).view(4, -1)
    slots = [
        pages[row, at // PAGE].item() * PAGE + at % PAGE
        for row, (old, new) in enumerate(batch)
        for at in range(old, old + new)
    ]
    table = torch.cat((pages[: len(batch)], pages.new_zeros(padding, pages.shape[1])))
    batch = batch + [(0, 0)] * padding
    starts = torch.tensor([0, *accumulate(new for _, new in batch)], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor([old + new for old, new in batch], dtype=torch.int32, device=device),
        num_reqs=len(batch),
        num_actual_tokens=len(slots) + padding,
        max_query_len=max(new for _, new in batch),
        max_seq_len=max(map(sum, batch)),
        block_table_tensor=table.to(device),
        slot_mapping=torch.tensor(slots + [-1] * padding, device=device),
        causal=causal,
    )


def draw(batch, device, heads=8, kv_heads=4):
    """Each sequence's Q, K and V heads, as (heads, tokens, size)."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(heads + 2 * kv_heads, old + new, SIZE) for old, new in batch]
    return [torch.randn(shape, generator=generator).to(device, torch.float16) for shape in shapes]


def assert_agree(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in BATCHES),
        ("mixed", {"per_layer_sliding_window": 9}),
        ("decode", {"per_layer_sliding_window": 20}),
        ("mixed", {"logits_soft_cap": 1.5}),
        ("mixed", {"alibi_slopes": [2.0**-n for n in range(8)]}),
        ("mixed", {"sinks": torch.linspace(-1, 3, 8)}),
    ],
)
def test_outputs_and_caches_match_the_triton_backend(config, device, kind, options):
    options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
    ours, theirs = (Rank(config, backend, device, **options) for backend in ("TRUETILE", "TRITON_ATTN"))
    batch, tokens = BATCHES[kind], draw(BATCHES[kind], device)
    assert_agree(ours.serve(batch, tokens, padding=2), theirs.serve(batch, tokens))
    assert torch.equal(ours.layer.kv_cache, theirs.layer.kv_cache)


@pytest.mark.parametrize("kind", ["decoder", "encoder_only"])
@pytest.mark.parametrize("window", [None, 6])
def test_attention_both_ways_matches_torch(config, device, kind, window):
    """vLLM's Triton kernel is no peer here: it drops the values beyond the window of a tile's first query."""
    batch, tokens = BATCHES["prefill"], draw(BATCHES["prefill"], device)
    expected = []
    for sequence in tokens:
        at = torch.arange(sequence.shape[1], device=device)
        seen = (at - at[:, None]).abs() < (window or len(at))
        heads = sequence[None].float().split((8, 4, 4), 1)
        expected.append(torch.nn.functional.scaled_dot_product_attention(*heads, seen, enable_gqa=True)[0])
    ours = Rank(config, "TRUETILE", device, attn_type=kind, per_layer_sliding_window=window)
    assert_agree(ours.serve(batch, tokens, causal=False).float(), torch.cat(expected, 1).transpose(0, 1))


@pytest.mark.parametrize(("name", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_an_fp8_cache_matches_the_triton_backend_on_the_rounded_values(config, device, name, dtype):
    ours, theirs = Rank(config, "TRUETILE", device, cache_dtype=name), Rank(config, "TRITON_ATTN", device)
    ours.layer._k_scale_float, ours.layer._v_scale_float = 0.25, 2.0
    ours.layer._k_scale.fill_(0.25), ours.layer._v_scale.fill_(2.0)
    batch, tokens = BATCHES["mixed"], draw(BATCHES["mixed"], device)
    for sequence in tokens:
        for heads, scale in ((sequence[8:12], 0.25), (sequence[12:], 2.0)):
            heads.copy_((heads / scale).to(dtype).half() * scale)
    assert_agree(ours.serve(batch, tokens), theirs.serve(batch, tokens))


@pytest.mark.parametrize("ranks", [2, 4])
def test_sharded_heads_match_the_triton_backend_and_keep_their_bits(config, device, ranks):
    """With four ranks each of the two KV heads is held twice."""
    batch, tokens, heads = BATCHES["mixed"], draw(BATCHES["mixed"], device, 8, 2), 8 // ranks
    shares = []
    for rank in range(ranks):
        kv = rank * 2 // ranks
        own = [sequence[[*range(rank * heads, (rank + 1) * heads), 8 + kv, 10 + kv]] for sequence in tokens]
        shares.append(Rank(config, "TRUETILE", device, heads, 1).serve(batch, own))
    assert_agree(torch.cat(shares, 1), Rank(config, "TRITON_ATTN", device, 8, 2).serve(batch, tokens))
    assert torch.equal(torch.cat(shares, 1), Rank(config, "TRUETILE", device, 8, 2).serve(batch, tokens))


def test_a_token_decoded_in_a_batch_has_the_bits_of_a_lone_prefill(config, device):
    batch, tokens = BATCHES["decode"], draw(BATCHES["decode"], device)
    decoded = Rank(config, "TRUETILE", device).serve(batch, tokens)
    assert torch.equal(decoded[0], Rank(config, "TRUETILE", device).serve([(0, 151)], tokens[:1])[-1])


@pytest.mark.parametrize("announced", [False, True])
def test_lengths_that_move_in_place_get_a_new_work_list(config, device, announced):
    """A graph's warm-up comes back to the same layer. A drafter may go on to another, and says so."""
    first, second = (Rank(config, "TRUETILE", device) for _ in range(2))
    cache, q = first.layer.kv_cache.normal_(), torch.randn(1, 8, SIZE, device=device).half()

    def attend(rank, step):
        return rank.layer.impl.forward(rank.layer, q, None, None, cache, step, torch.empty_like(q))

    with torch.inference_mode():
        step = first.builder.build(0, describe([(5, 1)], device))
        before = attend(first, step)
        step.seq_lens += 30
        if announced:
            first.builder.update_draft_decode_metadata(step)
        after = attend(second if announced else first, step)
        fresh = attend(first, first.builder.build(0, describe([(35, 1)], device)))
    assert torch.equal(after, fresh) and not torch.equal(after, before)


def test_the_memory_measurement_runs_without_a_cache(config, device):
    rank, x = Rank(config, "TRUETILE", device), torch.ones(3, 16 * SIZE, dtype=torch.float16, device=device)
    rank.layer.kv_cache = torch.tensor([])
    with set_forward_context(None, config, slot_mapping={rank.name: torch.arange(3, device=device)}):
        assert not rank.layer(*x.split((8 * SIZE, 4 * SIZE, 4 * SIZE), 1)).any()


def test_it_declares_what_it_does_and_refuses_the_rest(config, device):
    backend = AttentionBackendEnum.TRUETILE.get_class()
    usual = {
        "head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16, "use_mla": False,
        "has_sink": True, "use_sparse": False, "use_mm_prefix": False, "use_per_head_quant_scales": False,
        "device_capability": DeviceCapability(8, 0), "attn_type": "decoder", "has_sliding_window": True,
        "use_batch_invariant": True,
    }  # fmt: skip
    assert backend.validate_configuration(**usual) == []
    assert backend.get_builder_cls().get_cudagraph_support(config, None) is AttentionCGSupport.ALWAYS
    for change in (
        *({flag: True} for flag in ("use_mla", "use_mm_prefix", "use_dcp", "use_rswa", "use_per_head_quant_scales")),
        *({"kv_cache_dtype": name} for name in ("int8_per_token_head", "float16", "fp8")),
        {"head_size": 576},
    ):
        assert len(backend.validate_configuration(**usual | change)) == 1, change
    with pytest.raises(UnsupportedError, match="made_up_option"):
        Rank(config, "TRUETILE", device, made_up_option=1)
    with pytest.raises(UnsupportedError, match="a mask for each request"):
        Rank(config, "TRUETILE", device).builder.build(0, describe([(0, 3)], device, torch.tensor([True])))


def test_the_flag_chooses_it_and_a_spawned_worker_finds_it(config, device, monkeypatch):
    from vllm.config import AttentionConfig
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr(current_platform, "device_type", device.type)
    flags = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--attention-backend", "TRUETILE"])
    chosen = AttentionConfig(backend=flags.attention_backend)
    worker = (
        "import pickle, sys\n"
        "backend = pickle.load(sys.stdin.buffer).backend\n"
        "from vllm.plugins import load_general_plugins\n"
        "load_general_plugins()\n"
        "assert not [name for name in sys.modules if name.startswith(('truetile.ops', 'truetile.runtime'))]\n"
        "assert type(backend).CUSTOM.is_overridden() is False\n"
        "print(backend.get_class().get_name())"
    )
    done = subprocess.run([sys.executable, "-c", worker], input=pickle.dumps(chosen), capture_output=True)
    assert done.stdout.split()[-1:] == [b"TRUETILE"], done.stderr.decode()


def test_another_version_is_refused_only_when_the_backend_is_chosen(config, monkeypatch, caplog):
    monkeypatch.setattr(metadata, "version", lambda name: "0.36.1")
    monkeypatch.delitem(sys.modules, "truetile.integrations.vllm.backend", raising=False)
    member = plugin.register()
    with pytest.raises(UnsupportedError, match=r"vLLM 0\.35, and this is 0\.36\.1"):
        member.get_class()
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    assert plugin.register() is None and "0.36.1" in caplog.text
