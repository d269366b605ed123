"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from truetile.engine.api import Engine
from truetile.server import bodies, prompts
from truetile.server.bodies import Addressed, ChatBody, CompletionBody, DetokenizeBody, Generating, TokenizeBody
from truetile.server.driver import Driver, Job
from truetile.server.errors import ApiError, Disconnected
from truetile.server.exchange import Exchange
from truetile.server.gate import Gate
from truetile.server.logprobs import Spellings
from truetile.server.metrics import Metrics
from truetile.server.replies import ChatReply, CompletionReply

BodyT = TypeVar("BodyT", bound=Addressed)
ResultT = TypeVar("ResultT")

_LARGE_BYTES = 2**17
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Routes:
    def __init__(self, driver: Driver, name: str) -> None:
        self.driver, self.engine, self.name = driver, driver.engine, name
        self.metrics, self.created = Metrics(self.engine), int(time.time())
        self.served = {"model": name, "system_fingerprint": f"fp_{self.engine.fingerprint}"}
        self.spellings = None if self.engine.tokenizer is None else Spellings(self.engine.tokenizer)
        # Tokenizing can take hundreds of times a text's size. Large bodies take turns, and hold up no small one.
        self._slow_lane = ThreadPoolExecutor(1)

    async def complete(self, request: Request) -> Response:
        arrived = time.monotonic()
        body, choices = await self._prepare(request, CompletionBody, prompts.completion_choices)
        reply = CompletionReply(body, Job(choices), self.served, self.spellings)
        return Exchange(self.driver, reply, self.metrics, arrived)

    async def chat(self, request: Request) -> Response:
        arrived = time.monotonic()
        body, choices = await self._prepare(request, ChatBody, prompts.chat_choices)
        reply = ChatReply(body, Job(choices), self.served, self.spellings)
        return Exchange(self.driver, reply, self.metrics, arrived)

    async def tokenize(self, request: Request) -> Response:
        _, found = await self._prepare(request, TokenizeBody, prompts.tokenize)
        return JSONResponse(found)

    async def detokenize(self, request: Request) -> Response:
        _, found = await self._prepare(request, DetokenizeBody, prompts.detokenize)
        return JSONResponse(found)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._expect_served(name)
        return JSONResponse(self._card())

    async def health(self) -> Response:
        if self.driver.refusal is not None:
            raise ApiError(str(self.driver.refusal), status=503)
        return JSONResponse({"status": "ok"})

    async def report(self) -> Response:
        return Response(self.metrics.page(), media_type=_PROMETHEUS_TEXT)

    def _card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "truetile"}
        return card | {"root": self.name, "max_model_len": self.engine.context}  # vLLM's clients read these two

    def _expect_served(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"model {name!r} is not served here: ask for {self.name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    async def _prepare(
        self, request: Request, kind: type[BodyT], work: Callable[[Engine, BodyT], ResultT]
    ) -> tuple[BodyT, ResultT]:
        """Read a body, then parse it and do `work` with it in another thread."""

        def prepare() -> tuple[BodyT, ResultT]:
            body = bodies.parse(kind, content)
            self._expect_served(body.model)
            if isinstance(body, Generating):
                self.driver.expect_room(body.choices)  # before the work of tokenizing
            return body, work(self.engine, body)

        content = await _content(request)
        lane = self._slow_lane if len(content) > _LARGE_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(lane, prepare)


async def _content(request: Request) -> bytes:
    content = bytearray()
    try:
        async for piece in request.stream():
            content += piece
            if len(content) > bodies.MOST_BYTES:
                raise ApiError(f"the body is over {bodies.MOST_BYTES:,} bytes: send less at a time", status=413)
    except ClientDisconnect:
        raise Disconnected from None
    return bytes(content)


def build_app(driver: Driver, name: str, key: str | None) -> Gate:
    routes, app = Routes(driver, name), FastAPI(openapi_url=None)
    app.post("/v1/completions")(routes.complete)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/tokenize")(routes.tokenize)
    app.post("/detokenize")(routes.detokenize)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.report)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _respond)
    return Gate(app, key, routes.metrics)


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']!r}: {error.detail}"
        response = ApiError(message, status=error.status_code).response()
        response.headers.update(error.headers or {})  # a 405 must say which methods are allowed
        return response
    if not isinstance(error, ApiError):
        error = ApiError(f"truetile has a bug ({type(error).__name__}): see the server's log", status=500)
    return error.response()
