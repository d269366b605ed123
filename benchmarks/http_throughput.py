"""The share of the engine's own throughput that concurrent streams keep through HTTP. The target is 90%.

Usage: python benchmarks/http_throughput.py MODEL [--tokenizer MODEL]

Rounds alternate on one loaded model. Both sides get texts, and tokenize and decode them. The clients run in another
process. A model with no tokenizer, such as random:qwen3-8b:Q4_K_M, borrows that of --tokenizer.
"""

import argparse
import gc
import http.client
import json
import multiprocessing
import random
import statistics
import sys
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truetile.engine.api import Engine

TARGET = 0.9

Round = tuple[float, list[str]]  # its seconds, and each stream's text


def directly(engine: "Engine", prompts: list[str], tokens: int) -> Round:
    started = time.perf_counter()
    texts = {engine.submit(prompt, raw=True, max_tokens=tokens, ignore_eos=True): "" for prompt in prompts}
    while engine.busy:
        for update in engine.step():
            texts[update.request] += update.text
    return time.perf_counter() - started, list(texts.values())


def through_http(engine: "Engine", prompts: list[str], tokens: int, clients: Executor, costs: list[float]) -> Round:
    """Adds to `costs` the CPU seconds of the server's event loop, which shares the interpreter with the engine."""
    from truetile.server.listening import Server, listen

    def run() -> None:
        server.run([listener])
        costs.append(time.thread_time())

    with listen("127.0.0.1", 0) as listener:
        server = Server(engine, "model", key=None, max_queue=len(prompts) + 1, drain_seconds=0)
        thread = threading.Thread(target=run)
        thread.start()
        try:
            return clients.submit(stream_all, listener.getsockname()[1], prompts, tokens).result()
        finally:
            server.should_exit = True
            thread.join()


def stream_all(port: int, prompts: list[str], tokens: int) -> Round:
    def stream(prompt: str, count: int = tokens) -> str:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True}
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(response.read().decode())
            chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    stream("Ready?", 1)  # waits for the server to start
    with ThreadPoolExecutor(len(prompts)) as threads:
        started = time.perf_counter()
        texts = list(threads.map(stream, prompts))
        return time.perf_counter() - started, texts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokenizer", metavar="MODEL")
    for name, default in {"--streams": 32, "--prompt-tokens": 128, "--tokens": 256, "--rounds": 5}.items():
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()

    from truetile.checkpoints.locate import open_checkpoint
    from truetile.tools.named_models import load_named

    # Without the prefix cache, both sides can be given the same prompts.
    engine = load_named(options.model, max_batch=options.streams, prefix_cache=False)
    if options.tokenizer is not None:
        engine.tokenizer = open_checkpoint(options.tokenizer).tokenizer()
    if engine.tokenizer is None:
        parser.error("this model has no tokenizer: name one with --tokenizer")
    known = range(min(engine.config.vocabulary, engine.tokenizer.codec.get_vocab_size()))
    draws = (random.Random(stream).choices(known, k=options.prompt_tokens) for stream in range(options.streams))
    prompts = [engine.tokenizer.decode(token_ids) for token_ids in draws]

    costs: list[float] = []
    gc.freeze()  # as `truetile serve` does
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        _, *rounds = [
            (directly(engine, prompts, options.tokens), through_http(engine, prompts, options.tokens, clients, costs))
            for _ in range(options.rounds + 1)
        ]
    gc.unfreeze()
    shares, total = [own[0] / served[0] for own, served in rounds], options.streams * options.tokens
    figures = {
        "runs": engine.description,
        **vars(options),
        "engine_tokens_a_second": round(statistics.median(total / own[0] for own, _ in rounds), 1),
        "http_tokens_a_second": round(statistics.median(total / served[0] for _, served in rounds), 1),
        "event_loop_us_a_token": round(1e6 * statistics.median(costs[1:]) / total, 1),
        "share": round(statistics.median(shares), 3),
        "shares": [round(share, 3) for share in shares],
        "verdict": "met" if statistics.median(shares) >= TARGET else "missed",
        "same_texts": all(own[1] == served[1] for own, served in rounds),
    }
    print(json.dumps(figures))
    return int(engine.device.type == "cuda" and not figures["same_texts"])  # only the kernels promise it


if __name__ == "__main__":
    sys.exit(main())
