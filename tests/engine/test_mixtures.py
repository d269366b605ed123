"""Models with experts: transformers' results, the promise, packed weights, warm-up and memory."""

from dataclasses import replace

import pytest
import torch
from tiny_models import SETTINGS, chunk_ends, logits_by_length, random_tokens, write_tiny_model

import truetile
from truetile.checkpoints.source import silent
from truetile.engine.api import Engine, load_random
from truetile.engine.limits import Limits
from truetile.engine.loading import build_runner
from truetile.engine.placement import Budget
from truetile.errors import CheckpointError
from truetile.formats.synthetic import random_weight
from truetile.models.config import describe
from truetile.models.shapes import named_shape, random_weights
from truetile.models.weights import parameter_count

QWEN = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
}
VARIANTS = {
    "qwen3 moe": QWEN | {"head_dim": 16, "norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9},
    "qwen3 moe, mixed": QWEN | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "granite moe": {"model_type": "granitemoe", "num_local_experts": 5, "num_experts_per_tok": 3, **MULTIPLIERS},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 11},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_give_the_logits_and_greedy_tokens_of_transformers(variant, tmp_path, references):
    transformers = pytest.importorskip("transformers")
    old, new = write_tiny_model(tmp_path / "old", **VARIANTS[variant]), tmp_path / "new"
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(old, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    peer.save_pretrained(new)
    (new / "tokenizer.json").write_bytes((old / "tokenizer.json").read_bytes())

    prompts = [random_tokens(length, seed=length) for length in (45, 1)]
    tokens = [peer.generate(torch.tensor([each]), max_new_tokens=8)[0, len(each) :].tolist() for each in prompts]
    with torch.no_grad():
        logits = peer(torch.tensor(prompts[:1])).logits[0]
    for folder in (old, new):
        engine = truetile.load(folder, device="cpu", chunk_tokens=16)
        assert [completion.token_ids for completion in engine.generate(prompts, max_tokens=8)] == tokens
        for length, ours in logits_by_length(engine, prompts[0], chunk_ends(45, 11)).items():
            torch.testing.assert_close(ours, logits[length - 1], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "change",
    [{"num_experts": 0}, {"num_experts_per_tok": 7}, {"mlp_only_layers": 3}, {"decoder_sparse_step": 0}],
    ids=str,
)
def test_impossible_experts_are_refused_by_name(change):
    with pytest.raises(CheckpointError, match=f"config's {next(iter(change))} must"):
        describe(SETTINGS | QWEN | change)


def test_the_named_shape_has_the_published_size_and_its_steps_are_budgeted():
    config = named_shape("qwen3-30b-a3b")
    assert round(parameter_count(config) / 1e9, 1) == 30.5
    sparse, dense, packed = (
        Budget(each, torch.bfloat16, torch.device("cpu"), Limits())
        for each in (config, replace(config, mixture=None), replace(config, packed=True))
    )
    assert dense.working_bytes < sparse.working_bytes < packed.working_bytes


def packed_engine(config, device, formats, *, decoded=False, **sizes):
    """Random weights. Layer i has V and down in `formats[i + 1]`, and everything else is in `formats[0]`."""

    def make(config, dtype, device):
        weights, seeds = random_weights(config, dtype, device), iter(range(1000))

        def packed(rows, depth, name=formats[0]):
            weight = random_weight(name, rows, depth, dtype, device, next(seeds))
            return weight.decode() if decoded else weight

        layers, v_rows = [], config.kv_heads * config.head_size
        for layer, other in zip(weights.layers, formats[1:], strict=True):
            qkv = (packed(len(layer.qkv[0]) - v_rows, config.hidden), packed(v_rows, config.hidden, other))
            names = [name for name in ("output", "router", "gate", "up") if getattr(layer, name) is not None]
            rest = {name: packed(*getattr(layer, name).shape) for name in names}
            layers.append(replace(layer, qkv=qkv, down=packed(*layer.down.shape, other), **rest))
        table = packed(*weights.embedding.shape)
        return replace(weights, embedding=table, head=table, layers=tuple(layers))

    limits = Limits(**sizes)
    budget = Budget(replace(config, packed=True), torch.bfloat16, device, limits)
    return Engine(build_runner(budget, make, silent), None, limits)


def test_packed_experts_keep_the_promise_and_give_the_logits_of_their_decoded_selves(device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "intermediate_size": 32, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": True}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "mlp_only_layers": [1], "vocab_size": 256}
    config, prompt = describe(SETTINGS | QWEN | sizes | heads | experts), random_tokens(30)
    packed, plain = (
        packed_engine(config, device, ("Q4_0", "Q8_0", "Q4_0"), decoded=decoded, max_batch=2, chunk_tokens=32)
        for decoded in (False, True)
    )
    whole = logits_by_length(packed, prompt, [30])[30]
    assert whole.std() > 0.1
    assert torch.equal(logits_by_length(plain, prompt, [30])[30], whole)
    assert torch.equal(logits_by_length(packed, prompt, [29, 30])[30], whole)
    assert torch.equal(logits_by_length(plain, prompt, [9, 30], company=1)[30], whole)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [None, ("Q4_K", "Q6_K", "Q4_K")], ids=["bf16", "packed"])
def test_a_wide_mixture_compiles_nothing_after_loading_and_keeps_the_promise(device, formats):
    from truetile.runtime.compiling import watching_compiles

    config = named_shape("qwen3-30b-a3b", num_hidden_layers=2, vocab_size=8192, max_position_embeddings=2048)
    sizes = {"cache_tokens": 8192, "max_batch": 8, "chunk_tokens": 1024}
    engine = packed_engine(config, device, formats, **sizes) if formats else load_random(config, device=device, **sizes)
    prompt, singles = random_tokens(700, vocabulary=8000), chunk_ends(700, 1)
    ways = {
        "whole": ([700], {}),
        "chunks of 200, among 7": (chunk_ends(700, 200), {"company": 7}),
        "chunks of 7": (chunk_ends(700, 7), {}),
        "decoded in a padded graph, among 4": (singles[650:], {"company": 4}),
        "decoded eagerly, among 1": (singles[680:], {"company": 1, "eager": True}),
    }
    with watching_compiles() as compiled:
        decoded = logits_by_length(engine, prompt, singles)
        assert all(logits.isfinite().all() and logits.std() > 0.1 for logits in decoded.values())
        for way, (ends, options) in ways.items():
            found = logits_by_length(engine, prompt, ends, **options)
            assert [end for end in ends if not torch.equal(found[end], decoded[end])] == [], way
        for length in (2, 3, 5, 17, 33, 100, 129, 300, 1500):
            engine.generate([random_tokens(length)], max_tokens=2)
    assert compiled == []
