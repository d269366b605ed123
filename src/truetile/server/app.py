"""The routes."""

import asyncio
import time
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from truetile.server import bodies, prompts
from truetile.server.bodies import Addressed, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from truetile.server.driver import Driver, Job
from truetile.server.errors import ApiError, Disconnected
from truetile.server.exchange import Exchange
from truetile.server.gate import Gate
from truetile.server.logprobs import Spellings
from truetile.server.metrics import Metrics
from truetile.server.replies import ChatReply, CompletionReply

BodyT = TypeVar("BodyT", bound=Addressed)

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Routes:
    def __init__(self, driver: Driver, name: str) -> None:
        self.driver, self.engine, self.name = driver, driver.engine, name
        self.metrics, self.created = Metrics(self.engine), int(time.time())
        self.served = {"model": name, "system_fingerprint": f"fp_{self.engine.fingerprint}"}
        self.spellings = None if self.engine.tokenizer is None else Spellings(self.engine.tokenizer)

    async def complete(self, request: Request) -> Response:
        arrived, body = time.monotonic(), await self._read(request, CompletionBody)
        self.driver.expect_room(len(body.prompt) * body.n)  # before the work of tokenizing
        job = Job(await asyncio.to_thread(prompts.completion_choices, self.engine, body))
        return Exchange(self.driver, CompletionReply(body, job, self.served, self.spellings), self.metrics, arrived)

    async def chat(self, request: Request) -> Response:
        arrived, body = time.monotonic(), await self._read(request, ChatBody)
        self.driver.expect_room(body.n)
        job = Job(await asyncio.to_thread(prompts.chat_choices, self.engine, body))
        return Exchange(self.driver, ChatReply(body, job, self.served, self.spellings), self.metrics, arrived)

    async def tokenize(self, request: Request) -> Response:
        body = await self._read(request, TokenizeBody)
        return JSONResponse(await asyncio.to_thread(prompts.tokenize, self.engine, body))

    async def detokenize(self, request: Request) -> Response:
        body = await self._read(request, DetokenizeBody)
        return JSONResponse(await asyncio.to_thread(prompts.detokenize, self.engine, body))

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

    async def _read(self, request: Request, kind: type[BodyT]) -> BodyT:
        content = bytearray()
        try:
            async for piece in request.stream():
                content += piece
                if len(content) > bodies.MOST_BYTES:
                    raise ApiError(f"the body is over {bodies.MOST_BYTES:,} bytes: send less at a time", status=413)
        except ClientDisconnect:
            raise Disconnected from None
        body = await asyncio.to_thread(bodies.parse, kind, bytes(content))
        self._expect_served(body.model)
        return body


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
        error = ApiError(f"{request.method} {request.scope['path']!r}: {error.detail}", status=error.status_code)
    elif not isinstance(error, ApiError):
        error = ApiError(f"truetile has a bug ({type(error).__name__}): see the server's log", status=500)
    return error.response()
