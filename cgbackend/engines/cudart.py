"""The few calls of the CUDA runtime that torch does not offer. Torch has loaded the library for the whole process."""

import ctypes
import functools
import sys
from typing import Any

import torch

_NON_BLOCKING = _THREAD_LOCAL = _AUTO_FREE_ON_LAUNCH = 1
"""cudaStreamNonBlocking, cudaStreamCaptureModeThreadLocal and cudaGraphInstantiateFlagAutoFreeOnLaunch."""

Handle = ctypes.c_void_p


@functools.cache
def _function(name: str) -> Any:
    if torch.version.hip:  # ROCm has the same calls and constants
        name = name.replace("cuda", "hip", 1)
    if sys.platform == "win32":
        return ctypes.CDLL(f"cudart64_{str(torch.version.cuda).split('.')[0]}.dll")[name]
    return ctypes.CDLL(None)[name]


def _call(name: str, *args: Any) -> None:
    if error := _function(name)(*args):
        _function("cudaGetLastError")()  # or torch's next launch would report it again
        describe = _function("cudaGetErrorString")
        describe.restype = ctypes.c_char_p
        raise RuntimeError(f"CUDA error in {name}: {describe(error).decode()}")


def new_stream() -> int:
    """On the current device. It does not wait for the default stream, and is never destroyed."""
    stream = Handle()
    _call("cudaStreamCreateWithFlags", ctypes.byref(stream), _NON_BLOCKING)
    assert stream.value is not None
    return stream.value


def is_capturing(stream: int) -> bool:
    """Also where the capture has been invalidated, and has yet to be ended."""
    status = ctypes.c_int()
    _call("cudaStreamIsCapturing", Handle(stream), ctypes.byref(status))
    return status.value != 0


def begin_capture(stream: int) -> None:
    _call("cudaStreamBeginCapture", Handle(stream), _THREAD_LOCAL)


def end_capture(stream: int) -> Handle:
    """Returns a graph that is ready to launch. An invalidated capture is ended too, and then raises."""
    graph, ready = Handle(), Handle()
    _call("cudaStreamEndCapture", Handle(stream), ctypes.byref(graph))
    try:
        _call("cudaGraphInstantiateWithFlags", ctypes.byref(ready), graph, ctypes.c_ulonglong(_AUTO_FREE_ON_LAUNCH))
    finally:
        _call("cudaGraphDestroy", graph)
    return ready


def launch(graph: Handle, stream: int) -> None:
    _call("cudaGraphLaunch", graph, Handle(stream))


def destroy(graph: Handle) -> None:
    """A launch that is in flight still runs to its end."""
    _call("cudaGraphExecDestroy", graph)
