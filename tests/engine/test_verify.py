"""`truetile verify` passes a sound engine, and fails under each planted fault."""

import re

import pytest
import torch
from tiny_models import HYBRID_MOE, PREDICTING, write_tiny_model

import truetile
from truetile import cli
from truetile.checkpoints.source import silent
from truetile.models.decoder import Decoder
from truetile.tools.verify import report
from truetile.tools.verify.schedules import WAYS, Scope, compare_schedules

pytestmark = pytest.mark.usefixtures("references")

SCOPE = Scope(comparisons=36, requests=6, longest_prompt=60, new_tokens=8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def verify(folder, capsys):
    def run(*flags, folder=folder):
        status = cli.run(["verify", str(folder), "--device", "cpu", "--reference-tokens", "60", *flags])
        (line,) = capsys.readouterr().out.splitlines()
        return status, line

    return run


def test_a_sound_engine_passes_in_one_line(verify):
    status, line = verify("--draft", "lookup")
    assert status == 0 and re.match(r"ok: 0 of 36 replies differ.*tokens only.*that is what ran", line)


def test_a_planted_fault_fails(verify):
    status, line = verify("--plant-fault", "--comparisons", "12", "--reference-tokens", "0")
    assert status == 1 and re.match(r"FAILED: [1-9]\d* of 12 replies differ.*not compared with float32", line)


def test_differences_are_counted_by_way(folder, capsys):
    cli.run(["verify", str(folder), "--device", "cpu", "--plant-fault", "--comparisons=12", "--reference-tokens=0"])
    out, err = capsys.readouterr()
    counts = dict(re.findall(r"(\w+) (\d+)", err.partition("differences by way:")[2]))
    assert counts.keys() <= set(WAYS) and out.startswith(f"FAILED: {sum(map(int, counts.values()))} of 12")


def test_a_hybrid_passes_with_drafts_of_both_outcomes_and_fails_when_its_state_is_disturbed(verify, tmp_path):
    hybrid = write_tiny_model(tmp_path, **HYBRID_MOE | PREDICTING)
    flags = ("--comparisons", "12", "--chunk-tokens", "32")
    status, line = verify(*flags, "--draft", "head", folder=hybrid)
    assert status == 0 and re.match(r"ok: 0 of 12 .* [1-9]\d* drafts accepted and [1-9]\d* rejected", line)
    status, line = verify(*flags, "--plant-fault", folder=hybrid)
    assert status == 1 and re.match(r"FAILED: [1-9]\d* of 12", line)


def test_a_way_that_never_happened_fails(verify):
    status, line = verify("--max-batch", "1", "--comparisons", "12")
    assert status == 1 and "0 of 12" in line and "never concurrent or drafted" in line


@pytest.fixture
def exact_model(monkeypatch):
    """A model in integers, which keeps its bits on the CPU. Its logits hash what the page table leads to."""

    def logits(decoder, batch, caches):
        values, size = caches[0][1][:, :, 0, 0], caches[0][1].shape[1]
        values[batch.slots // size, batch.slots % size] = batch.token_ids + 1.0
        starts = range(len(batch.token_ids) + 1) if batch.query_starts is None else batch.query_starts.tolist()
        states = []
        for row, length in enumerate(batch.key_lengths.tolist()):
            seen = values[batch.page_table[row, : -(-length // size)]].flatten()[:length].view(torch.int32).long()
            states.append((seen * torch.arange(1, length + 1)).cumsum(0)[length - starts[row + 1] + starts[row] :])
        states = torch.cat(states)[slice(None) if batch.logit_rows is None else batch.logit_rows] % 65521
        return (states[:, None] + 1) * torch.arange(1, decoder.config.vocabulary + 1) ** 2 % 65521 / 8192

    monkeypatch.setattr(Decoder, "logits", logits)
    return logits


def differences(folder, **options):
    runner = truetile.load(folder, device="cpu", max_batch=8)._runner
    findings = compare_schedules(runner, SCOPE, exact=True, seed=0, progress=silent, **options)
    assert findings.comparisons == 36 and findings.unexercised == []
    return findings.differences


def test_logits_are_compared_to_the_bit(folder, exact_model, monkeypatch):
    assert differences(folder) == []
    assert {difference.split(",")[0] for difference in differences(folder, fault=True)} == set(WAYS)

    def last_bit_follows_the_batch(decoder, batch, caches):
        logits = exact_model(decoder, batch, caches)
        logits.view(torch.int32)[:, 200] ^= len(batch.key_lengths) == 3
        return logits

    monkeypatch.setattr(Decoder, "logits", last_bit_follows_the_batch)
    found = differences(folder)
    assert any("other logits" in each for each in found) and not any("other tokens" in each for each in found)


def test_sixteen_bits_lie_near_float32(verify):
    _, line = verify("--dtype", "bfloat16", "--comparisons", "12")
    divergence, agreement = map(float, re.search(r"over 60 tokens, KL (\S+) .* top-1 (\S+)%", line).groups())
    assert 0 < divergence < 0.01 and agreement > 85


def test_a_model_that_is_steady_but_wrong_fails(folder):
    wrong, right = (truetile.load(folder, device="cpu") for _ in range(2))
    wrong.weights.final_norm.mul_(2)
    found = report.verify(wrong, lambda: right, comparisons=12, reference_tokens=30)
    assert not (found.passed or found.findings.differences or found.findings.unexercised)
    assert found.accuracy.divergence > 0.1 and found.accuracy.agreement == 1
