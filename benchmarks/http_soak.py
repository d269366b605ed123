"""Whether a server's memory stays flat over many requests, half of whose clients leave early.

Usage: python benchmarks/http_soak.py MODEL [--requests N] [options of `truetile serve`]

It starts its own server on loopback, and prints that process's resident memory and held pages after each tenth.
"""

import argparse
import http.client
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

CLIENTS = 16


def visit(port: int, number: int) -> None:
    """In turn: leave at once, leave in the middle of a stream, read a stream, and read an unstreamed reply."""
    draw, manner = random.Random(number), number % 4
    body = {
        "messages": [{"role": "user", "content": draw.randbytes(draw.randint(1, 40)).hex()}],
        "max_tokens": 300 if manner < 2 else 8,
        "n": draw.randint(1, 2),
        "logprobs": draw.random() < 0.5,
        "ignore_eos": True,
        "stream": manner in (1, 2),
    }
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        if manner:
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(response.read().decode())
                response.read(500 if manner == 1 else None)


def state(port: int) -> dict[str, float]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    metrics = {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}
    return {
        "resident_mib": round(metrics["process_resident_memory_bytes"] / 2**20, 1),
        "open_files": metrics["process_open_fds"],
        "held_pages": metrics["truetile_pages"] - metrics["truetile_free_pages"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    options, others = parser.parse_known_args()
    command = [sys.executable, "-m", "truetile", "serve", options.model, *others, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as clients:
        assert server.stderr is not None
        try:
            while not (line := server.stderr.readline()).startswith("serving"):
                print(line or sys.exit("the server did not start"), end="", file=sys.stderr)
            port, tenth = int(line.rpartition(":")[2].partition("/")[0]), max(options.requests // 10, 1)
            for done in range(tenth, options.requests + 1, tenth):
                list(clients.map(partial(visit, port), range(done - tenth, done)))
                time.sleep(1)  # for the last disconnects to be noticed
                print(json.dumps({"requests": done, **state(port)}), flush=True)
        finally:
            server.terminate()
            print(server.stderr.read(), end="", file=sys.stderr)


if __name__ == "__main__":
    main()
