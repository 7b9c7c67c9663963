"""A simulated GPU under torch's real CUDA build. Start Python on it with `python -m tests.simgpu`.

docs/cuda.md says what it can and cannot show.
"""

import contextlib
import ctypes
import functools
import os
from collections import Counter

# In the order of the enum in driver/driver.h.
COUNTERS = (
    "launch",  # kernels, copies and fills that were given to a stream outside any graph
    "captured",  # those that went into a graph instead
    "graph_launch",
    "graph_nodes",  # the nodes of the graphs that were launched
    "sync",  # calls in which a slow device would have kept the host waiting
    "h2d",  # copies by direction; each is also a launch, or captured
    "d2h",
    "d2d",
    "malloc",  # allocations of device memory that torch's cache could not serve
    "host_alloc",  # the same for pinned memory
    "begin",  # captures that were begun
    "invalidated",  # captures that broke a rule
    "escaped",  # launches that a capturing thread gave to a stream outside its capture
    "load_in_capture",  # kernels that were loaded during a capture
    "orphan",  # launches that were refused because nothing could give their values
    "triton",  # Triton kernels that have run, in a graph or not
)


def active():
    """Whether this process runs on the simulator."""
    return "SIMGPU_DRIVER" in os.environ


@functools.cache
def driver():
    if not active():
        raise RuntimeError("This process is not on the simulator. Start it with `python -m tests.simgpu`.")
    library = ctypes.CDLL(os.environ["SIMGPU_DRIVER"])
    library.simgpu_counter.restype = ctypes.c_long
    library.simgpu_is_lagging.restype = ctypes.c_bool
    library.simgpu_device_can_access.restype = ctypes.c_bool
    library.simgpu_device_can_access.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def counts():
    """What this process has asked of the driver so far. Subtract an earlier result to get the cost of a block."""
    return Counter({name: driver().simgpu_counter(index) for index, name in enumerate(COUNTERS)})


@contextlib.contextmanager
def lagging():
    """Makes the device as slow as CUDA allows: work runs only when the host waits for it, or when the block ends.

    Until then its events are not ready, a copy from pinned memory has not read its source, and a copy to pinned memory
    has not arrived. So a loop that only polls never ends. Use it from one thread at a time.
    """
    was_lagging = driver().simgpu_is_lagging()
    driver().simgpu_set_lagging(True)
    try:
        yield
    finally:
        error = driver().simgpu_set_lagging(was_lagging)
    if error:
        raise RuntimeError(f"CUDA error {error} in work that was held back; stderr has its cause")
