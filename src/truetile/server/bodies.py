"""What a request may hold. Types are strict, null means the default, and any other field is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from truetile.engine.requests import MOST_TOP_TOKENS
from truetile.server.errors import ApiError

MOST_BYTES = 4 * 2**20
MOST_CHOICES = 128
MOST_BIASES = 1024

# Features that we lack, with the values that ask for none of them. Clients send those by default.
_UNUSED: dict[str, list[Any]] = {
    "tools": [[]],
    "tool_choice": ["none"],
    "tool_calls": [[]],
    "functions": [[]],
    "function_call": ["none"],
    "annotations": [[]],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "best_of": [1],
    "suffix": [""],
    "store": [False],
}

ItemT = TypeVar("ItemT")
Items = Annotated[list[ItemT], Field(fail_fast=True)]  # or a million wrong items would make a million errors
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_TOKENS)]


def _refusal(reason: str, field: str | None = None) -> PydanticCustomError:
    return PydanticCustomError("refused", "{reason}", {"reason": reason, "field": field})


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise _refusal("must be a JSON object")
        used = {name: value for name, value in fields.items() if value not in (None, *_UNUSED.get(name, ()))}
        for name in used:
            if name not in cls.model_fields:
                raise _refusal("is not supported: leave it out", name)
        return used


class StreamOptions(Body):
    include_usage: bool = False


class Addressed(Body):
    model: str | None = None


class Generating(Addressed):
    """What the two endpoints share. The engine checks the ranges of the sampling fields."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Items[str] = Field(default_factory=list)
    ignore_eos: bool = False
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None  # names the caller's own user, and asks for nothing

    @property
    def choices(self) -> int:
        return self.n

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k")
    @classmethod
    def _off_as_zero(cls, top_k: int) -> int:
        return 0 if top_k == -1 else top_k

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _by_token_id(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MOST_BIASES:
            raise _refusal(f"has {len(biases):,} entries: give at most {MOST_BIASES:,}")
        if not isinstance(biases, dict) or not all(
            token.isdecimal() and len(token) < 10 and type(bias) in (int, float) for token, bias in biases.items()
        ):
            raise _refusal('must map token ids to numbers, as in {"15": -100}')
        return {int(token): bias for token, bias in biases.items()}

    @model_validator(mode="after")
    def _options_of_a_stream(self) -> "Generating":
        if self.stream_options is not None and not self.stream:
            raise _refusal("needs stream to be true", "stream_options")
        return self


class CompletionBody(Generating):
    prompt: list[Any]  # each is a text or a list of token ids
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @field_validator("prompt", mode="before")
    @classmethod
    def _batched(cls, prompt: Any) -> Any:
        prompts = [prompt] if isinstance(prompt, str) or _is_token_ids(prompt) else prompt
        if not isinstance(prompts, list) or not all(isinstance(each, str) or _is_token_ids(each) for each in prompts):
            raise _refusal("must be a text, a list of integer token ids, or a list of either")
        return prompts


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if isinstance(part, dict) and isinstance(kind := part.get("type"), str) and kind != "text":
                raise _refusal(f"has a part of type {kind!r:.40}, which is not supported: send only text")
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise _refusal('may hold only text, in parts such as {"type": "text", "text": "Hello"}')
        return "\n".join(map(str, texts))

    def for_template(self) -> dict[str, str]:
        """Templates know the developer's role by its older name."""
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class Conversing(Body):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @field_validator("chat_template_kwargs")
    @classmethod
    def _switches(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(value, bool | str) for value in variables.values()):
            raise _refusal("may hold only booleans and texts")
        return variables


class ChatBody(Generating, Conversing):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @model_validator(mode="after")
    def _consistent(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise _refusal("needs logprobs to be true", "top_logprobs")
        if self.max_completion_tokens is not None:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise _refusal("differs from max_tokens: give one of them", "max_completion_tokens")
            self.max_tokens = self.max_completion_tokens
        return self


class TokenizeBody(Addressed, Conversing):
    prompt: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _one_source(self) -> "TokenizeBody":
        if (self.prompt is None) == (self.messages is None):
            raise _refusal("or messages is required, and not both", "prompt")
        unread = "add_special_tokens" if self.prompt is None else "chat_template_kwargs"
        if unread in self.model_fields_set:
            raise _refusal(f"does not apply to {'messages' if self.prompt is None else 'a prompt'}", unread)
        return self


class DetokenizeBody(Addressed):
    tokens: Items[int]


BodyT = TypeVar("BodyT", bound=Body)


def parse(kind: type[BodyT], content: bytes) -> BodyT:
    try:
        fields = from_json(content, allow_inf_nan=False, cache_strings=False)  # the cache would keep clients' text
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False)[0]) from None


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def _explained(error: ErrorDetails) -> ApiError:
    steps = [step for step in (*error["loc"], error.get("ctx", {}).get("field")) if step is not None]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    if error["type"] == "missing":
        return ApiError(f"{param} is required", param)
    if error["type"] == "refused":
        return ApiError(f"{param or 'the body'} {error['msg']}", param or None)
    return ApiError(f"{param} {error['msg'].partition(' ')[2]}, and is {error['input']!r:.60}", param)
