"""Capture a function's launches once, and replay them: on CUDA, and on the CPU."""

import threading

import torch

from cgbackend.engines.cpu import CPUEngine
from cgbackend.engines.cuda import CUDAEngine
from cgbackend.engines.engine import Buffer, Captured, CaptureError, Engine
from cgbackend.scope import forking

__all__ = ["Buffer", "CaptureError", "Captured", "Engine", "engine_for"]

_ENGINES: dict[torch.device, Engine] = {}
_LOCK = forking.new_lock()


def engine_for(device: torch.device) -> Engine:
    """Each device has one engine, and so one pool that all models and Runners share."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    with _LOCK:
        if device not in _ENGINES:
            _ENGINES[device] = {"cpu": CPUEngine, "cuda": CUDAEngine}[device.type](device)
        return _ENGINES[device]


@forking.in_child
def _forget_other_threads() -> None:
    """A new thread may get the number of one that was in the middle of a step."""
    for engine in _ENGINES.values():
        if engine.user != threading.get_ident():
            engine.user = None
