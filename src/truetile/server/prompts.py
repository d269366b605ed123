"""From a request's body to what the engine is asked. This may take long, so it runs beside the event loop."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from truetile.checkpoints.folder import one_line
from truetile.checkpoints.tokenizer import Tokenizer
from truetile.engine.api import Engine
from truetile.engine.sampling import Sampling
from truetile.errors import CheckpointError, InputError
from truetile.server.bodies import ChatBody, CompletionBody, DetokenizeBody, Generating, Message, TokenizeBody
from truetile.server.errors import ApiError, blaming_a_field

_COMPLETION_TOKENS = 16  # OpenAI's default


def completion_choices(engine: Engine, body: CompletionBody) -> list[dict[str, Any]]:
    """The arguments of `Engine.submit` for each choice: `n` for the first prompt, then `n` for the next."""
    if body.logprobs is not None:
        _tokenizer(engine, "logprobs")
    prompts = [_text(engine, each) if isinstance(each, str) else each for each in body.prompt]
    more = {"raw": True, "logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
    return _choices(engine, body, "prompt", prompts, _COMPLETION_TOKENS, more)


def chat_choices(engine: Engine, body: ChatBody) -> list[dict[str, Any]]:
    prompt = _conversation(engine, body.messages, body.chat_template_kwargs)
    more = {"logprobs": body.top_logprobs if body.logprobs else None}
    return _choices(engine, body, "messages", [prompt], engine.context, more)


def tokenize(engine: Engine, body: TokenizeBody) -> dict[str, Any]:
    if body.prompt is None:
        token_ids = _conversation(engine, body.messages or [], body.chat_template_kwargs)
    else:
        token_ids = _text(engine, body.prompt, body.add_special_tokens)
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": engine.context}


def detokenize(engine: Engine, body: DetokenizeBody) -> dict[str, Any]:
    _expect_in_vocabulary(engine, "tokens", body.tokens)
    return {"prompt": _tokenizer(engine, "tokens").codec.decode(body.tokens, skip_special_tokens=False)}


def _choices(
    engine: Engine, body: Generating, param: str, prompts: Sequence[list[int]], usual: int, more: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if body.stop:
        _tokenizer(engine, "stop")
    seed = secrets.randbits(63) if body.seed is None else body.seed
    values: dict[str, Any] = {field.name: getattr(body, field.name) for field in fields(Sampling)} | {"seed": seed}
    try:
        first = Sampling(**values)
    except InputError as error:
        raise blaming_a_field(error) from None
    samplings = [first, *(replace(first, seed=(seed + step + 2**63) % 2**64 - 2**63) for step in range(1, body.n))]
    choices = []
    for prompt in prompts:
        if not prompt:
            raise ApiError(f"{param} has no tokens: give at least one", param)
        _expect_in_vocabulary(engine, param, prompt)
        try:
            engine.config.expect_text(param, prompt)
        except InputError as error:
            raise ApiError(str(error), param) from None
        room = engine.context - len(prompt)
        count = max(min(usual, room), 1) if body.max_tokens is None else body.max_tokens
        if count > room:
            raise ApiError(
                f"{param} has {len(prompt):,} tokens, max_tokens asks for {count:,} more, and the context holds "
                f"{engine.context:,}: lower one of them",
                param,
                code="context_length_exceeded",
            )
        shared = {"prompt": prompt, "max_tokens": count, "stop": body.stop, "ignore_eos": body.ignore_eos, **more}
        choices += [shared | {"sampling": sampling} for sampling in samplings]
    return choices


def _text(engine: Engine, text: str, special: bool = True) -> list[int]:
    tokenizer = _tokenizer(engine, "prompt")
    try:
        return tokenizer.encode(text, raw=True) if special else tokenizer.encode_bare(text)
    except InputError as error:
        raise ApiError(str(error), "prompt") from None


def _conversation(engine: Engine, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
    tokenizer = _tokenizer(engine, "messages")
    if tokenizer.chat is None:
        raise ApiError("messages need a chat template, and this model has none: use /v1/completions", "messages")
    try:
        text = tokenizer.chat.render([message.for_template() for message in messages], variables)
    except InputError as error:
        raise ApiError(f"chat_template_kwargs: {error}", "chat_template_kwargs") from None
    except CheckpointError as error:
        cause = one_line(error.__cause__ or error)
        raise ApiError(f"messages were refused by the model's chat template: {cause}", "messages") from None
    try:
        return tokenizer.encode_rendered(text)
    except InputError as error:
        raise ApiError(str(error), "messages") from None


def _tokenizer(engine: Engine, param: str) -> Tokenizer:
    if engine.tokenizer is None:
        raise ApiError(f"{param} needs a tokenizer, and this model has none: send only token ids", param)
    return engine.tokenizer


def _expect_in_vocabulary(engine: Engine, param: str, token_ids: Sequence[int]) -> None:
    last = engine.config.vocabulary - 1
    for token in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token <= last:
            raise ApiError(f"{param} holds the token id {token}, and this model's run from 0 to {last:,}", param)
