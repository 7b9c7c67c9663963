"""What choosing a Plan adds to a step. Targets: `dispatch` under 5 microseconds, `agree` within 1.3x an all-reduce."""

import statistics
import time
import timeit

import torch
import torch.distributed as dist

from cgbackend.config import Config
from cgbackend.dispatch import Batch, Dispatcher, agree
from tests.ranks import run_ranks

BATCHES = {
    "decode": Batch(37, 37, uniform_decode=True),
    "verification": Batch(111, 37, uniform_decode=True),
    "prefill": Batch(300, 5),
    "multimodal": Batch(111, 37, uniform_decode=True, live_multimodal=True),
    "oversize": Batch(2000, 5),
}


def test_dispatch(benchmark):
    """The reported figure is the median call for the slowest kind of batch."""
    dispatch = Dispatcher(Config(num_speculative_tokens=2)).dispatch
    timers = {
        kind: timeit.Timer("dispatch(batch)", globals={"dispatch": dispatch, "batch": batch})
        for kind, batch in BATCHES.items()
    }
    calls, samples = 100, {kind: [] for kind in BATCHES}
    for _ in range(200):
        for kind, timer in timers.items():
            samples[kind].append(timer.timeit(calls) / calls * 1e6)
    medians = {kind: statistics.median(times) for kind, times in samples.items()}
    slowest = max(medians, key=medians.get)

    benchmark(dispatch, BATCHES[slowest])
    benchmark.extra_info["microseconds"] = medians
    benchmark.extra_info["ratios"] = {"dispatch, microseconds": medians[slowest]}
    benchmark.extra_info["targets"] = {"dispatch, microseconds": "<= 5"}


def take_turns(rank, world_size):
    dispatcher = Dispatcher(Config(num_speculative_tokens=2))
    passes = [(dispatcher, BATCHES[kind]) for kind in ("verification", "verification", "decode")]
    number = torch.zeros(1, dtype=torch.int64)
    contenders = {"agree": lambda: agree(passes), "bare all-reduce": lambda: dist.all_reduce(number)}
    samples = {name: [] for name in contenders}
    for _ in range(100):
        for name, call in contenders.items():
            call()  # absorbs the lag between ranks that the other contender left
            # Timed in runs: a rank that arrives second waits for nobody, so single calls come in two speeds.
            start = time.perf_counter()
            for _ in range(10):
                call()
            samples[name].append((time.perf_counter() - start) / 10 * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def test_agree(benchmark):
    """Three passes against an all-reduce of one number. pytest-benchmark's own row times the whole launch."""
    ranks = benchmark.pedantic(run_ranks, (take_turns, 2), {"check": True, "timeout": 120}, rounds=1)
    medians = {name: max(rank[name] for rank in ranks) for name in ranks[0]}
    benchmark.extra_info["microseconds"] = medians
    benchmark.extra_info["ratios"] = {"agree / bare all-reduce, 2 ranks": medians["agree"] / medians["bare all-reduce"]}
    benchmark.extra_info["targets"] = {"agree / bare all-reduce, 2 ranks": "<= 1.3"}
