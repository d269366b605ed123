"""Frequencies and attention factors against transformers'."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from truetile import Rope, rope
from truetile.errors import InputError, UnsupportedError

CONTEXT = {"original_max_position_embeddings": 8192}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **CONTEXT}
YARN = {"rope_type": "yarn", "factor": 16.0, **CONTEXT}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        LLAMA3,
        LLAMA3 | {"high_freq_factor": 1.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
        YARN | {"mscale": 0.707, "mscale_all_dim": 0, "attention_factor": None},
        YARN | {"attention_factor": 1.5},
    ],
)
def test_scaling_equals_transformers(scaling, anywhere):
    parameters = scaling | {"rope_theta": 5e5}
    config = LlamaConfig(head_dim=96, max_position_embeddings=131072, rope_parameters=dict(parameters))
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, "cpu")
    spec = Rope(96, 5e5, scaling=parameters)
    assert spec.frequencies == pytest.approx(frequencies.tolist(), rel=2e-6, abs=0)
    assert spec.attention_factor == pytest.approx(attention_factor, rel=1e-12)

    angles = torch.arange(4)[:, None] * frequencies
    expected = torch.cat((angles.cos(), angles.sin()), 1) * attention_factor
    q = (torch.arange(96, device=anywhere) < 48).float().expand(4, 1, 96)
    rotated, _ = rope(q, None, torch.arange(4, device=anywhere), spec)
    assert (rotated[:, 0].cpu() - expected).abs().max() < 1e-6
    assert (spec.table(4, anywhere).cpu() - expected).abs().max() < 1e-6


def test_specs_compare_by_what_they_compute():
    assert len({Rope(8), Rope(8, scaling={"rope_type": "default"}), Rope(8, 10000)}) == 1
    assert Rope(8, scaling={"type": "linear", "factor": 2}) == Rope(8, scaling={"rope_type": "linear", "factor": 2.0})
    assert len({Rope(8), Rope(8, interleaved=True), Rope(8, scaling=YARN), Rope(8, scaling=LLAMA3)}) == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Rope(7), InputError, "rotary_size must be an even integer"),
        (lambda: Rope(2**40), InputError, "rotary_size"),
        (lambda: Rope(8, float("nan")), InputError, "base"),
        (lambda: Rope(8, interleaved="no"), InputError, "interleaved"),
        (lambda: Rope(8).table(-1), InputError, "length"),
        (lambda: Rope(8, scaling=2.0), InputError, "mapping"),
        (lambda: Rope(8, scaling={"rope_type": "dynamic", "factor": 2}), UnsupportedError, "'dynamic'"),
        (lambda: Rope(8, scaling={"factor": 2}), UnsupportedError, "rope_type None"),
        (lambda: Rope(8, scaling={"rope_type": "yarn", "factor": 2}), InputError, "lacks original_max"),
        (lambda: Rope(8, scaling=YARN | {"mrope_section": [1]}), UnsupportedError, "mrope_section"),
        (lambda: Rope(8, scaling=YARN | {"factor": 0}), InputError, "factor must be a finite number above 0"),
        (lambda: Rope(8, scaling=YARN | {"truncate": "no"}), InputError, "truncate"),
        (lambda: Rope(8, scaling=YARN | {"rope_theta": 5e5}), InputError, "rope_theta"),
        (lambda: Rope(8, scaling=LLAMA3 | {"low_freq_factor": 5}), InputError, "high_freq_factor"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
