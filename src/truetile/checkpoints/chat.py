"""Chat templates, rendered as transformers renders them. A template is a stranger's code, so it runs in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from truetile.checkpoints.folder import one_line
from truetile.errors import CheckpointError, InputError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source, self.special_tokens = source, special_tokens

    def render(self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, Any] | None = None) -> str:
        """The text of a conversation, up to where the assistant's next turn starts. Messages are only ever data.

        `variables` are a template's own switches, such as `enable_thinking`.
        """
        given = dict(self.special_tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True)
        if taken := given.keys() & (variables or {}):
            raise InputError(f"chat_template_kwargs cannot set {min(taken)}: leave it out")
        try:
            return self._compiled.render({**given, **(variables or {})})
        except Exception as error:  # a template can raise whatever Python can
            raise CheckpointError(
                f"the chat template failed ({one_line(error)}): repair it, or skip it with raw=True (--raw)"
            ) from error

    @cached_property
    def _compiled(self) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        return sandbox.from_string(self.source, globals=helpers)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
