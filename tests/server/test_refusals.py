"""Bad requests get OpenAI's error shape, and name their field."""

import json
import threading
from contextlib import closing

import openai
import pytest
from serving import Endpoint, serving, wait_for
from tiny_models import SETTINGS, edit_json, write_tiny_model

import truetile
from truetile.engine.api import load_random
from truetile.models.config import describe
from truetile.server.bodies import MOST_BYTES

HELLO = [{"role": "user", "content": "Hello"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}, "/tokenize": {"prompt": "a"}, "/detokenize": {}}

WRONG_IN_BOTH = {
    "max_tokens": [-1, 1.5, "5", True, 600, 10**30],
    "n": [0, 129, 65],
    "temperature": [-1, "hot", 1e39, 10**400, True],
    "top_p": [0, 2],
    "top_k": [-2, 2**40],
    "min_p": [2],
    "seed": [2**63, 0.5],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [[1], {"a": 1}, {"-1": 1}, {"263": 1}, {"1": 101}, {"1": "1"}, dict.fromkeys(range(2000), 1)],
    "stop": [5, "", ["a"] * 65],
    "stream": ["yes", 1],
    "stream_options": [{"include_usage": True}, []],
    "tools": [[{"type": "function", "function": {"name": "f"}}]],
    "tool_choice": ["required"],
    "response_format": [{"type": "json_object"}],
    "temprature": [1],
}
WRONG = [
    *(
        (path, {name: value}, name)
        for name, values in WRONG_IN_BOTH.items()
        for value in values
        for path in (COMPLETIONS, CHAT)
    ),
    *(
        (COMPLETIONS, {"prompt": each}, "prompt")
        for each in (None, 5, "", [], [[]], [263], [-1], [1.0], [True], [1, "a"])
    ),
    (COMPLETIONS, {"prompt": ["fine", [2**70]]}, "prompt"),
    (COMPLETIONS, {"prompt": "x" * 512}, "prompt"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"logprobs": True}, "logprobs"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"stop": ["a", 1]}, "stop[1]"),
    (COMPLETIONS, {"stream": True, "stop": ""}, "stop"),
    (COMPLETIONS, {"stream": True, "stream_options": {"other": 1}}, "stream_options.other"),
    *((CHAT, {"messages": each}, "messages") for each in (None, [], "Hello", HELLO * 50)),
    (CHAT, {"messages": ["Hello"]}, "messages[0]"),
    (CHAT, {"messages": [*HELLO, {"role": "tool", "content": ""}]}, "messages[1].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
    (CHAT, {"messages": [HELLO[0] | {"tool_calls": [{}]}]}, "messages[0].tool_calls"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
    (CHAT, {"chat_template_kwargs": {"bos_token": "x"}}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"x": {}}}, "chat_template_kwargs"),
    (CHAT, {"chat_template": "{{ 7 * 7 }}"}, "chat_template"),
    ("/tokenize", {"messages": HELLO}, "prompt"),
    ("/tokenize", {"prompt": None, "messages": HELLO, "add_special_tokens": True}, "add_special_tokens"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


def error_of(outcome, status=400):
    assert outcome[0] == status, outcome
    error = outcome[1]["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "\n" not in error["message"] and len(error["message"]) <= 400
    return error


def test_each_wrong_field_is_named_and_disturbs_no_open_stream(served):
    options = {"seed": 0, "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    bystander = served.complete(stream=True, **options)
    for path, changes, param in WRONG:
        error = error_of(served.fetch(path, GOOD[path] | changes))
        assert error["type"] == "invalid_request_error" and param in error["message"], changes
        assert error["param"] == param or error["code"] == "context_length_exceeded", changes
    assert "".join(chunk.choices[0].text for chunk in bystander) == served.complete(**options).choices[0].text


@pytest.mark.parametrize("kind", ["image_url", "video_url"])
def test_a_part_that_is_not_text_is_named(served, kind):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"url": "data:,"}}]
    error = error_of(served.fetch(CHAT, GOOD[CHAT] | {"messages": [{"role": "user", "content": parts}]}))
    assert f"a part of type '{kind}', which is not supported" in error["message"]


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b'"a"', b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 100_000],
    ids=lambda content: ascii(content[:20]),
)
def test_a_body_that_is_no_json_object(served, content):
    assert "JSON" in error_of(served.fetch(COMPLETIONS, content))["message"]


