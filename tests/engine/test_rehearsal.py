"""The steps that are rehearsed at load meet every plan that a later step can pick, on any chip."""

import json
import random
from dataclasses import replace

import pytest
import torch
from processes import output_of

from truetile.arch import lookup
from truetile.checkpoints.source import silent
from truetile.engine.generation import Chunk
from truetile.engine.limits import Limits
from truetile.engine.loading import build_runner
from truetile.engine.placement import Budget
from truetile.engine.runner import step_shapes
from truetile.engine.sampling import Sampling
from truetile.formats.packed import Packed
from truetile.formats.synthetic import random_weight
from truetile.models.shapes import named_shape
from truetile.models.weights import build_weights
from truetile.planning import ceil_power_of_two
from truetile.runtime.device import cpu_as


def random_steps(count, max_batch, max_tokens, context):
    """Token counts of steps in which most runs are short."""
    draw = random.Random(0)
    for _ in range(count):
        sequences = draw.randint(1, draw.randint(1, max_batch))
        counts = [min(int(max_tokens ** draw.random() ** 3 + 0.5), context) for _ in range(sequences)]
        if sum(counts) <= max_tokens:
            yield counts


@pytest.mark.parametrize("limits", [(64, 2048, 8192), (8, 64, 21), (1, 1, 1), (4, 4, 9), (16, 16, 3)])
def test_rehearsed_steps_span_every_size_of_step(limits):
    def runs(steps):
        return {(ceil_power_of_two(len(counts)), ceil_power_of_two(max(counts))) for counts in steps}

    _, max_tokens, context = limits
    shapes, steps = list(step_shapes(*limits)), list(random_steps(3000, *limits))
    assert all(1 <= min(counts) <= max(counts) <= context and sum(counts) <= max_tokens for counts in shapes)
    assert runs(steps) <= runs(shapes)
    assert {ceil_power_of_two(sum(counts)) for counts in steps} <= {ceil_power_of_two(sum(each)) for each in shapes}


def test_warming_up_launches_every_binary_in_few_steps():
    warm, after = json.loads(output_of("-m", "warm_up"))
    assert warm["compiled"] == warm["launched"] == after["compiled"] == after["launched"] > 20
    assert warm["steps"] < 1.25 * after["steps"]  # each shape to find its kernels, and a few again to load them


def packed_layers(layers):
    """Formats differ between layers and within one, as in a real file."""

    def packed(name, rows, depth):
        format = random_weight(name, 16, 256, torch.bfloat16, torch.device("cpu")).format
        return Packed(format, (rows, depth), torch.bfloat16, torch.device("cpu"))

    for layer, name in zip(layers, ("Q4_K", "Q6_K", "Q8_0", "Q5_K"), strict=True):
        (rows, depth), down = layer.qkv[0].shape, packed(name, *layer.down.shape)
        yield replace(layer, qkv=(packed("Q4_K", rows - 512, depth), packed(name, 512, depth)), down=down)


@pytest.mark.parametrize(
    ("chip", "kind"), [("sm_90", "dense"), ("gfx1151", "dense"), ("sm_90", "sparse"), ("sm_90", "hybrid")]
)
def test_no_step_launches_a_kernel_with_constants_that_were_not_rehearsed(chip, kind):
    launching = pytest.importorskip("truetile.runtime.launch")
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 9216, "max_position_embeddings": 4096}
    config = named_shape("qwen3-8b", num_hidden_layers=4, use_sliding_window=True, max_window_layers=2, **sizes)
    if kind == "sparse":
        experts = {"num_experts": 24, "num_experts_per_tok": 3, "moe_intermediate_size": 256, "mlp_only_layers": [0]}
        config = named_shape("qwen3-30b-a3b", num_hidden_layers=4, **experts, **sizes)
    if kind == "hybrid":
        layers = {"num_hidden_layers": 2, "full_attention_interval": 2, "num_experts": 16}
        config = named_shape("qwen3.6-35b-a3b", **layers, **sizes).with_predictor()
    launched = set()

    def note(kernel, arguments, options):
        constants = (str(value) for value in arguments if value is None or isinstance(value, str))
        launched.add((kernel.fn.__name__, *constants))

    def unwritten(config, dtype, device):
        weights = build_weights(config, lambda name, place: None, dtype, device)
        return replace(weights, layers=tuple(packed_layers(weights.layers))) if kind == "sparse" else weights

    token = launching.diverted.set(note)
    try:
        with cpu_as(lookup(chip)):
            limits = Limits(max_batch=16, chunk_tokens=1024, cache_tokens=4096)
            runner = build_runner(Budget(config, torch.bfloat16, torch.device("cpu"), limits), unwritten, silent)
            pages = runner.cache.take(4096)
            runner.rehearse()
            rehearsed = set(launched)
            for index, counts in enumerate(random_steps(40 if kind == "hybrid" else 120, 16, 1024, 4096)):
                chunks = [Chunk([0] * count, 7, pages, Sampling()) for count in counts]
                runner.run(chunks if index % 3 else [*chunks[:-1], chunks[-1]._replace(sampling=None)])
            for rows in (1, 3, 17, 33, 100, 129, 256):
                runner.run([Chunk([0] * rows, 7, pages, None, scored=[0] * rows)])
            runner.run([Chunk([0], 7, pages, Sampling(temperature=1.0, min_p=0.5))] * 3)
            for rows in range(2, 17):
                runner.run(chunks := [Chunk([0], 7, pages, Sampling(), drafted=row % 3 > 0) for row in range(rows)])
                if runner.head is not None:
                    runner.head.guess(chunks)
    finally:
        launching.diverted.reset(token)
    assert len(rehearsed) > 10 and launched == rehearsed
