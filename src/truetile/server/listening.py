"""The socket, and the server's start and end."""

import asyncio
import math
import os
import socket

import uvicorn

from truetile.engine.api import Engine
from truetile.errors import InputError
from truetile.server.app import build_app
from truetile.server.driver import Driver
from truetile.server.errors import ApiError

_LAST_WORDS_SECONDS = 2  # for clients to take their errors once the drain is over
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none writes to a connection that is being closed


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before a server takes the socket wait for it."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        cause = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise InputError(f"cannot listen on {host}:{port} ({cause}): choose another --host or --port") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal, or `should_exit`. Open requests then get `drain_seconds` to end."""

    def __init__(self, engine: Engine, name: str, *, key: str | None, max_queue: int, drain_seconds: float) -> None:
        self.driver, self.drain_seconds = Driver(engine, max_queue), drain_seconds
        config = uvicorn.Config(
            build_app(self.driver, name, key),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(drain_seconds) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.driver.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        late = ApiError("the server is shutting down: retry on another", status=503)
        asyncio.get_running_loop().call_later(self.drain_seconds, self.driver.refuse, late)
        await super().shutdown(sockets)
        self.driver.stop()
