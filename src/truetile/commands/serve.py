"""`truetile serve`."""

import gc
import ipaddress
import signal
import sys
from typing import Annotated

from typer import Option

from truetile.commands.model_options import Model, ModelOptions, with_model_options
from truetile.errors import DeviceError, InputError


@with_model_options
def serve(
    model: Model,
    options: ModelOptions,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="TRUETILE_API_KEY", help="Required of every request but /health.")
    ] = None,
    name: Annotated[str | None, Option(help="What clients call the model.", show_default="MODEL")] = None,
    max_queue: Annotated[int, Option(min=1, help="The most choices that may be running or waiting.")] = 1024,
    drain_seconds: Annotated[int, Option(min=0, help="How long open requests may go on after SIGTERM.")] = 30,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise InputError("--api-key must be one or more visible ASCII characters, with no spaces")
    from truetile.server.listening import Server, listen, url_of

    name = name or model
    with listen(host, port) as listener:  # before the model loads, so that a port in use is known at once
        engine = options.load(model)
        server = Server(engine, name, key=api_key, max_queue=max_queue, drain_seconds=drain_seconds)
        # uvicorn takes the signal over, and raises it again for this handler once it has drained.
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(server, "should_exit", True))
        print(engine.description, file=sys.stderr)
        if api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            print("warning: anyone who can reach this address can use the model: set --api-key", file=sys.stderr)
        print(f"serving {name} at {url_of(listener)}/v1", file=sys.stderr, flush=True)
        gc.freeze()  # a collection that walked all of torch would stall every stream
        try:
            server.run([listener])
        finally:
            gc.unfreeze()
    if server.driver.died:
        raise DeviceError("the engine died while serving: its traceback is above")
