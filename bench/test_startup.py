"""Start-up, each in a fresh process. Cold means an empty Inductor cache folder."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from bench.harness import record


def start(work, name, cache):
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "bench.startup", work, name]
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parent.parent, timeout=1800)
    return float(output.split()[-1])


def warm(work, caches, rounds=3):
    """Median seconds, taking turns."""
    samples = [{name: start(work, name, cache) for name, cache in caches.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in caches}


def cold_and_warm(work, peer, ours, folder, targets):
    caches = {name: folder / name for name in (peer, ours)}
    found = {"cold": {name: start(work, name, cache) for name, cache in caches.items()}, "warm": warm(work, caches)}
    times = {f"{name}, {state}": took for state, pair in found.items() for name, took in pair.items()}
    return times, {f"{state} time over {peer}": (t[ours] / t[peer], targets[state]) for state, t in found.items()}


def test_to_the_third_decode_step(benchmark, tmp_path):
    targets = {"cold": "<= 0.5", "warm": "<= 1.1"}
    record(benchmark, "SmolLM2 start-up", *cold_and_warm("decode", "inductor", "cgbackend", tmp_path, targets))


def test_capturing_full_as_well(benchmark, tmp_path):
    targets = {"cold": "<= 1.15", "warm": "<= 1.15"}
    results = cold_and_warm("capture", "PIECEWISE", "FULL_AND_PIECEWISE", tmp_path, targets)
    record(benchmark, "SmolLM2 Runner.capture()", *results)
