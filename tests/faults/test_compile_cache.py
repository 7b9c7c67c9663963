"""Inductor's cache folder across settings, processes and damage. Each process runs `main` below."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cgbackend
from cgbackend import Batch
from cgbackend.scope.reasons import Reason
from tests.faults.twins import Between, Twins, rows
from tests.helpers import prepare_at_once

pytestmark = pytest.mark.inductor


def middle(self, h):
    return (h * self.factor).tanh()


def run(door="drop-in", factor=2.0, **options):
    """Two checked steps. Returns the second one's mode, and the cache's hits and misses."""
    counts = torch._dynamo.utils.counters["inductor"]
    before = counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]
    torch.compiler.reset()
    cgbackend.reset()
    pair = Twins(Between(middle=middle, factor=factor), door, compiler="inductor", **options)
    count = 1 + options.get("num_speculative_tokens", 2)
    ran = [pair.step(Batch(count, 1, True), x=rows(count)) for _ in range(2)][1]
    return ran, counts["fxgraph_cache_hit"] - before[0], counts["fxgraph_cache_miss"] - before[1]


def test_one_folder_serves_changed_settings():
    settings = [
        ({}, "PIECEWISE"),
        ({"factor": 3.0}, "PIECEWISE"),
        ({"splitting_ops": ["aten::tanh"]}, "PIECEWISE"),
        ({"door": "runner", "num_speculative_tokens": 2}, "FULL"),
        ({"door": "runner", "num_speculative_tokens": 3}, "FULL"),
    ]
    for options, mode in settings:
        assert run(**options)[0] == mode
    for options, mode in settings:
        ran, hits, misses = run(**options)
        assert (ran, misses) == (mode, 0) and hits


def start(folder):
    command = [sys.executable, "-m", __name__]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, text=True, **pipes)


def finish(process):
    """The process's report, or None if it failed, and what it logged."""
    try:
        out, log = process.communicate(timeout=600)
    finally:
        process.kill()
    assert "Mismatch" not in log and process.returncode >= 0, log
    return json.loads(out.splitlines()[-1]) if process.returncode == 0 else None, log


def assert_right_or_names_the_folder(folder):
    report, log = finish(start(folder))
    assert report is None or report["mode"] == "PIECEWISE"
    if report is None or report["uncompiled"]:
        assert str(folder) in log


@pytest.mark.slow
def test_two_writers_then_a_repeat_then_truncated_entries(tmp_path):
    for report, log in [finish(process) for process in [start(tmp_path), start(tmp_path)]]:
        assert report and report["mode"] == "PIECEWISE" and not report["uncompiled"], log
    assert finish(start(tmp_path))[0] == {"mode": "PIECEWISE", "hits": 1, "misses": 0, "uncompiled": 0}

    entries = [path for name in ("fxgraph", "aotautograd") for path in (tmp_path / name).rglob("*") if path.is_file()]
    libraries = [path for path in tmp_path.rglob("*.so") if b"kernel" in path.read_bytes()]
    assert entries and libraries
    for paths, length in ((entries, 100), (libraries, 10)):
        for path in paths:
            os.truncate(path, length)
        assert_right_or_names_the_folder(tmp_path)


@pytest.mark.slow
def test_a_folder_that_cannot_be_written(tmp_path):
    folder = tmp_path / "cache"
    if os.geteuid() == 0:  # permissions do not hold root back, but a file in the way does
        folder.touch()
    else:
        folder.mkdir(0o555)
    assert_right_or_names_the_folder(folder)


def main():
    prepare_at_once(pytest.MonkeyPatch())
    with torch.no_grad():
        mode, hits, misses = run()
    uncompiled = cgbackend.stats().reasons[Reason.COMPILE_FAILED]
    print(json.dumps({"mode": mode, "hits": hits, "misses": misses, "uncompiled": uncompiled}))


if __name__ == "__main__":
    main()
