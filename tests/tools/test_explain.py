"""`truetile explain`: what it prints is what real calls and real steps plan."""

import json
import pkgutil
import random
import re
from collections import Counter
from functools import partial

import pytest
from planned_calls import launches_of, questions_of
from processes import output_of
from tiny_hybrids import MOE as HYBRID_MOE
from tiny_hybrids import hybrid_gguf
from tiny_models import write_tiny_model
from tiny_quantised import MIXTURES, tiny_gguf, write_gguf, write_tiny_mlx

from truetile import cli, ops, tables
from truetile.arch import CHIPS, lookup
from truetile.checkpoints.source import silent
from truetile.engine.generation import Chunk
from truetile.engine.sampling import Sampling
from truetile.formats import gguf, mlx, synthetic
from truetile.formats.packed import Packed
from truetile.models.shapes import SHAPES
from truetile.planning import PLANNERS
from truetile.tools.explain import formats, report, text
from truetile.tools.explain.call import parse
from truetile.tools.explain.calls import CALLS, Attention, Embed, Gate, Linear, Moe, Norm, Rope, Sample
from truetile.tools.explain.delta_net import DeltaNet
from truetile.tools.named_models import load_named

ROPE = "rope tokens=4096 q_heads=32 kv_heads=8 head_size=128"
HEAD = "linear rows=1 columns=248320 depth=2048 format=affine4"
MOE = "moe tokens=128 experts=256 top_k=8 hidden=2048 intermediate=512 format=q4_k"
ATTENTION = "attention queries=4096 q_heads=32 kv_heads=8 head_size=128"


