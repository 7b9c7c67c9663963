"""Paged decode attention beside a plain copy. Target on a GPU: 70% of the copy's bandwidth.

On the CPU this runs the C++ kernel at a small size. That keeps the code exercised, and says nothing of the target.
"""

import statistics
import time

import pytest
import torch

from bench.harness import record
from cgbackend.kernels.paged import paged_attention
from tests.kernels.reference import assert_near, attend

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 32, 8, 128, 16
SIZES = {"cuda": (64, 4096), "cpu": (4, 256)}  # requests, and tokens in each
CALLS = 10


def repeated(call, device):
    """A function that makes `CALLS` calls and waits for them. A GPU replays them, so that no launch cost is timed."""

    def run():
        for _ in range(CALLS):
            call()

    run()
    if device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()

    def replay():
        graph.replay()
        torch.cuda.synchronize()

    return replay


@pytest.mark.parametrize("where", ["cuda" if torch.cuda.is_available() else "cpu"])
def test_paged_decode(benchmark, where):
    num_reqs, seq_len = SIZES[where]
    num_blocks = num_reqs * seq_len // BLOCK_SIZE
    seeded = {"device": where, "generator": torch.Generator(where).manual_seed(0)}
    caches = torch.randn(2, num_blocks, BLOCK_SIZE, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16, **seeded)
    # Large queries favour a few keys. An even average of thousands would be zero within the tolerance.
    q = 3 * torch.randn(num_reqs, HEADS, HEAD_SIZE, dtype=torch.bfloat16, **seeded)
    table = torch.randperm(num_blocks, dtype=torch.int32, **seeded).view(num_reqs, -1)
    starts = torch.arange(num_reqs + 1, dtype=torch.int32, device=where)
    seq_lens = torch.full((num_reqs,), seq_len, dtype=torch.int32, device=where)

    def decode():
        return paged_attention(q, *caches, table, starts, seq_lens)

    visible = torch.ones(1, 1, seq_len, dtype=torch.bool, device=where)
    expected = [attend(q[r, None], *caches[:, table[r]].flatten(1, 2), visible)[0] for r in range(num_reqs)]
    assert_near(decode(), torch.cat(expected).cpu(), torch.bfloat16)

    target = torch.empty_like(caches)
    contenders = {"attention": repeated(decode, where), "copy": repeated(lambda: target.copy_(caches), where)}
    samples = {name: [] for name in contenders}
    for _ in range(20):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            samples[name].append((time.perf_counter() - start) / CALLS)
    # Attention reads each byte of the caches once. A copy reads it and writes it.
    moved = {"attention": caches.nbytes, "copy": 2 * caches.nbytes}
    rates = {name: moved[name] / statistics.median(times) / 1e9 for name, times in samples.items()}

    ratios = {f"{name}, GB/s": rate for name, rate in rates.items()}
    ratios["bandwidth over a copy's"] = rates["attention"] / rates["copy"], ">= 0.7"
    record(benchmark, f"Paged decode, {num_reqs} x {seq_len} tokens", {}, ratios if where == "cuda" else {})
