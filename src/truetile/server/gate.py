"""What every request passes first: the check of its key, and the count of its status."""

import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetile.server.errors import ApiError
from truetile.server.metrics import Metrics


class Gate:
    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self.app, self.key, self.metrics = app, key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        if self._admits(scope):
            await self.app(scope, receive, counted)
        else:
            message = "the API key is missing or wrong: send it as 'Authorization: Bearer KEY'"
            await ApiError(message, status=401, code="invalid_api_key").response()(scope, receive, counted)

    def _admits(self, scope: Scope) -> bool:
        if self.key is None or scope["path"] == "/health":
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self.key.encode())
