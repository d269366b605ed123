"""The life of one generating request, from its place in the queue to its last byte."""

import asyncio
import time
from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from truetile.server.driver import Driver, News
from truetile.server.errors import ApiError, Disconnected
from truetile.server.metrics import Metrics
from truetile.server.replies import DONE, Reply, event

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Response):
    """A response that holds its job open for exactly as long as it is being sent."""

    def __init__(self, driver: Driver, reply: Reply, metrics: Metrics, arrived: float) -> None:
        super().__init__()
        self.driver, self.reply, self.job, self.metrics, self.arrived = driver, reply, reply.job, metrics, arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.driver.open(self.job)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self.reply.body.stream:
                await self._stream(send)
            else:
                await Response(await self._whole(), media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            self.driver.close(self.job)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.job.fail(Disconnected())

    async def _whole(self) -> str:
        news: News = []
        while self.reply.unfinished:
            news += await self._news()
        return await self._render(self.reply.whole, news)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, more: bool) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        news = await self._news()  # before the headers, so that the engine's refusal can still be a status
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                if news:
                    await write(await self._render(self.reply.events, news), more=self.reply.unfinished > 0)
                if not self.reply.unfinished:
                    return
                news = await self._news()
        except ApiError as error:
            await write(event(error.body) + DONE, more=False)

    async def _news(self) -> News:
        news, waiting = await self.job.news(), self.reply.new_tokens == 0
        self.reply.count(news)
        if waiting and self.reply.new_tokens:
            self.metrics.first_token.observe(time.monotonic() - self.arrived)
        if not self.reply.unfinished:
            self.metrics.duration.observe(time.monotonic() - self.arrived)
        return news

    async def _render(self, render: Callable[[News], str], news: News) -> str:
        """Long runs of log-probabilities would hold up every other stream."""
        if news[0][1].logprobs is not None and (len(news) > 64 or any(each.prompt_logprobs for _, each in news)):
            return await asyncio.to_thread(render, news)
        return render(news)
