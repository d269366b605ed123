"""A hybrid's logits are the same bits prefilled, decoded, resumed from a snapshot or drafted."""

from types import SimpleNamespace

import pytest
from tiny_models import HYBRID_MOE, chunk_ends, logits_by_length, random_tokens, write_tiny_model

import truetile
from truetile.engine.api import Engine, load_random
from truetile.engine.limits import Limits
from truetile.engine.placement import Budget
from truetile.models.shapes import named_shape
from truetile.tools.verify.report import verify
from truetile.tools.verify.schedules import _checksum

TINY = HYBRID_MOE | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "hidden_size": 32,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 2,
}


def test_chunks_snapshots_and_drafts_change_no_bit(tmp_path, device, monkeypatch):
    if device.type == "cpu":  # or the interpreter would take long to reach a snapshot
        monkeypatch.setattr(Budget, "page_size", 8)
    engine = truetile.load(write_tiny_model(tmp_path, **TINY), device=device, max_batch=4, draft="lookup")
    assert "running the kernels" in engine.description
    runner, prompt = engine._runner, random_tokens(engine.page_size + 1)
    runner.probe = _checksum(engine.config.vocabulary, device)

    def replies(engine, *lengths):
        requests = [engine.submit(tokens[:length], max_tokens=len(prompt) + 5 - length) for length in lengths]
        while engine.busy:
            engine.step()
        return [request.generation for request in requests]

    tokens = prompt
    (alone,) = replies(Engine(runner, None, Limits(prefix_cache=False)), len(prompt))
    tokens = alone.token_ids
    # One token is right and the next wrong, so the state goes back to the middle of the draft.
    guess = {len(prompt) + 2: [tokens[-3], abs(tokens[-2] - 1)]}
    engine._scheduler.drafting.drafter = SimpleNamespace(
        cost=0.0, propose=lambda wanted: {each: guess.get(len(each.token_ids), []) for each in wanted}
    )
    engine._loop.runs_ahead = False
    drafted, resumed = replies(engine, len(prompt), len(prompt) + 2)
    counters = engine.counters()
    assert (counters.drafted_tokens, counters.accepted_tokens, resumed.reused) == (2, 1, engine.page_size)
    assert len(set(alone.probes)) == 5 and drafted.probes == alone.probes and resumed.probes == alone.probes[2:]


@pytest.fixture(scope="module", params=[None, "head"])
def wide(request, device):
    """Four layers of Qwen3.6-35B-A3B, with an eighth of its experts."""
    config = named_shape("qwen3.6-35b-a3b", num_hidden_layers=4, num_experts=32, vocab_size=16000)
    return load_random(config, device=device, draft=request.param, cache_tokens=32768, max_batch=16, chunk_tokens=1024)


@pytest.mark.gpu
def test_no_kernel_compiles_after_loading(wide):
    from truetile.runtime.compiling import watching_compiles

    with watching_compiles() as compiled:
        for count in (1, 2, 3, 5, 9, 20):
            prompts = [random_tokens(1 + (61 * count * index) % 1500, index) for index in range(count)]
            wide.generate(prompts, max_tokens=12, temperature=4.0, prompt_logprobs=None if count % 3 else 1)
    print("\n", counters := wide.counters())
    assert compiled == [] and counters.free_state_slots == counters.state_slots
    assert (0 < counters.accepted_tokens < counters.drafted_tokens) == wide.config.predicting


@pytest.mark.gpu
def test_logits_are_the_same_bits_every_way(wide):
    prompt = random_tokens(700)
    decoded = logits_by_length(wide, prompt, chunk_ends(700, 1))
    assert decoded[700].isfinite().all() and decoded[700].std() > 0.1
    ways = [(700, {}), (150, {"company": 4}), (150, {"eager": True}), (7, {"company": 15}), (1, {"company": 4})]
    for size, options in ways:
        found = logits_by_length(wide, prompt, chunk_ends(700, size), **options)
        assert [length for length, logits in found.items() if not logits.equal(decoded[length])] == [], (size, options)


@pytest.mark.gpu
def test_verify_passes_and_fails_under_its_planted_fault(wide):
    print("\n", report := verify(wide, "not loaded", comparisons=120))
    assert report.passed and report.exact and report.findings.accepted and report.findings.rejected
    print(report := verify(wide, "not loaded", comparisons=12, fault=True))
    assert report.findings.differences
