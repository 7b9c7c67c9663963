"""Start-up, each in a fresh process. Cold means an empty Inductor cache folder."""

import os
import subprocess
import sys
from pathlib import Path

from bench.harness import record


def start(*arguments, cache=None):
    env = os.environ | ({"TORCHINDUCTOR_CACHE_DIR": str(cache)} if cache else {})
    command = [sys.executable, "-m", "bench.startup", *arguments]
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parent.parent, timeout=1800)
    return float(output.split()[-1])


def test_to_the_third_decode_step(benchmark, tmp_path):
    names = ("inductor", "cgbackend")
    times = {
        f"{name}, {cache}": start("decode", name, cache=tmp_path / name) for cache in ("cold", "warm") for name in names
    }
    ratios = {
        f"{cache} time over inductor's": (times[f"cgbackend, {cache}"] / times[f"inductor, {cache}"], target)
        for cache, target in (("cold", "<= 0.5"), ("warm", "<= 1.1"))
    }
    record(benchmark, "SmolLM2 start-up", times, ratios)


def test_capturing_full_as_well(benchmark):
    """With a warm cache, where compiling hides the least."""
    start("capture", "PIECEWISE")
    times = {mode: start("capture", mode) for mode in ("PIECEWISE", "FULL_AND_PIECEWISE")}
    ratio = times["FULL_AND_PIECEWISE"] / times["PIECEWISE"]
    record(benchmark, "SmolLM2 Runner.capture()", times, {"time with FULL over without": (ratio, "<= 1.15")})
