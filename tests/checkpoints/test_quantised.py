"""GGUF and MLX files give the logits of a plain checkpoint that holds their decoded weights."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import logits_by_length, random_tokens
from tiny_quantised import MIXTURES, quantised, tiny_gguf, write_gguf, write_tiny_mlx

import truetile
from truetile import cli
from truetile.checkpoints.locate import open_checkpoint
from truetile.errors import CheckpointError, DeviceError, InputError, UnsupportedError
from truetile.formats.packed import Packed
from truetile.models.config import describe
from truetile.models.weights import as_stored, device_bytes
from truetile.runtime.device import cpu_as

PROMPT = random_tokens(21)
MIXED = {"attn_q": "Q4_0", "blk.0.attn_k": "Q4_0", "attn_v": "F16", "ffn_up": "Q5_1", "ffn_gate_inp": "F32"}
FAMILIES = {
    "llama with 4 and 2 heads": {"attention_bias": True},
    "llama with wide heads": {"head_dim": 24, "tie_word_embeddings": True},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    **MIXTURES,
}


def logits(model, device="cpu", **options):
    engine = truetile.load(model, device=device, **options)
    return torch.stack(list(logits_by_length(engine, PROMPT, [20, 21]).values())).cpu()


def assert_alike(model, twin):
    with cpu_as(None):
        torch.testing.assert_close(logits(model), logits(twin), atol=5e-5, rtol=0)


def weights_of(model):
    with cpu_as(None):
        return truetile.load(model, device="cpu")._runner.decoder.weights


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_of_each_family(tmp_path, family):
    model = tiny_gguf(tmp_path, MIXED | {"blk.1.attn_output": "BF16"}, **FAMILIES[family])
    assert_alike(write_gguf(tmp_path / "model.gguf", *model), tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", *MIXTURES])
def test_an_mlx_folder_with_overrides(tmp_path, family):
    recipe = {"v_proj": (6, 64), "0.self_attn.k_proj": None, "down_proj": (3, 32), "gate": (8, 64), "router": (8, 32)}
    folder = write_tiny_mlx(tmp_path / "mlx", tmp_path, recipe, **FAMILIES[family])
    assert_alike(folder, tmp_path)
    assert isinstance(weights_of(folder).layers[1].down, Packed)


def test_mixed_types_with_no_head_stay_packed(tmp_path):
    types = {"attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K", "token_embd": "Q8_0"}
    sizes = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "tie_word_embeddings": True}
    metadata, tensors = tiny_gguf(tmp_path, types, **sizes)
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    assert_alike(path, tmp_path)
    weights, checkpoint = weights_of(path), open_checkpoint(path)
    assert weights.head is weights.embedding and weights.head.format.name == "Q8_0"
    assert [each.format.name for each in weights.layers[0].qkv] == ["Q4_K", "Q6_K"]
    counted = device_bytes(describe(checkpoint.config()), torch.float32, checkpoint.tensors())
    assert counted == sum(data.nbytes for _, data in tensors.values())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gguf", "mlx"])
def test_the_kernels_run_a_packed_mixture(tmp_path, device, kind):
    # Every expert is used, so that no rounding can change the routing.
    changes = MIXTURES["qwen3_moe"] | {"num_experts_per_tok": 3, "head_dim": 32}
    if kind == "gguf":
        model = write_gguf(tmp_path / "model.gguf", *tiny_gguf(tmp_path, MIXED, **changes))
    else:
        model = write_tiny_mlx(tmp_path / "mlx", tmp_path, {"v_proj": (6, 64)}, **changes)
    ours = logits(model, device, dtype="float16", cache_tokens=256, max_batch=1, chunk_tokens=32)
    with cpu_as(None):
        torch.testing.assert_close(ours, logits(tmp_path), atol=0.05, rtol=0)


@pytest.mark.parametrize("layout", ["one by one", "fused"])
def test_other_layouts_of_a_ggufs_experts(tmp_path, layout):
    metadata, tensors = tiny_gguf(tmp_path, **MIXTURES["mixtral"])
    for layer in ("blk.0", "blk.1"):
        stacks = {role: tensors.pop(f"{layer}.ffn_{role}_exps.weight")[1] for role in ("gate", "up", "down")}
        if layout == "fused":
            stacks = {"gate_up_exps": np.concatenate((stacks["gate"], stacks["up"]), 1), "down_exps": stacks["down"]}
        else:
            stacks = {f"{role}.{index}": each for role, stack in stacks.items() for index, each in enumerate(stack)}
        tensors |= {f"{layer}.ffn_{name}.weight": ("Q8_0", data) for name, data in stacks.items()}
    assert_alike(write_gguf(tmp_path / "model.gguf", metadata, tensors), tmp_path)
    if layout == "one by one":
        tensors["blk.1.ffn_up.2.weight"] = quantised("Q4_0", torch.ones(96, 64))[0]
        with pytest.raises(UnsupportedError, match=r"ffn_up\.2\.weight are quantised differently"):
            weights_of(write_gguf(tmp_path / "odd.gguf", metadata, tensors))


def test_safetensors_with_fused_experts(tmp_path):
    tiny_gguf(tmp_path, **MIXTURES["mixtral"])
    with cpu_as(None):
        expected, weights = logits(tmp_path), load_file(tmp_path / "model.safetensors")
    for layer in ("model.layers.0", "model.layers.1"):
        old = f"{layer}.block_sparse_moe"
        gate, down, up = (
            torch.stack([weights.pop(f"{old}.experts.{expert}.w{role}.weight") for expert in range(3)])
            for role in (1, 2, 3)
        )
        weights[f"{layer}.mlp.gate.weight"] = weights.pop(f"{old}.gate.weight")
        weights[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat((gate, up), 1)
        weights[f"{layer}.mlp.experts.down_proj"] = down
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    with cpu_as(None):
        assert torch.equal(logits(tmp_path), expected)


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_rope_scaling(tmp_path, kind):
    scaling = {"rope_type": kind, "factor": 8.0} | (
        {} if kind == "linear" else {"original_max_position_embeddings": 64}
    )
    if kind == "llama3":
        metadata, tensors = tiny_gguf(tmp_path, rope_scaling=scaling | {"low_freq_factor": 1, "high_freq_factor": 4})
        kept = ((64 * 500 ** -(torch.arange(8) / 8) / math.tau - 1) / 3).clamp(0, 1)
        tensors["rope_freqs.weight"] = quantised("F32", 1 / ((1 - kept) / 8 + kept))[0]
    else:
        metadata, tensors = tiny_gguf(tmp_path, rope_scaling=scaling)
        keys = {"type": kind, "factor": 8.0, "original_context_length": 64}
        metadata |= {f"llama.rope.scaling.{key}": value for key, value in keys.items()}
    assert_alike(write_gguf(tmp_path / "model.gguf", metadata, tensors), tmp_path)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_file_loads_from_any_shard(tmp_path, small_first_shard):
    write_gguf(tmp_path / "m.gguf", *tiny_gguf(tmp_path), split_max_tensors=8, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.glob("m-*.gguf"))
    assert len(shards) == 3 + small_first_shard
    assert_alike(shards[0], tmp_path)
    assert_alike(str(shards[2]), tmp_path)


@pytest.mark.usefixtures("references")
def test_a_gguf_alone_is_enough_for_the_command(tmp_path, capsys):
    path = write_gguf(tmp_path / "sha256-0123", *tiny_gguf(tmp_path))
    records = []
    for model in (path, tmp_path):
        assert (
            cli.run(["generate", str(model), "--prompt", "héllo", "--max-tokens", "6", "--json", "--device=cpu"]) == 0
        )
        records.append(json.loads(capsys.readouterr().out))
    assert records[0] == records[1]


@pytest.mark.usefixtures("references")
def test_a_gguf_with_no_tokenizer_takes_token_ids(tmp_path):
    metadata, tensors = tiny_gguf(tmp_path)
    metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key}
    path = write_gguf(tmp_path / "model.gguf", metadata | {"tokenizer.ggml.model": "none"}, tensors)
    engine, twin = (truetile.load(model, device="cpu") for model in (path, tmp_path))
    assert engine.generate([PROMPT], max_tokens=4)[0].token_ids == twin.generate([PROMPT], max_tokens=4)[0].token_ids
    with pytest.raises(InputError, match="no tokenizer"):
        engine.generate("hello")


@pytest.mark.usefixtures("references")
def test_memory_is_budgeted_by_the_packed_size(tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "model.gguf", *tiny_gguf(tmp_path))
    monkeypatch.setattr("truetile.engine.placement.Budget.working_bytes", 0)
    monkeypatch.setattr("truetile.engine.placement.free_bytes", lambda device: 2 * path.stat().st_size)
    truetile.load(path, device="cpu")
    with pytest.raises(DeviceError, match="does not fit"):
        truetile.load(tmp_path, device="cpu")
    monkeypatch.setattr("truetile.engine.placement.free_bytes", lambda device: path.stat().st_size * 3 // 4)
    with pytest.raises(DeviceError, match="does not fit"):
        truetile.load(path, device="cpu")


def test_an_mlx_model_defaults_to_the_type_of_its_scales(tmp_path):
    folder = write_tiny_mlx(tmp_path / "mlx", tmp_path, {})
    checkpoint = open_checkpoint(folder)
    assert as_stored(describe(checkpoint.config()), checkpoint.tensors()).stored_dtype == "float16"


@pytest.mark.parametrize(
    ("name", "change", "pattern"),
    [
        ("lm_head.biases", lambda tensor: None, "lacks the tensor lm_head.biases"),
        ("lm_head.scales", lambda tensor: None, "lm_head.weight is U32"),
        ("lm_head.scales", lambda tensor: tensor.byte(), "lm_head.scales is U8"),
        ("lm_head.scales", lambda tensor: tensor[1:], "lm_head has codes, scales and biases of shapes"),
        ("lm_head.weight", lambda tensor: tensor[:, :4], "lm_head has codes, scales and biases of shapes"),
        ("lm_head.biases", lambda tensor: tensor.bfloat16(), "lm_head.biases is BF16"),
    ],
)
def test_a_bad_mlx_module_is_named(tmp_path, name, change, pattern):
    path = write_tiny_mlx(tmp_path / "mlx", tmp_path, {"lm_head": (8, 32)}) / "model.safetensors"
    tensors = load_file(path)
    tensors[name] = change(tensors[name])
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises((CheckpointError, UnsupportedError), match=pattern):
        weights_of(path.parent)
