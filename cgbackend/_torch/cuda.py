"""CUDA's allocator, libraries and generators around a capture."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

CAPTURE_TAKES_GENERATOR = torch.__version__.split(".")[:2] == ["2", "11"]
"""While a `torch.cuda.CUDAGraph` captures, no other thread can draw from the default generator."""


_WAITS_FOR_A_DEVICE = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


def allocator_without_pools() -> str | None:
    """The allocator's name, if it is one that gives freed memory back at once. Graphs keep such memory's addresses."""
    is_caching = getattr(torch._C, "_cuda_cudaCachingAllocator_is_enabled", None)  # torch 2.11 cannot be asked
    if not (is_caching() if is_caching else os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"):
        return "caching is turned off"
    backend = torch.cuda.get_allocator_backend()
    return None if backend == "native" else backend


def around_device_waits(around: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """From now on, each wait of torch's for a whole device runs inside `around()`, in whichever thread."""

    def wait(original: Callable[..., None], *args: Any) -> None:
        with around():
            original(*args)

    for name in _WAITS_FOR_A_DEVICE:
        setattr(torch._C, name, functools.partial(wait, getattr(torch._C, name)))


def gpu_milliseconds(launch: Callable[[], None]) -> float:
    """The best of many runs, by Inductor's benchmark. Like a model's other layers, it empties the L2 cache."""
    from torch._inductor.runtime.benchmarking import InductorBenchmarker

    benchmarker: Any = InductorBenchmarker()
    return benchmarker.benchmark_gpu(launch, is_vetted_benchmarking=True)


def store_of_job() -> Any:
    """The key-value store that the ranks of the default process group share, if there is one."""
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.distributed_c10d._get_default_store() if is_ranked else None


def allocate_to_pool(device: torch.device, pool: Any) -> None:
    """This thread's tensors come from the pool, until `stop_allocating_to_pool`. It lives until `release_pool`."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it has stopped already
        torch._C._cuda_endAllocateToPool(device.index, pool)


def release_pool(device: torch.device, pool: Any) -> None:
    torch._C._cuda_releasePool(device.index, pool)


def current_stream_handle(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def uploads_are_visible() -> bool:
    return torch._C._only_lift_cpu_tensors()


def set_uploads_visible(visible: bool) -> None:
    """Whether a dispatch mode of this thread sees the copy that `torch.tensor(..., device="cuda")` makes."""
    torch._C._set_only_lift_cpu_tensors(visible)
