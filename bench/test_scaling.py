"""Ten times the layers, sizes or requests, on the thin model: compiling stays flat, and the rest is at most linear."""

from collections import Counter
from statistics import median

import pytest

import cgbackend
from bench.harness import Contender, record, seconds, take_turns
from bench.workloads import paged_step, thin
from cgbackend import Batch, Config, Runner, _torch
from cgbackend.graphs.executor import Executor

SMALL = {"layers": 3, "sizes": 5, "requests": 8}


@pytest.mark.slow
def test_scaling(benchmark, monkeypatch):
    spent = Counter()

    def time_calls(owner, name, label):
        original = getattr(owner, name)

        def timed(*args):
            results = []
            spent[label] += seconds(lambda: results.append(original(*args)))
            return results[0]

        monkeypatch.setattr(owner, name, timed)

    time_calls(_torch, "compile_piece", "compile")
    time_calls(Executor, "_capture", "capture")

    def measure(layers, sizes, requests):
        cgbackend.reset()
        spent.clear()
        paged, tensors = paged_step(thin(layers), requests)
        counts = [requests + 8 * index for index in range(sizes)]
        runner = Runner(paged, Config(cudagraph_capture_sizes=counts, max_num_seqs=512), paged.inputs(8))
        runner.capture(progress=False)
        contenders = {
            "eager": Contender(lambda: paged(**tensors)),
            "step": Contender(lambda: runner.run(Batch(requests, requests, uniform_decode=True), **tensors)),
        }
        step = take_turns(contenders, rounds=10, calls=5)["step"]
        assert cgbackend.stats().steps["NONE"] == 0
        return {"pieces": cgbackend.stats().compiles, **spent, "step": step}

    cases = {"base": SMALL} | {axis: SMALL | {axis: 10 * count} for axis, count in SMALL.items()}
    for case in cases.values():  # so that every piece is loaded from Inductor's cache, and none is built
        measure(**case)
    rounds = [{name: measure(**case) for name, case in cases.items()} for _ in range(3)]
    results = {name: {what: median(r[name][what] for r in rounds) for what in rounds[0][name]} for name in cases}
    base, targets = results.pop("base"), {"pieces": "<= 1", "compile": "<= 1.5", "capture": "<= 11", "step": "<= 11"}
    ratios = {
        f"10x {axis}, {what}": (result[what] / base[what], target)
        for axis, result in results.items()
        for what, target in targets.items()
    }
    record(benchmark, "Scaling", {what: base[what] for what in ("compile", "capture", "step")}, ratios)
