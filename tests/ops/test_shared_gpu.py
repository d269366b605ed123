"""The kernels keep their bits while another process takes the GPU from them in mid-launch."""

import subprocess
import sys
import time

import pytest
import torch

import truetile
from truetile.formats.synthetic import random_weight
from truetile.ops.case import Draw, same_bits

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
RIVAL = """
import torch
x = torch.ones(4096, 4096, device="cuda")
(x @ x).sum().item()
print("running", flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture(scope="module")
def rival():
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            yield process
        finally:
            process.kill()


def decode(device):
    draw, (sequences, pages) = Draw(device), (16, 16)
    q = draw.normal(sequences, 32, 128, dtype=BF16)
    k, v = draw.normal(2, sequences * pages, 128, 8, 128, dtype=BF16)
    table = torch.arange(sequences * pages, dtype=torch.int32, device=device).view(sequences, pages)
    lengths = torch.full((sequences,), 2000, dtype=torch.int32, device=device)
    return lambda: truetile.paged_attention(q, k, v, table, lengths)


def prefill(device):
    q, k, v = Draw(device).normal(3, 1, 2048, 16, 128, dtype=BF16)
    return lambda: truetile.attention(q, k, v, causal=True)


def product(rows):
    def make(device):
        x, weight = Draw(device).normal(rows, 4096, dtype=BF16), random_weight("Q4_K", 4096, 4096, BF16, device)
        return lambda: truetile.linear(x, weight)

    return pytest.param(make, id=f"linear at {rows} rows")


@pytest.mark.parametrize("make", [decode, prefill, *map(product, (32, 128, 512, 700, 2048))])
def test_a_switch_of_process_changes_no_bit(make, rival, device):
    call, graph = make(device), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):  # long enough to outlast a time slice
        results = [call() for _ in range(200)]
    end = time.monotonic() + 1
    while time.monotonic() < end:
        graph.replay()
        assert results[0].isfinite().all() and all(same_bits(each, results[0]) for each in results)
    assert rival.poll() is None
