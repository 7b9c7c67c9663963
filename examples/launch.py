"""Join the ranks that torchrun started."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

import cgbackend

TIMEOUT = timedelta(minutes=5)
"""Long enough for one rank to compile while the others wait."""


@contextlib.contextmanager
def joined() -> Iterator[tuple[torch.device, dist.ProcessGroup, dist.ProcessGroup]]:
    """Yields this rank's device, a group for the model's collectives, and a CPU group for agreeing on plans."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this example with torchrun; --help shows the command.")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # NCCL needs a GPU for each rank
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    world, cpu_group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=TIMEOUT)
    assert world is not None and isinstance(cpu_group, dist.ProcessGroup)
    try:
        yield device, world, cpu_group
    finally:
        cgbackend.reset()  # NCCL cannot shut down while a graph holds its collectives
        dist.destroy_process_group()
