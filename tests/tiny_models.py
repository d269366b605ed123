"""Small random checkpoints, written on the spot, and ways to get logits out of an engine."""

import json
import os
import random

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from truetile.engine.generation import Chunk
from truetile.engine.sampling import Sampling
from truetile.models.config import describe
from truetile.models.weights import tensor_shapes

REAL_MODEL = os.environ.get("TRUETILE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

START, END, TURN = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SETTINGS = {
    "model_type": "llama",
    "vocab_size": 263,
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "bos_token_id": START,
    "eos_token_id": END,
    "torch_dtype": "bfloat16",
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
HYBRID_MOE = HYBRID | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
PREDICTING = {"mtp_num_hidden_layers": 1}  # adds a prediction head to either


def byte_tokenizer():
    """One token a byte, then <s>, </s> and <turn>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    codec = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    codec.pre_tokenizer, codec.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    codec.add_special_tokens(["<s>", "</s>", "<turn>"])
    return codec


def write_tiny_model(folder, *, shards=1, **changes):
    """Write a complete bf16 checkpoint whose config.json is `SETTINGS` with `changes`, and return its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    settings, generator = SETTINGS | changes, torch.Generator().manual_seed(0)
    config, tensors = describe(settings), {}
    for name, shape in tensor_shapes(config.with_predictor() if config.predictor_layers else config).items():
        scales = "norm" in name and ("linear_attn" in name or not config.centred_norms)
        mean, spread = (0.0, 1.5 * shape[-1] ** -0.5) if len(shape) == 2 else (float(scales), 0.3)
        mean -= 3 * name.endswith("A_log")  # a slow decay, so that an old token's trace in the state counts
        tensors[name] = torch.empty(shape).normal_(mean, spread, generator=generator).bfloat16()
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    homes = {name: files[index % shards] if shards > 1 else "model.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def random_tokens(count, seed=0, vocabulary=256):
    return random.Random(seed).choices(range(vocabulary), k=count)


def logits_by_length(engine, token_ids, ends, *, company=0, eager=False):
    """Run a prompt in chunks that end at `ends`, and return the logits after each chunk, by that length.

    With `company`, so many other sequences share every step, and the prompt's row moves about. They decode when the
    prompt does, and otherwise some of them prefill.
    """
    runner, draw = engine._runner, random.Random(len(ends))
    run = runner.run_eagerly if eager else runner.run
    pages = runner.cache.take(len(token_ids))
    others = [runner.cache.take(min(3 * len(ends) + 9 * index, 300)) for index in range(company)]
    runner.cache._storage[:, :, list(pages)] = float("nan")  # or an earlier run's keys could stand in for missing ones
    lengths, found = [0] * company, {}
    slots = [runner.cache.states.take() for _ in range(company + 1)] if runner.cache.states.slots else []
    for layer in runner.cache.states.layers:
        layer[0][slots], layer[1][slots] = float("nan"), float("nan")

    def chunk(token_ids, start, pages, index):
        slot = slots[index] if slots else -1
        return Chunk(
            token_ids, start, pages, Sampling(), reads=slot if start else -1, writes={start + len(token_ids) - 1: slot}
        )

    for start, end in zip([0, *ends], ends, strict=False):
        chunks = []
        for index, own in enumerate(others):
            count = 1 if end - start == 1 else draw.choice((1, 1, 2, 3))
            at = lengths[index] if lengths[index] + count <= len(own) * runner.cache.page_size else 0
            chunks.append(chunk(random_tokens(count, draw.random()), at, own, index))
            lengths[index] = at + count
        row = draw.randint(0, company)
        chunks.insert(row, chunk(token_ids[start:end], start, pages, company))
        found[end] = run(chunks).logits[row].clone()
    for own in (pages, *others):
        runner.cache.give_back(own)
    runner.cache.states.give_back(slots)
    return found


def with_graphs(engine):
    """Record as a GPU does at load, with a plain call standing in for each graph. Returns the replays' results."""
    runner, replays = engine._runner, []
    runner.cache.give_back(runner.cache.take(min(runner.context, 512)))  # on the CPU, pages move as the cache grows
    runner.record(lambda work: lambda: replays.append(result := work()) or result, lambda *progress: None)
    return replays


def chunk_ends(length, size):
    return [*range(size, length, size), length]
