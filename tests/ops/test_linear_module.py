"""`QuantisedLinear` as a module of someone's model."""

import copy
import pickle

import gguf
import pytest
import safetensors.torch
import torch

from truetile import QuantisedLinear, TruetileError, linear
from truetile.formats.gguf import from_gguf
from truetile.formats.synthetic import random_weight
from truetile.ops.case import same_bits

CPU = torch.device("cpu")


def layer_of(format, seed=0, depth=64):
    torch.manual_seed(seed)
    return QuantisedLinear.from_linear(torch.nn.Linear(depth, 24), format)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_a_layer_has_the_weights_that_gguf_rounds_to(format, references):
    dense, kind, x = torch.nn.Linear(64, 24), gguf.GGMLQuantizationType[format], torch.randn(2, 3, 64)
    rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(dense.weight.detach().numpy(), kind), kind))
    torch.testing.assert_close(QuantisedLinear.from_linear(dense, format)(x), x @ rounded.T + dense.bias.detach())


def test_a_layer_follows_its_input_and_compiles(anywhere):
    layer = QuantisedLinear(random_weight("Q4_K", 24, 256, torch.float32, CPU), torch.ones(24)).to(anywhere)
    for dtype in (torch.float32, torch.bfloat16):
        x, weight = torch.randn(3, 256).to(anywhere, dtype), random_weight("Q4_K", 24, 256, dtype, CPU)
        weight.words = weight.words.to(anywhere)
        weight.device = weight.words.device
        expected = linear(x, weight, torch.ones_like(x[0, :24]))
        assert same_bits(layer.to(dtype)(x), expected)
    assert same_bits(torch.compile(layer, fullgraph=True, backend="eager")(x), expected)


def test_no_label_claims_the_short_arithmetic_for_words_that_overflow_it():
    def q4_k(unit):
        blocks = torch.full((16, 144), 17 * (unit > 0), dtype=torch.uint8)
        blocks[:, :2] = torch.tensor([unit], dtype=torch.float16).view(torch.uint8)
        return from_gguf("Q4_K", blocks, 256, torch.bfloat16)

    small, large = q4_k(0.001), QuantisedLinear(q4_k(0.02))
    assert small.narrow and not q4_k(0).narrow
    loaded, sharing, words = QuantisedLinear(small), QuantisedLinear(small), small.words.clone()
    loaded.load_state_dict(large.state_dict())
    assert loaded.label.endswith("wide") and torch.equal(loaded.words, large.words)
    assert torch.equal(sharing.words, words)
    large.load_state_dict({"_extra_state": sharing.get_extra_state()}, strict=False)
    assert large.label.endswith("wide")


def test_a_layer_is_saved_loaded_and_copied(references):
    saved, other, x = layer_of("Q4_1"), layer_of("Q4_1", seed=1), torch.randn(3, 64)
    assert not same_bits(other(x), saved(x))
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    for each in (other, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert same_bits(each(x), saved(x))
    assert repr(saved) == "QuantisedLinear(in_features=64, out_features=24, bias=True, format=Q4_1)"


REFUSED = {
    "use QuantisedLinear.from_linear": lambda: QuantisedLinear(torch.ones(2, 32)),
    "cannot be rounded to 'Q4_K'": lambda: layer_of("Q4_K", depth=256),
    "multiples of 32": lambda: layer_of("Q4_0", depth=48),
    "not loaded": lambda: QuantisedLinear.from_linear(torch.nn.Linear(32, 8, device="meta")),
    "x must have shape": lambda: layer_of("Q4_0")(torch.ones(32)),
    "requires a gradient": lambda: layer_of("Q4_0")(torch.ones(64, requires_grad=True)),
    "build it as saved": lambda: layer_of("Q4_0").load_state_dict(layer_of("Q4_0", depth=96).state_dict()),
    "pass both": lambda: layer_of("Q4_0").load_state_dict({"words": layer_of("Q4_0").words}, strict=False),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(TruetileError, match=message):
        REFUSED[message]()