@pytest.fixture
def explain(capsys):
    def run(words):
        capsys.readouterr()
        assert cli.run(["explain", *words.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def random_calls(draw):
    def size(most):
        return int(2 ** draw.uniform(0, most))

    def sometimes():
        return draw.random() < 0.25

    def format():
        return draw.choice(["dense", "dense", "q4_k", "affine4"])

    typed = {"dtype": draw.choice(["bfloat16", "bfloat16", "float16", "float32"])}
    head, kv_heads = draw.choice([20, 64, 128, 192, 256]), draw.randint(1, 4)
    heads = {"q_heads": kv_heads * draw.choice([1, 3, 8]), "kv_heads": kv_heads, "head_size": head}
    yield Rope(tokens=size(13), rotary_size=draw.choice([16, head]), cache=sometimes(), **heads, **typed)
    yield Norm(rows=size(6), width=size(15), **typed)
    yield Gate(tokens=size(6), groups=size(2), width=size(12), shared=sometimes(), **typed)
    yield Embed(tokens=size(6), hidden=256 * size(4), format=format(), **typed)
    yield Sample(rows=size(4), vocabulary=size(18))

    columns = draw.choice([1, 16, 16]) * size(10)
    yield Linear(rows=size(12), columns=columns, depth=draw.choice([1, 4, 8]) * size(8), residual=sometimes(), **typed)
    pair = {"paired": True, "up_format": format()} if draw.random() < 0.4 else {"float32_out": sometimes()}
    yield Linear(rows=size(13), columns=columns, depth=256 * size(5), format=format(), **pair, **typed)

    routing = {"tokens": size(12), "experts": draw.randint(4, 70), "top_k": draw.randint(1, 4)}
    yield Moe(hidden=4 * size(8), intermediate=4 * size(8), **routing, **typed)
    named = {key: format() for key in ("format", "up_format", "down_format", "router_format")}
    yield Moe(hidden=256 * size(2), intermediate=256 * size(2), **named, **routing, **typed)

    for form in (
        {"layout": draw.choice(["bshd", "bhsd"]), "padded": sometimes(), "bias": sometimes()},
        {"layout": "ragged"},
        {"layout": draw.choice(["bshd", "ragged"]), "page_size": draw.choice([5, 16, 128])},
    ):
        if sometimes():
            form |= {name: sometimes() for name in ("soft_cap", "alibi_slopes", "sinks")} | {"window": 64 * sometimes()}
        lengths = {"batch": size(3), "queries": size(12), "keys": size(12), "value_size": draw.choice([head, 128])}
        yield Attention(causal=draw.choice([None, True, False]), **form, **lengths, **heads, **typed)

    layer = {"key_heads": kv_heads, "value_heads": 2 * kv_heads, "key_size": head, "value_size": size(8)}
    yield DeltaNet(batch=size(3), queries=draw.choice([1, 5]), tiled_heads=sometimes(), **layer, **typed)


def explained(calls):
    """As `questions_of` gives them, from the reports of some calls."""
    return [
        (launch["planner"], launch["problem"], {name: v for name, v in launch["plan"].items() if name != "kernel"})
        for call in calls
        for launch in call["launches"] * call.get("count", 1)
    ]


def recorded(questions):
    return [(op, tables.record(problem), tables.record(plan, whole=True)) for op, problem, plan in questions]


@pytest.mark.parametrize(("rows", "field", "default"), [(512, "relays", False), (1, "run", 1)])
def test_a_loser_names_a_field_that_is_at_its_default(rows, field, default):
    call = Linear(rows=rows, columns=6144, depth=4096, format="q4_k")
    (launch,) = report.explain_call(call, CHIPS["sm_90"])["launches"]
    assert launch["plan"] | {field: default} in [other["plan"] for other in launch["others"]]


@pytest.mark.parametrize("chip", ["gfx942", "gfx1151", "gfx1250", "sm_90"])
def test_a_real_call_asks_the_same_questions_and_gets_the_same_plans(chip):
    arch, draw = CHIPS[chip], random.Random(chip)
    unpacked_in_runs = Linear(rows=2048, columns=36_000, depth=4096, format="q4_k", paired=True, up_format="dense")
    fp8 = Attention(queries=1, keys=40, q_heads=2, head_size=64, page_size=16, fp8=True)
    for call in [unpacked_in_runs, fp8, *(call for _ in range(12) for call in random_calls(draw))]:
        said, asked = report.explain_call(call, arch), questions_of(call, arch)
        assert explained([said]) == recorded(dict.fromkeys(asked) if call.op == "linear" else asked), call
        assert all(launch["why"] and all(other["why"] for other in launch["others"]) for launch in said["launches"])
        assert list(text.lines(said | {"arch": report.chip(chip)[1]}))
        assert parse(CALLS[call.op], call.op, str(call).split()[1:]) == call


def test_every_op_planner_and_format_is_known():
    assert set(CALLS) == {module.name for module in pkgutil.iter_modules(ops.__path__) if module.ispkg}
    asked = {each.planner.op for call in random_calls(random.Random(0)) for each in call.questions(CHIPS["gfx942"])}
    assert asked == {op for op, planner in PLANNERS.items() if planner.candidates.__module__.startswith("truetile.")}
    blocks = {name.lower(): gguf.TYPES[name].block for name in synthetic.NAMES if name in gguf.TYPES}
    blocks |= {f"affine{bits}_g{size}": size for bits in mlx.BITS for size in mlx.GROUP_SIZES}
    assert formats.BLOCKS == blocks | {"dense": 1}


def _windowed(folder):
    return write_tiny_model(folder, model_type="qwen3", use_sliding_window=True, max_window_layers=1, head_dim=16)


def _mixed_gguf(folder):
    write_gguf(folder / "m.gguf", *tiny_gguf(folder / "twin", {"attn_v": "Q4_0", "ffn_up": "F16"}))
    return folder / "m.gguf"


def _mlx_mixture(folder):
    write_tiny_mlx(folder / "mlx", folder / "twin", {"q_proj": None, "k_proj": None}, **MIXTURES["qwen3_moe"])
    return folder / "mlx"


def _hybrid_gguf(folder):
    return write_gguf(folder / "m.gguf", *hybrid_gguf(folder, **HYBRID_MOE))


def _segmented_random(folder):
    """Q is wide enough to be one chain, and K and V are summed in segments, so Q is not joined to them."""
    return "random:small:Q4_K_M"


def _mixed_random(folder):
    """V's format is not Q's and K's. On Hopper, a few rows run all three in one launch."""
    return "random:narrow:Q4_K_M"


@pytest.mark.parametrize(
    ("write", "chip"),
    [
        *((write, "gfx1151") for write in (_windowed, _mixed_gguf, _mlx_mixture, _hybrid_gguf, _segmented_random)),
        (_segmented_random, "sm_90"),
        (_mixed_random, "sm_90"),
    ],
)
def test_a_real_engine_plans_the_steps_that_are_explained(write, chip, tmp_path, monkeypatch):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 512, "hidden_size": 1024}
    small = sizes | {"model_type": "qwen3", "vocab_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    monkeypatch.setitem(SHAPES, "small", small)
    monkeypatch.setitem(SHAPES, "narrow", small | {"num_attention_heads": 6, "head_dim": 128})
    monkeypatch.setattr(Packed, "fill", lambda self, split: self)
    path, arch, loaded = str(write(tmp_path)), CHIPS[chip], []
    launches_of(lambda: loaded.append(load_named(path, device="cpu", cache_tokens=640)), arch)
    runner = loaded[0]._runner
    launches_of(lambda: runner.record(lambda work: work, silent), arch)  # as on a GPU, where short steps are padded
    pages = runner.cache.take(runner.context)
    for step, tokens, count in (("prefill", 40, 1), ("prefill", min(runner.context, 600), 1), ("decode", 1, 3)):
        chunks = [Chunk([0] * tokens, 0, pages, Sampling())] * count
        asked = questions_of(partial(runner.launch, chunks), arch)
        said = report.explain_model(path, [f"tokens={runner.context if count > 1 else tokens}", "batch=3"], arch)
        found = (explained(said["steps"][step]["calls"]), recorded(asked))
        # The page table's width follows the cache's size, and no paged plan follows that.
        ours, real = (Counter(re.sub(r'"keys": \d+', "", json.dumps(each)) for each in side) for side in found)
        assert ours == real
    if write is _mixed_random:
        assert {call["name"] for call in said["steps"]["decode"]["calls"]} & {"qk", "v", "qkv"} == {"qkv"}


def test_the_five_rules_show_in_json(explain):
    few, many = (explain(f"{ROPE.replace('4096', tokens)} --arch gfx942") for tokens in ("4096", "8192"))
    assert (few["plan"]["grid"], many["plan"]["grid"], few["evidence"]) == ("heads", "tokens", "borrowed")
    assert "512 token blocks do not fill 304" in next(o["why"] for o in few["others"] if o["plan"]["grid"] == "tokens")
    assert explain(f"{ROPE} --arch gfx942 --compute-units 80")["plan"]["grid"] == "tokens"
    assert explain(f"{ROPE} --arch sm_90")["evidence"] == "measured"
    heads = [explain(f"{HEAD.replace('rows=1', f'rows={rows}')} --arch gfx1151")["plan"] for rows in (1, 4, 4096)]
    assert [plan["column_tile"] for plan in heads[:2]] == [16, 128] and heads[2]["row_tile"] > 16
    tiles = [explain(f"{MOE.replace('128', tokens)} --arch gfx1151")["plan"]["row_tile"] for tokens in ("128", "4096")]
    assert tiles == [16, 128]
    dense = explain(f"{ATTENTION} --arch gfx1250")
    assert (dense["plan"]["pipeline"], dense["plan"]["chiplets"]) == ("descriptors", 8)
    assert list(dense["ruled_out"]) == ["scheduled"]
    assert explain(f"{ATTENTION} page_size=16 --arch gfx1100")["plan"]["page_aligned"]


@pytest.mark.parametrize(
    ("chip", "installed", "assumed", "hint"),
    [("gfx1151", (3, 6), "3.6", ""), ("gfx1151", None, "3.9", ".cs"), ("gfx1250", (3, 6), "3.9", ".cs"),
     ("gfx1030", (3, 9), "3.8", "")],
)  # fmt: skip
def test_a_chip_is_seen_as_the_installed_triton_sees_it_if_that_can(chip, installed, assumed, hint, monkeypatch):
    monkeypatch.setattr(tables, "installed_triton", lambda: installed)
    arch, described = report.chip(chip)
    assert (described["triton"], arch.stream_hint) == (assumed, hint)


def test_ops_and_plain_models_need_neither_torch_nor_triton(tmp_path):
    (tmp_path / "config.json").write_text((write_tiny_model(tmp_path / "whole") / "config.json").read_text())
    subjects = [ROPE, HEAD, MOE, ATTENTION, "norm width=64", "embed hidden=64", "sample vocabulary=9", str(tmp_path)]
    code = f"""
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from truetile import cli
sys.exit(any(cli.run(["explain", *words.split(), "--arch", "gfx1152"]) for words in {subjects}))
"""
    said = output_of("-c", code)
    assert said.count("gfx1152 (not in the chip table") == len(subjects)
    assert all(words in said for words in ("grid=tokens", "  lost  ", "  evidence  borrowed", "qkv, 2 a step"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("rope tokens=4", "needs q_heads, kv_heads, head_size"),
        (f"{ROPE} heads=3", "does not take 'heads=3': give tokens="),
        (f"{ROPE} cache", "does not take 'cache'"),
        (f"{ROPE} tokens=2", "twice"),
        (f"{ROPE} rotary_size=130", "at most head_size"),
        (f"{ROPE} cache=maybe", "true or false"),
        (f"{ROPE} dtype=int8", "bfloat16 or float16 or float32"),
        *((f"norm width={value}", "whole number from 1") for value in ("0", "-1", "1.5", "", "9" * 5000, "²")),
        (HEAD.replace("affine4", "awq"), "'awq' is not supported"),
        (HEAD.replace("2048", "100"), "multiple of 64"),
        (f"{HEAD} up_format=q4_k", "paired=true"),
        (f"{HEAD} paired=true residual=true", "no residual"),
        (MOE.replace("256", "4"), "at most experts"),
        (ATTENTION.replace("=8", "=5"), "multiple of kv_heads"),
        (f"{ATTENTION} fp8=true", "page_size="),
        (f"{ATTENTION} page_size=16 bias=true", "dense batches"),
        ("delta_net key_heads=2 value_heads=3 key_size=8", "multiple of key_heads"),
        ("matmul rows=1", "neither an op nor a model"),
        ("./absent", "check the path"),
        ("./absent rows=1", "[tokens=]"),
        (f"{ROPE} --arch H100", "'H100' is not supported"),
        (f"{ROPE} --compute-units 0", "--compute-units"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_words_get_one_line(words, cause, capsys):
    assert cli.run(["explain", "--arch", "gfx1151", *words.split()]) != 0
    out, error = capsys.readouterr()
    assert not out and cause in error and error.count("\n") == 1 and len(error) < 400


def test_without_a_name_the_chip_is_this_machines(explain, monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert cli.run(["explain", *ROPE.split()]) == 1 and "--arch" in capsys.readouterr().err
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("truetile.runtime.device.chip_of", lambda index: lookup("gfx1100", 84))
    assert explain(ROPE)["arch"]["compute_units"] == 84
