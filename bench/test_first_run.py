"""What a new user waits for, in whole processes with default options. Every cache starts empty."""

import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from bench.harness import CUDA, check_choices, record
from bench.workloads import smol

pytestmark = pytest.mark.skipif(CUDA, reason="benchmarks of the CPU")
ROUNDS = 3


def empty_caches(folder):
    """Inductor keeps its precompiled headers under the temporary folder, whatever its own variable says."""
    (folder / "tmp").mkdir(parents=True, exist_ok=True)
    places = {"TMPDIR": "tmp", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CGBACKEND_CACHE_DIR": "cgbackend"}
    return os.environ | {name: str(folder / place) for name, place in places.items()}


def run(folder, *arguments):
    """The process's result, with its whole time as `wall`."""
    command, start = [sys.executable, "-m", "bench.first_run", *arguments], time.perf_counter()
    output = subprocess.check_output(command, env=empty_caches(folder), cwd=Path(__file__).parents[1], timeout=7200)
    return json.loads(output.splitlines()[-1]) | {"wall": time.perf_counter() - start}


def end_compilers(folder):
    """Those that runs in this folder have left at work, so that they slow no later measurement."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(word.endswith("worker.py") for word in words) and any(word.startswith(str(folder)) for word in words):
            os.killpg(process.pid, 15)
            process.wait(30)


def check_tokens(ids, new_tokens=200):
    """The second of them is a near tie, so two right runs need not be equal."""
    models = smol(), smol().float()
    logits = [model(ids[:, :-1], logits_to_keep=new_tokens).logits for model in models]
    for each in logits:  # `min_new_tokens` forbids it
        each[..., models[0].generation_config.eos_token_id] = 0
    check_choices("cgbackend", ids[:, -new_tokens:], *logits)


def test_the_readme_s_script(benchmark, tmp_path):
    run(tmp_path / "before", "readme", "eager")  # so that no contender is the first to read the files
    times = {"eager": [], "first run": [], "second run": []}
    for number in range(ROUNDS):
        folder = tmp_path / str(number)
        eager, first, second = (run(folder, "readme", name) for name in ("eager", "cgbackend", "cgbackend"))
        end_compilers(folder)
        assert (first["full"], second["full"], second["traces"]) == (198, 198, 0)
        for result in (first, second):
            check_tokens(torch.tensor(result["tokens"]))
        for name, result in zip(times, (eager, first, second), strict=True):
            times[name].append(result["wall"])
    medians = {name: statistics.median(each) for name, each in times.items()}
    targets = {"first run": "<= 1.5", "second run": "<= 0.9"}
    ratios = {f"{name}, time over eager": (medians[name] / medians["eager"], goal) for name, goal in targets.items()}
    record(benchmark, "The README's script, 200 tokens", medians, ratios)


def test_seven_kinds_of_call(benchmark, tmp_path):
    eager, ours = (run(tmp_path, "seven_kinds", name) for name in ("eager", "cgbackend"))
    end_compilers(tmp_path)
    kinds = [kind for kind in eager if kind != "wall"]
    assert all(after - before >= 60 for before, after in itertools.pairwise([0, *(ours[k]["full"] for k in kinds)]))
    times = {
        f"{kind}, {name}": each[kind]["seconds"]
        for kind in kinds
        for name, each in (("eager", eager), ("cgbackend", ours))
    }
    beyond = [ours[kind]["seconds"] - eager[kind]["seconds"] for kind in kinds]
    one_call = eager["greedy"]["seconds"]
    ratios = {
        "time beyond eager's in the calls that are slower, over one eager call": (
            sum(max(each, 0) for each in beyond) / one_call,
            "<= 6",
        ),
        "time of all seven, over eager": 1 + sum(beyond) / sum(eager[kind]["seconds"] for kind in kinds),
        "traces": ours[kinds[-1]]["traces"],
    }
    record(benchmark, "Seven kinds of call", times, ratios)


def test_depth(benchmark, tmp_path):
    times = {4: [], 32: []}
    for number, layers in itertools.product(range(ROUNDS), times):
        result = run(folder := tmp_path / f"{number}-{layers}", "first_call", str(layers))
        end_compilers(folder)
        assert result["full"] == 6
        times[layers].append(result["seconds"])
    medians = {f"{layers} layers": statistics.median(each) for layers, each in times.items()}
    ratio = medians["32 layers"] / medians["4 layers"]
    record(benchmark, "A first call", medians, {"32 layers, time over 4": (ratio, "<= 2")})


@pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="needs trl")
def test_grpo(benchmark, tmp_path):
    """With TRL's 512 tokens in bfloat16, ten steps would take hours on two cores. GRPO_SETTINGS='{}' runs that."""
    small = {"max_completion_length": 64, "bf16": False}
    settings = os.environ.get("GRPO_SETTINGS", json.dumps(small))
    eager, ours = (run(tmp_path, "grpo", name, settings) for name in ("eager", "cgbackend"))
    end_compilers(tmp_path)
    counts = ours["counts"]
    assert counts[-1]["full"] > counts[-2]["full"]
    ratios = {
        "ten steps, time over eager": (ours["seconds"] / eager["seconds"], "<= 1"),
        "traces after the second rollout": (counts[-1]["traces"] - counts[1]["traces"], "<= 0"),
    }
    record(benchmark, "GRPO on SmolLM2", {"eager": eager["seconds"], "cgbackend": ours["seconds"]}, ratios)
