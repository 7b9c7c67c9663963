"""Live graphs and resident memory go flat, and `reset()` frees them. Run with -s to see the figures."""

import copy
import gc
import random

import psutil
import pytest
import torch

import cgbackend
from cgbackend import Batch, split_op
from tests.faults.twins import Between, Twins, check, rows
from tests.helpers import counting, tiny_model

MIB = 2**20
rotate = split_op(lambda h: h.roll(1, 1), filler_safe=True)


def usage():
    gc.collect()
    stats = cgbackend.stats()
    return stats.live_graphs, stats.pool_bytes, psutil.Process().memory_info().rss


def assert_flat(name, warm, steps):
    graphs, pool_bytes, resident = usage()
    print(f"\n{name}: graphs {warm[0]} -> {graphs}, pool {warm[1]} -> {pool_bytes} bytes, ", end="")
    print(f"resident {warm[2] / MIB:.1f} -> {resident / MIB:.1f} MiB, steps {dict(steps)}")
    assert graphs <= warm[0] and pool_bytes == warm[1]
    assert resident - warm[2] < 4 * MIB
    cgbackend.reset()
    assert (cgbackend.stats().live_graphs, cgbackend.stats().pool_bytes) == (0, 0)


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_steps_at_random_sizes(count, door, device):
    largest, draw = count // 40, random.Random(0)
    model = Between(middle=lambda self, h: h + rotate(self.first(h)))
    options = {"cudagraph_capture_sizes": None, "max_cudagraph_capture_size": largest, "max_num_seqs": 2 * largest}
    pair = Twins(model, door, None, device, **options)

    def step(num_tokens, decode):
        pair.step(Batch(num_tokens, num_tokens if decode else 1, decode), x=rows(num_tokens))

    sizes = cgbackend.Config(**options).sizes
    for size in sizes * 2:
        step(size, False), step(size, True)
    warm = usage()
    with counting() as steps:
        for _ in range(count):
            step(draw.randint(1, largest + largest // 10), draw.random() < 0.5)
    assert steps["PIECEWISE"] + steps["FULL"] > 0.85 * count
    assert bool(steps["FULL"]) == (door == "runner")
    assert_flat(f"{count} steps, {door}", warm, steps)


@pytest.mark.parametrize("count", [12, pytest.param(300, marks=pytest.mark.slow)])
def test_generate_calls_that_each_make_a_static_cache(count, device):
    model, draw = tiny_model(layers=1, device=device), random.Random(0)
    eager = copy.deepcopy(model)
    model.compile(backend="cgbackend", options={"compiler": "eager"})
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    lengths = range(5, 9 if count < 100 else 33)

    def generate(length):
        ids = torch.randint(1, 256, (1, length), device=device)
        check("the tokens", model.generate(ids, **options), eager.generate(ids, **options))

    for length in [*lengths] * 2:
        generate(length)
    warm = usage()
    with counting() as steps:
        for _ in range(count):
            generate(draw.choice(lengths))
    assert steps.total() == 8 * count and steps["FULL"] >= 5 * count
    assert_flat(f"{count} generate() calls", warm, steps)
