"""One error for the ways in which Triton can fail to build a kernel. It builds each at its first launch."""

import contextlib
import importlib
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from cgbackend.scope import signals

OLDEST_CAPABILITY = (7, 0)
"""Inductor's limit too. Triton itself checks none, and for a GPU that lacks an instruction LLVM aborts the process."""


class CannotBuild(RuntimeError):
    """The kernel was not launched, so another form of the op can still run."""

    def __init__(self, op: str, device: torch.device, cause: Exception) -> None:
        super().__init__(
            f"Triton cannot build cgbackend's {op} kernel for {device}. It needs the triton package, a C compiler and"
            f" a GPU that it supports. {type(cause).__name__}: {cause}"
        )


def _start_triton(device: torch.device) -> None:
    from triton import TritonError  # noqa: F401

    if device.type != "cuda":  # Triton's interpreter takes CPU tensors, and needs no driver
        return
    from triton.runtime import driver

    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CAPABILITY:
        raise NotImplementedError(f"this GPU's compute capability is {major}.{minor}, which is below 7.0")
    driver.active.get_current_device()  # the first use compiles Triton's own C helpers


@contextlib.contextmanager
def launching(op: str, tensor: Tensor) -> Iterator[None]:
    """A block that imports and launches the Triton form of `op` on the tensor's device."""
    try:
        _start_triton(tensor.device)
    except Exception as error:
        if signals.is_from_handler(error):
            raise
        raise CannotBuild(op, tensor.device, error) from error
    from triton import TritonError

    try:
        with torch.cuda.device_of(tensor):
            yield
    except TritonError as error:  # from its compiler, from ptxas, or for want of shared memory
        raise CannotBuild(op, tensor.device, error) from error


_MODULES = {"mask_extent": "decode", "decode_attention": "decode", "linears": "linears"}
_UNBUILT: set[tuple[str, torch.device]] = set()
"""Each op whose kernel failed to build on a device. A failed build can take seconds, so it is not tried again."""

Launch = Callable[[ModuleType], None]
"""Takes the module of an op's Triton form."""


def launch_or_raise(op: str, tensor: Tensor, launch: Launch) -> None:
    with launching(op, tensor):
        launch(importlib.import_module(f"cgbackend.kernels.cuda.{_MODULES[op]}"))


def launched(op: str, tensor: Tensor, launch: Launch) -> bool:
    """For an op that has another form. Returns False if its kernel cannot be built."""
    if (op, tensor.device) in _UNBUILT:
        return False
    try:
        launch_or_raise(op, tensor, launch)
    except CannotBuild as error:
        warnings.warn(f"cgbackend decodes with PyTorch's ops in place of its {op} kernel. {error}", stacklevel=2)
        _UNBUILT.add((op, tensor.device))
        return False
    return True
