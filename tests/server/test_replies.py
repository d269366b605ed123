"""What OpenAI's own client gets, held against the engine called directly."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families
from serving import NAME, serving
from tiny_models import END, START, TURN, byte_tokenizer, edit_json, logits_by_length, write_tiny_model
from tokenizers import decoders, models, pre_tokenizers, processors

import truetile

IDS = {"return_token_ids": True}


def favouring(text):
    """A bias under which a sampled reply is a jumble of the bytes of `text`."""
    return {str(token): 100 for token in byte_tokenizer().encode(text).ids}


def test_the_model_is_listed(served):
    (listed,) = served.client.models.list()
    assert (listed.id, listed.root, listed.max_model_len) == (NAME, NAME, 512)
    assert served.client.models.retrieve(NAME) == listed


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.7, "seed": -5},
        {"temperature": 1.5, "top_k": 3, "seed": 1},
        {"temperature": 1, "min_p": 0.3, "seed": 1},
        {"temperature": 0, "repetition_penalty": 3},
        {"temperature": 0, "presence_penalty": -2},
        {"temperature": 0, "frequency_penalty": -2},
        {"temperature": 0, "logit_bias": {7: 100}},
    ],
    ids=str,
)
def test_both_endpoints_give_what_the_engine_gives(served, engine, options):
    expected = engine.generate("Once", raw=True, max_tokens=12, **options)
    reply = served.complete("Once", max_tokens=12, extra_body=options | IDS)
    (choice,) = Completion.model_validate(reply.to_dict()).choices
    assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
    assert (choice.finish_reason, reply.model) == (expected.finish_reason, NAME)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (4, 4 + len(expected.token_ids))
    assert reply.system_fingerprint == f"fp_{engine.fingerprint}"

    expected = engine.generate("Hello", max_tokens=12, **options)
    reply = served.chat("Hello", max_completion_tokens=12, extra_body=options | IDS)
    (choice,) = ChatCompletion.model_validate(reply.to_dict()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.token_ids, reply.usage.prompt_tokens) == (expected.token_ids, len(expected.prompt_token_ids))


def test_choices_run_through_n_for_each_prompt(served, engine):
    prompts, seeds = ["ab", [5, 6, 7]], (2**63 - 1, -(2**63))
    reply = served.complete(prompts, n=2, seed=seeds[0], max_tokens=5, extra_body=IDS)
    alone = itertools.product(prompts, seeds)
    expected = [engine.generate([each], raw=True, max_tokens=5, temperature=1, seed=seed)[0] for each, seed in alone]
    assert [(each.index, each.token_ids) for each in reply.choices] == list(enumerate(e.token_ids for e in expected))
    assert reply.usage.prompt_tokens == 5


def test_defaults_are_openais(served):
    first, second = (served.complete(extra_body={"ignore_eos": True} | IDS).choices[0] for _ in range(2))
    assert len(first.token_ids) == 16 and first.token_ids != second.token_ids
    assert served.chat("x" * 485, extra_body={"ignore_eos": True}).usage.total_tokens == 512


def test_the_end_token_stops_a_reply_unless_ignored(served):
    ending = {"logit_bias": {str(END): 100}, "max_tokens": 3}
    stopped, ignored = (served.complete(**ending, extra_body={"ignore_eos": flag}) for flag in (False, True))
    assert (stopped.choices[0].finish_reason, stopped.choices[0].text, stopped.usage.completion_tokens) == (
        "stop",
        "",
        1,
    )
    assert (ignored.choices[0].finish_reason, ignored.usage.completion_tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("script", "stop"), [("ab", "aab"), ("é\n", ["é\n", "\n\n\n"]), ("日\u2028", None), ('😀"\\\r', "\r\r"), ("ก", "ก")]
)
def test_streamed_equals_unstreamed(served, script, stop):
    options = {"n": 3, "seed": 0, "temperature": 6, "max_tokens": 24, "logit_bias": favouring(script)}
    uncut = served.complete(script, **options)
    options |= {"stop": stop, "echo": True, "logprobs": 2}
    whole = served.complete(script, **options)
    *chunks, last = served.complete(script, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1 and not any(chunk.usage for chunk in chunks)
    for choice, full in zip(whole.choices, uncut.choices, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        stops = [stop] if isinstance(stop, str) else stop or []
        end = min((full.text.index(each) for each in stops if each in full.text), default=None)
        assert "".join(part.text for part in own) == choice.text == script + full.text[:end]
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for field in ("tokens", "text_offset"):
            streamed = [item for part in own for item in getattr(part.logprobs, field)]
            assert streamed == getattr(choice.logprobs, field)
    assert stop is None or "stop" in [choice.finish_reason for choice in whole.choices]


def test_a_streamed_chat_adds_up_in_the_clients_own_accumulator(served):
    options = {"n": 2, "seed": 3, "max_tokens": 20, "logit_bias": favouring("aé"), "logprobs": True, "top_logprobs": 2}
    whole = served.chat(**options)
    messages = [{"role": "user", "content": "Hello"}]
    with served.client.chat.completions.stream(model=NAME, messages=messages, **options) as stream:
        chunks = [ChatCompletionChunk.model_validate(each.chunk.to_dict()) for each in stream if each.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert len(chunks) == 40
    for streamed, choice in zip(joined.choices, whole.choices, strict=True):
        assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
        data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
        assert data.decode(errors="replace") == choice.message.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_the_prompt(served, engine, max_tokens):
    token_ids = [START, *engine.tokenizer.encode("aé b", raw=True)]
    (choice,) = served.complete([token_ids], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0).choices
    found, count = choice.logprobs, len(token_ids)
    assert choice.text.startswith("aé b") and len(found.tokens) == count + max_tokens
    assert found.tokens[:count] == ["<s>", "a", r"bytes:\xc3", r"bytes:\xa9", " ", "b"]
    assert found.text_offset == [0, 0, 1, 1, 2, 3, 4][: count + max_tokens]
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    for length, logits in logits_by_length(engine, token_ids, range(1, count)).items():
        expected = torch.log_softmax(logits.double(), -1)
        assert found.token_logprobs[length] == pytest.approx(expected[token_ids[length]].item(), abs=1e-4)
        assert max(found.top_logprobs[length].values()) == pytest.approx(expected.max().item(), abs=1e-4)
        assert found.top_logprobs[length][found.tokens[length]] == found.token_logprobs[length]


def test_concurrent_clients_each_get_their_own_reply(served):
    def reply(seed):
        chunks = served.complete(f"client {seed}", seed=seed, max_tokens=10, stream=True, extra_body=IDS)
        return [token for chunk in chunks for token in chunk.choices[0].token_ids]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == list(map(reply, range(8)))


def test_a_repeated_prompt_reports_its_cached_tokens(served):
    usages = [served.complete("cached " * 6, max_tokens=1).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32]


def test_a_stream_is_plain_server_sent_events(served):
    status, text = served.fetch("/v1/completions", {"prompt": "a", "max_tokens": 0, "stream": True, "logprobs": None})
    chunk, done, rest = text.split("\n\n")
    assert (status, done, rest) == (200, "data: [DONE]", "")
    assert json.loads(chunk.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"


def test_messages_are_data(served):
    parts = [{"type": "text", "text": "{{ 7 * 7 }}"}, {"type": "text", "text": "{% raw %}"}]
    returned = {"role": "assistant", "content": "{{ bos_token }}", "refusal": None, "annotations": []}
    messages = [{"role": "developer", "content": parts}, returned]
    _, found = served.fetch("/tokenize", {"messages": messages})
    _, back = served.fetch("/detokenize", {"tokens": found["tokens"]})
    turns = "<turn>system\n{{ 7 * 7 }}\n{% raw %}</s><turn>assistant\n{{ bos_token }}</s>"
    assert back["prompt"] == f"<s>{turns}<turn>assistant\n"
    assert served.chat(messages, max_tokens=1).usage.prompt_tokens == found["count"]


def test_no_prompt_gains_its_start_token_twice_and_a_template_gets_its_switches(tmp_path, references):
    codec = byte_tokenizer()
    codec.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    codec.save(str(write_tiny_model(tmp_path) / "tokenizer.json"))
    edit_json(
        tmp_path / "tokenizer_config.json", chat_template="<s>{{ '<turn>' if thinking }}{{ messages[0].content }}"
    )
    (a,), messages = byte_tokenizer().encode("a").ids, [{"role": "user", "content": "a"}]
    with serving(truetile.load(tmp_path, device="cpu")) as served:
        for body, expected in [
            ({"prompt": "a"}, [START, a]),
            ({"prompt": "<s>a"}, [START, a]),
            ({"prompt": "<s>" + "a" * 5000}, [START, *[a] * 5000]),
            ({"prompt": "a", "add_special_tokens": False}, [a]),
            ({"messages": messages}, [START, a]),
            ({"messages": messages, "chat_template_kwargs": {"thinking": True}}, [START, TURN, a]),
        ]:
            assert served.fetch("/tokenize", body)[1]["tokens"] == expected
        assert [served.complete(each, max_tokens=1).usage.prompt_tokens for each in ("a", "<s>a", [a])] == [2, 2, 1]
        assert served.chat("a", max_tokens=1).usage.prompt_tokens == 2


def test_a_completion_keeps_the_space_that_sentencepiece_drops_from_a_reply(tmp_path, references):
    codec = tokenizers.Tokenizer(models.WordLevel({"a": 0, "▁b": 1}, "a"))
    codec.pre_tokenizer, codec.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    codec.save(str(write_tiny_model(tmp_path) / "tokenizer.json"))
    options = {"logit_bias": {"1": 100}, "max_tokens": 2}
    with serving(truetile.load(tmp_path, device="cpu")) as served:
        (choice,) = served.complete("b", echo=True, logprobs=0, **options).choices
        assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == ("b b b", [" b"] * 3, [0, 1, 3])
        assert served.chat("b", **options).choices[0].message.content == "b b"


def test_metrics_count_what_was_served(served):
    def read():
        families = text_string_to_metric_families(served.fetch("/metrics")[1])
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    before = read()
    served.complete("abc", n=2, max_tokens=4, extra_body={"ignore_eos": True})
    served.fetch("/v1/completions", b"{")
    after = read()
    expected = {
        ("truetile_generated_tokens_total",): 8,
        ("truetile_responses_total", "400"): 1,
        ("truetile_first_token_seconds_count",): 1,
        ("truetile_request_seconds_count",): 1,
    }
    assert {key: after[key] - before.get(key, 0) for key in expected} == expected
    assert after["truetile_free_pages",] == after["truetile_pages",] > 0
