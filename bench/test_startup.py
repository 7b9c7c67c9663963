"""`Runner.capture()`, each time in a fresh process. Cold means that every cache is empty."""

import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.harness import record, seconds
from bench.test_first_run import empty_caches
from bench.workloads import smol
from cgbackend import Config, Runner
from cgbackend.integrations.paged import PagedModel


def start(mode, folder):
    command = [sys.executable, "-m", "bench.test_startup", mode]
    output = subprocess.check_output(command, env=empty_caches(folder), cwd=Path(__file__).parent.parent, timeout=1800)
    return float(output.split()[-1])


def cold_and_warm(contenders, folder, rounds=3):
    """Seconds by state and contender. Warm is the median, with the contenders taking turns."""

    def each():
        return {mode: start(mode, folder / mode) for mode in contenders}

    cold, warm = each(), [each() for _ in range(rounds)]
    return {"cold": cold, "warm": {label: statistics.median(times[label] for times in warm) for label in contenders}}


def report(benchmark, title, found, peer, targets):
    times = {f"{label}, {state}": took for state, each in found.items() for label, took in each.items()}
    ratios = {
        f"{label}, {state}, time over {peer}": (took / each[peer], targets.get((label, state), ""))
        for state, each in found.items()
        for label, took in each.items()
        if label != peer
    }
    record(benchmark, title, times, ratios)


@pytest.mark.slow
def test_capturing_full_as_well(benchmark, tmp_path):
    contenders = ("PIECEWISE", "FULL_AND_PIECEWISE")
    targets = {("FULL_AND_PIECEWISE", state): "<= 1.15" for state in ("cold", "warm")}
    report(benchmark, "SmolLM2 Runner.capture()", cold_and_warm(contenders, tmp_path), "PIECEWISE", targets)


if __name__ == "__main__":
    with torch.no_grad():
        paged = PagedModel(smol(), num_blocks=64)
        runner = Runner(paged, Config(cudagraph_mode=sys.argv[1]), paged.inputs(max_blocks=8))
        print(seconds(lambda: runner.capture(progress=False)))
