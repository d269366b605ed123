"""Refusals and failures, in OpenAI's error shape."""

import re
from typing import Any

from fastapi.responses import JSONResponse

from truetile.errors import TruetileError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST = 400  # a message may quote what a client sent


class ApiError(TruetileError):
    """`param` is the field of the request that is at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message if len(message) <= _LONGEST else f"{message[:200]} ... {message[-195:]}")
        self.param, self.status, self.code = param and param[:_LONGEST], status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


class Disconnected(ApiError):
    """Nobody reads its response. The status is the one that logs conventionally give it."""

    def __init__(self) -> None:
        super().__init__("the client closed the connection", status=499)


def blaming_a_field(error: TruetileError) -> ApiError:
    """The engine's refusals start with the name of the argument, which is also the request's name for it."""
    return ApiError(str(error), re.split(r"\W", str(error), maxsplit=1)[0])
