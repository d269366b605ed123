"""transformers' models with our attention and experts, against the same models on its eager ones, in float32."""

import os

import pytest
import torch
from tiny_models import REAL_MODEL

from truetile.errors import TruetileError
from truetile.integrations.transformers import register
from truetile.ops.attention import api
from truetile.runtime.device import cpu_as

transformers = pytest.importorskip("transformers")
register()

SIZES = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 4, **EXPERTS},  # sinks
    "granitemoe": {"attention_multiplier": 0.1, **EXPERTS},
}
PADDING = {
    "none": ["1111111", "1111111"],
    "left": ["0001111", "1111111"],
    "right": ["1111100", "1111111"],
    "both": ["0111100", "1111111"],
    "holes": ["1100111", "1111111"],
}
NO_BIAS = ("none", "left", "right")
STEPS = 32 if "TRUETILE_TEST_MODEL" in os.environ else 3
TOKENS = torch.randint(1, 64, (2, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """Each call that reaches our attention."""
    made, run = [], api.run
    monkeypatch.setattr(api, "run", lambda call: (made.append(call), run(call))[1])
    return made


def build(kind, maker=transformers.AutoModelForCausalLM, *, implementations, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    attention, experts = implementations
    return maker.from_config(config, attn_implementation=attention, experts_implementation=experts).eval()


def pair(kind, device="cpu", *arguments, **changes):
    """Ours, and the eager model with the same weights."""
    ours = ("truetile", "eager" if kind == "gpt_oss" else "truetile")
    return [build(kind, *arguments, implementations=each, **changes).to(device) for each in (ours, ("eager", "eager"))]


def mask_of(padding, device="cpu"):
    return torch.tensor([list(map(int, row)) for row in PADDING[padding]], device=device)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def generated(model, mask, steps=4, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    tokens = TOKENS.to(mask.device)
    return torch.stack(model.generate(tokens, attention_mask=mask, max_new_tokens=steps, **options).logits)


@pytest.mark.parametrize(
    ("kind", "cache"), [("gemma2", "dynamic"), ("gemma2", "static"), ("gpt_oss", "dynamic"), ("granitemoe", "static")]
)
def test_generation_with_any_padding(kind, cache, calls, references):
    ours, eager = pair(kind)
    for padding in PADDING:
        calls.clear()
        assert_close(*(generated(model, mask_of(padding), cache_implementation=cache) for model in (ours, eager)))
        prefill, decode = (calls[index].bias is None for index in (0, -1))
        assert len(calls) == 8 and prefill == (padding in NO_BIAS) and (decode or padding not in ("none", "left"))


@pytest.mark.parametrize(
    ("kind", "padding", "cache"),
    [("gemma2", "left", "static"), ("gpt_oss", "right", "dynamic"), ("granitemoe", "none", "dynamic")],
)
def test_generation_on_the_kernels(kind, padding, cache, device):
    options = {"steps": 2, "cache_implementation": cache, "disable_compile": True}
    models = pair(kind, device, num_hidden_layers=1)  # which has the window, if any layer does
    assert_close(*(generated(model, mask_of(padding, device), **options) for model in models))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_prompt_in_chunks_that_cross_the_window(cache, references):
    options = {"cache_implementation": cache, "prefill_chunk_size": 3}
    for padding in ("none", "left"):
        assert_close(*(generated(model, mask_of(padding), **options) for model in pair("gemma2")))


@pytest.mark.parametrize("told_by", ["positions", "cu_seq_lens"])
def test_packed_sequences_are_kept_apart(told_by, device, calls):
    (ours, eager), tokens = pair("gemma2", device), TOKENS.to(device)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0], [0, 1, 0, 1, 2, 3, 4]], device=device)
    starts = torch.tensor([0, 6, 7, 9, 14], dtype=torch.int32, device=device)
    told = {"use_cache": False} if told_by == "positions" else {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    alone = [eager(part[None]).logits[0] for part in tokens.flatten().tensor_split([6, 7, 9])]
    assert_close(ours(tokens, position_ids=positions, **told).logits.flatten(0, 1), torch.cat(alone))
    assert [call.sequences for call in calls] == [4, 4]


def test_attention_in_both_directions(references):
    ours, eager = pair("gemma2", is_causal=False)
    for padding in PADDING:
        mask = mask_of(padding)
        assert_close(*(model(TOKENS, attention_mask=mask).logits[mask.bool()] for model in (ours, eager)))


def test_an_encoder_and_cross_attention(references):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    models = pair("bart", "cpu", transformers.AutoModel, init_std=0.3, **sizes)
    inputs = {"attention_mask": mask_of("right"), "decoder_input_ids": TOKENS[:, :3]}
    assert_close(*(model(TOKENS, **inputs).last_hidden_state for model in models))


def test_chunked_and_prepared_masks_become_a_bias(anywhere):
    sizes = {"attention_chunk_size": 3, "moe_layers": [], "intermediate_size_mlp": 32}
    ours, eager = (build("llama4_text", implementations=(name, None), **sizes) for name in ("truetile", "eager"))
    with cpu_as(None):
        assert_close(ours(TOKENS).logits, eager(TOKENS).logits)
    (ours, eager), tokens = pair("llama", anywhere, num_hidden_layers=1), TOKENS.to(anywhere)
    seen = (tokens[:, None, :, None] % 3 == tokens[:, None, None, :] % 3).to(anywhere)
    added = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    for mask in (seen, added):
        assert_close(ours(tokens, attention_mask=mask).logits, eager(tokens, attention_mask=added).logits)


def test_autocast_gives_attention_one_type(references, calls):
    ours, eager = pair("granitemoe", initializer_range=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ours(TOKENS).logits, eager(TOKENS).logits, atol=0.02, rtol=0)
    assert {call.q.dtype for call in calls} == {torch.bfloat16}


def test_transposed_experts_and_ids_that_belong_to_another_rank(references):
    ours, eager = (model.model.layers[0].block_sparse_moe.experts for model in pair("granitemoe", hidden_act="gelu"))
    ours.is_transposed = True
    ours.gate_up_proj.data, ours.down_proj.data = ours.gate_up_proj.mT.contiguous(), ours.down_proj.mT.contiguous()
    x, ids, weights = torch.randn(3, 32), torch.tensor([[0, 3], [4, 1], [2, 4]]), torch.rand(3, 2)
    assert_close(ours(x, ids, weights), eager(x, ids.clamp(max=3), weights * (ids < 4)))


def test_decode_steps_on_a_static_cache_compile_to_one_graph(references):
    graphs = []
    ours, eager = pair("granitemoe", num_hidden_layers=1)
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    logits = generated(ours, mask_of("left"), cache_implementation="static", compile_config=config)
    assert_close(logits, generated(eager, mask_of("left")))
    (graph,) = graphs
    assert "truetile.attend" in graph.code and "truetile.moe_experts" in graph.code


def test_a_whole_model_compiles_with_its_mask(references):
    ours, eager = pair("llama", num_hidden_layers=1)
    assert_close(torch.compile(ours, backend="eager", fullgraph=True)(TOKENS).logits, eager(TOKENS).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("padding", NO_BIAS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])  # `generate` compiles and captures a static cache's steps
def test_bfloat16_on_a_gpu_is_as_near_to_float32_as_eager_attention_is(cache, padding, device):
    torch.compiler.reset()
    ours, eager = pair("granitemoe", device, head_dim=128, num_experts_per_tok=4, initializer_range=0.05)
    options = {"suppress_tokens": list(range(2, 64)) + [0], "cache_implementation": cache}  # so all take the same path
    exact = generated(eager, mask_of(padding, device), **options, disable_compile=True)
    theirs = generated(eager.bfloat16(), mask_of(padding, device), **options, disable_compile=True)
    assert (generated(ours.bfloat16(), mask_of(padding, device), **options) - exact).norm() < 2 * (
        theirs - exact
    ).norm()


STARTS = {"cu_seq_lens_q": torch.tensor([0, 7, 14]), "cu_seq_lens_k": torch.tensor([0, 7, 14])}
REFUSED = {
    "model.eval": lambda: pair("llama", attention_dropout=0.1)[0].train()(TOKENS),
    "torch.no_grad": lambda: torch.enable_grad()(pair("llama")[0])(TOKENS),
    "output_attentions": lambda: pair("llama")[0](TOKENS, output_attentions=True),
    "does not take position_bias": lambda: pair("llama")[0](TOKENS, position_bias=torch.zeros(1, 2, 7, 7)),
    "cannot be joined with padding": lambda: pair("llama")[0](TOKENS, attention_mask=mask_of("left"), **STARTS),
    "pass both": lambda: pair("llama")[0](TOKENS, cu_seq_lens_q=STARTS["cu_seq_lens_q"]),
    "computes with its attention mask": lambda: pair("doge")[0](TOKENS),
    "has biases": lambda: build("gpt_oss", implementations=("truetile", "truetile"))(TOKENS),
    "has the activation Mish": lambda: pair("granitemoe", hidden_act="mish")[0](TOKENS),
    "whatever attn_implementation": lambda: pair("bloom"),
    "whatever experts_implementation": lambda: pair("llama4_text"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_honoured_is_refused(message, references):
    with pytest.raises(TruetileError, match=message):
        REFUSED[message]()


def test_a_real_model_gives_its_own_greedy_tokens_batched_and_alone(references, calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    prompts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n"]

    def greedy(prompts):
        inputs = tokenizer(prompts, return_tensors="pt", padding=True)
        return model.generate(**inputs, max_new_tokens=STEPS, min_new_tokens=STEPS, do_sample=False)[
            :, -STEPS:
        ].tolist()

    theirs = greedy(prompts)
    model.set_attn_implementation("truetile")
    model.set_experts_implementation("truetile")
    assert greedy(prompts) == theirs and len(calls) == STEPS * model.config.num_hidden_layers
    assert [greedy([prompt])[0] for prompt in prompts] == theirs
