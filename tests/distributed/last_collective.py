"""A rank that ends right after a collective, on a machine so busy that gloo's threads fall behind."""

import atexit
import ctypes
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from cgbackend import Batch, Config, PerToken, Runner, agree, stats

STEPS = 20


class Summed(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        dist.all_reduce(y)
        return y + 1


def steps():
    """Each starts with gloo's threads at rest."""
    for _ in range(STEPS):
        time.sleep(0.002)
        yield


def refusal():
    for _ in steps():
        with pytest.raises(ValueError, match="rank 0 raised"):
            agree(["no pass"])


def replay():
    config = Config(max_cudagraph_capture_size=1, compiler="eager", capture_collectives=True)
    runner = Runner(Summed(), config, {"x": PerToken(torch.float32)}, group=group)
    runner.capture()
    assert [runner.run(Batch(1, 1, uniform_decode=True), x=torch.ones(1)).item() for _ in steps()] == [3] * STEPS
    assert stats(runner).steps["FULL"] == STEPS


def between_pieces():
    model = torch.compile(Summed(), backend="cgbackend", options={"compiler": "eager"})
    assert [model(torch.ones(1)).item() for _ in steps()] == [3] * STEPS
    assert stats().steps["PIECEWISE"] == STEPS - 1


# This runs after any later hook, and keeps the GIL while it sleeps. A thread that still needs it is left waiting.
atexit.register(ctypes.PyDLL(None).usleep, 50_000)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # new threads inherit it
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
group = dist.group.WORLD  # it outlives `destroy_process_group`, and so do its threads
dist.barrier()
for thread in Path("/proc/self/task").iterdir():
    if "gloo" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
with torch.no_grad():
    globals()[sys.argv[1]]()
dist.destroy_process_group()
