"""How near the default plans are to the best, on shapes drawn at random, which no rule or table was fitted to.

Usage: python benchmarks/unseen_shapes.py [--seed N] [--count N] [--seconds N]

It is `truetile tune` on those shapes, with a table that is thrown away. After fitting a rule to a seed's timings, judge
it by another seed.
"""

import argparse
import os
import random
import tempfile

import torch

from truetile.errors import DeviceError
from truetile.tools.bench.contest import Contest
from truetile.tools.explain.call import Call
from truetile.tools.explain.calls import Attention, Linear, Moe
from truetile.tools.tune.made import Made
from truetile.tools.tune.run import chip_on, tune


def draw(seed: int, count: int) -> list[Contest]:
    """Of every five, three are matmuls, one a mixture and one a paged attention."""
    chance = random.Random(seed)

    def size(least: int, most: int, step: int = 1) -> int:
        """Each doubling is as likely as the next."""
        return step * round(least * (most / least) ** chance.random() / step)

    def linear() -> Call:
        kind = chance.choice(("dense", "q4_k", "affine4"))
        return Linear(rows=size(1, 3000), columns=size(1024, 16384, 256), depth=size(1024, 16384, 256), format=kind)

    def moe() -> Call:
        return Moe(
            tokens=size(1, 3000),
            experts=chance.choice((32, 64, 128)),
            top_k=chance.choice((4, 8)),
            hidden=size(1024, 4096, 256),
            intermediate=size(512, 1536, 256),
            format=chance.choice(("dense", "q4_k")),
        )

    def attention() -> Call:
        batch, queries = chance.choice(((size(1, 64), 1), (1, size(16, 3000))))
        kv_heads, head_size = chance.choice((2, 4, 8)), chance.choice((64, 128))
        heads = {"q_heads": kv_heads * chance.choice((4, 8)), "kv_heads": kv_heads, "head_size": head_size}
        return Attention(batch=batch, queries=queries, keys=queries + size(256, 8192), page_size=64, **heads)

    kinds = (linear, linear, linear, moe, attention)
    return [Made(kinds[index % len(kinds)]()) for index in range(count)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--seconds", type=float, default=600)
    given, device = parser.parse_args(), torch.device("cuda:0")
    try:
        arch = chip_on(device)
    except DeviceError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as os.environ["TRUETILE_TABLES"]:
        return 0 if tune(draw(given.seed, given.count), arch, device, given.seconds) else 1


if __name__ == "__main__":
    raise SystemExit(main())
