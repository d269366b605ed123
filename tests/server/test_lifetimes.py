"""Disconnects, a full queue, shutting down, and an engine that dies."""

import gc
import json
import signal
import socket
import subprocess
import sys
import threading

import openai
import pytest
from processes import environment
from serving import NAME, Endpoint, serving, wait_for
from tiny_models import write_tiny_model

import truetile
from truetile import cli
from truetile.server.driver import Job

LONG = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}


class Brake:
    """Lets an engine take so many steps, and then makes none until it is released. Orders still reach the engine."""

    def __init__(self, engine, steps):
        self.step, self.steps, self.released, self.fault = engine.step, steps, threading.Event(), None
        engine.step = self

    def __call__(self):
        if self.fault is not None:
            raise self.fault
        self.steps -= 1
        return self.step() if self.steps >= 0 or self.released.wait(0.002) else []


def is_idle(served):
    counters = served.engine.counters()
    return not (served.engine.busy or served.server.driver.load) and counters.free_pages == counters.pages


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_disconnect_frees_its_pages_and_its_place(engine, stream, steps):
    Brake(engine, steps)
    with serving(engine) as served:
        connection = served.send("/v1/completions", LONG | {"stream": stream, "n": 2})
        wait_for(lambda: engine.busy and engine.counters().steps == steps)
        assert steps == 0 or engine.counters().free_pages < engine.counters().pages
        connection.close()
        wait_for(lambda: is_idle(served))


def test_nothing_outlives_a_request_however_it_ends(engine, caplog):
    with serving(engine) as served:
        with socket.create_connection(("127.0.0.1", served.port)) as half:
            half.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"prompt"')
        served.send("/v1/completions", LONG).close()
        with served.complete(max_tokens=500, stream=True) as chunks:
            next(chunks)
        assert served.fetch("/v1/completions", LONG | {"stop": ""})[0] == 400
        served.complete(max_tokens=2)
        wait_for(lambda: is_idle(served))
        served.fetch("/health")
        gc.collect()
        assert sum(type(each) is Job for each in gc.get_objects()) <= 1  # the engine's thread holds its last order
        assert not served.server.driver._owners
    assert not caplog.records


def test_a_full_queue_gets_429_until_it_has_room(engine):
    brake = Brake(engine, 0)
    with serving(engine, max_queue=3) as served:
        first = served.complete(n=2, max_tokens=2, stream=True)
        with pytest.raises(openai.RateLimitError) as caught:
            served.chat(n=2, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        second = served.complete(max_tokens=2, stream=True)
        brake.released.set()
        assert list(first) and list(second)
        wait_for(lambda: is_idle(served))
        assert len(served.chat(n=3, max_tokens=1).choices) == 3


def test_when_the_engine_dies_open_requests_get_an_error_and_health_fails(engine, caplog):
    brake = Brake(engine, 1)
    with serving(engine) as served:
        chunks = served.complete(stream=True, seed=0)
        next(chunks)
        waiting = served.send("/v1/completions", LONG)
        wait_for(lambda: served.server.driver.load == 2)
        assert served.fetch("/health")[0] == 200
        brake.fault = RuntimeError("an illegal memory access")
        with pytest.raises(openai.APIError, match="engine died"):
            list(chunks)
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (500, "server_error")
        assert served.fetch("/health")[0] == served.fetch("/v1/completions", LONG)[0] == 503
    assert "an illegal memory access" in caplog.text


def test_a_request_that_outlasts_the_drain_gets_an_error(engine):
    Brake(engine, 0)
    with serving(engine, drain_seconds=0) as served:
        chunks = served.complete(stream=True)
        served.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
    assert not engine.busy


def test_the_command_binds_to_loopback_and_drains_on_sigterm(model):
    command = [sys.executable, "-m", "truetile", "serve", model, "--port", "0", "--name", NAME, "--device", "cpu"]
    variables = environment(TRUETILE_API_KEY="sesame", OMP_NUM_THREADS="1")
    with subprocess.Popen([*command, "--max-batch", "1"], env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("serving")).split()[-1].removesuffix("/v1")
            assert url.startswith("http://127.0.0.1:")
            served = Endpoint(url, "sesame")
            assert served.fetch("/v1/models")[0] == 401
            chunks = served.complete(n=2, max_tokens=400, stream=True, extra_body={"ignore_eos": True})
            process.send_signal(signal.SIGTERM)
            assert len(list(chunks)) == 800
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_a_port_in_use_or_an_empty_key_is_refused_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.run(["serve", "./absent", "--port", str(taken.getsockname()[1])]) == 1
    assert cli.run(["serve", "./absent", "--port", "0", "--api-key", ""]) == 1
    port, key = capsys.readouterr().err.splitlines()
    assert "in use" in port and "--port" in port and "--api-key" in key


@pytest.mark.gpu
def test_on_a_gpu_concurrent_choices_have_the_bits_of_solo_ones(tmp_path):
    folder = write_tiny_model(tmp_path, hidden_size=256, head_dim=64, intermediate_size=512)
    prompts = [f"prompt {index} " * (index + 1) for index in range(8)]
    options = {"seed": 1, "max_tokens": 40, "logprobs": 1, "echo": True}
    with serving(truetile.load(folder, max_batch=8, chunk_tokens=64, cache_tokens=8192)) as served:
        together = served.complete(prompts, **options).choices
        alone = [served.complete(prompt, **options).choices[0] for prompt in prompts]
    assert [(each.text, each.logprobs) for each in together] == [(each.text, each.logprobs) for each in alone]
