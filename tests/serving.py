"""A server on a free loopback port, in a thread of this process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai

from truetile.runtime.device import cpu_as
from truetile.server.listening import Server, listen, url_of

NAME = "owner/tiny"


class Endpoint:
    """The real client, and plain HTTP for what that client would not send."""

    def __init__(self, url, key=None):
        self.url, self.port = url, int(url.rpartition(":")[2])
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=60, http_client=direct
        )

    def complete(self, prompt="Once", **options):
        return self.client.completions.create(model=NAME, prompt=prompt, **options)

    def chat(self, content="Hello", **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model=NAME, messages=messages, **options)

    def send(self, path, body=None, headers=()):
        """A connection whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, dict(headers))
        return connection

    def fetch(self, path, body=None, headers=()):
        """The status, and the JSON or the text."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if "json" in response.getheader("content-type") else text


@contextmanager
def serving(engine, *, key=None, max_queue=64, drain_seconds=30):
    with listen("127.0.0.1", 0) as listener:
        with cpu_as(None):  # the engine's thread inherits it
            server = Server(engine, NAME, key=key, max_queue=max_queue, drain_seconds=drain_seconds)
        endpoint = Endpoint(url_of(listener), key)
        endpoint.server, endpoint.engine = server, engine
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield endpoint
        finally:
            endpoint.client.close()
            server.should_exit = True
            thread.join()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