def test_fields_that_ask_for_nothing_pass(served):
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "audio": None, "user": "someone"}
    assert served.fetch(CHAT, {"messages": HELLO, "max_tokens": 1, "top_k": -1, "stop": None, **idle})[0] == 200


def test_the_context_may_be_filled_and_no_more(served):
    assert served.complete("x" * 510, max_tokens=2).usage.prompt_tokens == 510
    with pytest.raises(openai.BadRequestError, match=r"510 tokens.*3 more.*512") as caught:
        served.complete("x" * 510, max_tokens=3)
    assert caught.value.code == "context_length_exceeded"


def test_an_unknown_model_path_or_method(served):
    assert error_of(served.fetch(COMPLETIONS, {"prompt": "a", "model": "x" * 999}), 404)["code"] == "model_not_found"
    assert error_of(served.fetch("/v1/models/other"), 404)["param"] == "model"
    assert "/v1/embeddings" in error_of(served.fetch("/v1/embeddings", {}), 404)["message"]
    assert "GET" in error_of(served.fetch(COMPLETIONS), 405)["message"]


def test_a_wrong_method_is_told_the_right_one(served):
    with closing(served.send(COMPLETIONS)) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("Allow")) == (405, "POST")


def test_the_limit_on_a_body_holds_with_or_without_its_length(served):
    largest = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(MOST_BYTES)
    assert served.fetch(COMPLETIONS, largest)[0] == 200
    for content in (largest + b" ", iter([largest, b" "])):
        assert f"{MOST_BYTES:,}" in error_of(served.fetch(COMPLETIONS, content), 413)["message"]


def test_large_bodies_are_tokenized_in_turn_and_hold_up_no_small_one(served, monkeypatch):
    encode, entered, released = served.engine.tokenizer.encode, [], threading.Event()

    def slow(text, raw):
        if text == "large":
            entered.append(text)
            released.wait(60)
        return encode(text, raw=raw)

    monkeypatch.setattr(served.engine.tokenizer, "encode", slow)
    large = [served.send("/tokenize", b'{"prompt": "large"}'.ljust(2**18)) for _ in range(3)]
    wait_for(lambda: entered)
    assert served.complete(max_tokens=1).usage.completion_tokens == 1 and len(entered) == 1
    released.set()
    assert [json.load(connection.getresponse())["count"] for connection in large] == [5] * 3


def test_a_key_guards_everything_but_health(engine):
    with serving(engine, key="sesame") as served:
        assert served.complete(max_tokens=1).usage.completion_tokens == 1
        assert served.fetch("/health") == (200, {"status": "ok"})
        for path, body in [*GOOD.items(), ("/metrics", None), ("/v1/models", None), ("/elsewhere", None)]:
            for value in (None, "sesame", "Bearer ", "Bearer sesam", "Basic sesame", "Bearer sésame"):
                outcome = served.fetch(path, body, {} if value is None else {"Authorization": value})
                assert error_of(outcome, 401)["code"] == "invalid_api_key"
        with pytest.raises(openai.AuthenticationError):
            Endpoint(served.url, "other").complete()


@pytest.mark.parametrize(
    ("template", "cause"), [(None, "/v1/completions"), ("{{ raise_exception('roles must alternate') }}", "alternate")]
)
def test_a_chat_that_the_template_cannot_render(tmp_path, references, template, cause):
    edit_json(write_tiny_model(tmp_path) / "tokenizer_config.json", chat_template=template)
    with serving(truetile.load(tmp_path, device="cpu")) as served:
        error = error_of(served.fetch(CHAT, GOOD[CHAT]))
    assert error["param"] == "messages" and cause in error["message"]


def test_a_model_without_a_tokenizer_takes_only_token_ids(references):
    with serving(load_random(describe(SETTINGS), device="cpu")) as served:
        (choice,) = served.complete([1, 2], max_tokens=3, echo=True, extra_body={"return_token_ids": True}).choices
        assert (choice.text, len(choice.token_ids)) == ("", 3)
        for changes in ({"prompt": "a"}, {"stop": "a"}, {"logprobs": 0}):
            error = error_of(served.fetch(COMPLETIONS, {"prompt": [1]} | changes))
            assert error["param"] in changes and "tokenizer" in error["message"]
