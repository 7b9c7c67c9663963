"""Recording the launches of Inductor's CPU code."""

import ctypes
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cgbackend._torch.cpp_source import READS

_RECORDING = threading.local()


def inductor_call_patch() -> tuple[type, str, Callable[..., Any]]:
    """A stand-in for calling compiled code that, after `record_inductor`, records and does not launch."""
    from torch._inductor.output_code import CompiledFxGraph

    original = CompiledFxGraph.__call__

    def call(self: Any, inputs: list[Any]) -> Any:
        hooks = getattr(_RECORDING, "hooks", None)
        return original(self, inputs) if hooks is None else _redirected(self.current_callable, *hooks)(inputs)

    return CompiledFxGraph, "__call__", call


def record_inductor(allocate: Callable[..., Tensor], launch: Callable[..., None], product: Callable[..., None]) -> None:
    """Inductor's CPU wrappers allocate and launch outside the dispatcher. Send this thread's to the hooks.

    `launch` gets a generated kernel and its arguments, and `product` the name of a matrix product and its arguments.
    """
    _RECORDING.hooks = (allocate, launch, product)


def stop_recording_inductor() -> None:
    _RECORDING.hooks = None


class _Products:
    """Stands in for a wrapper's library calls. Most are matrix products into a buffer, which need no dispatcher."""

    def __init__(self, kernels: Any, product: Callable[..., None]) -> None:
        self.kernels, self.product = kernels, product

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self.product, name) if name in ("mm", "addmm", "bmm") else getattr(self.kernels, name)


def _redirected(
    wrapper: Any, allocate: Callable[..., Tensor], launch: Callable[..., None], product: Callable[..., None]
) -> Callable[..., Any]:
    """A copy of a generated wrapper with its own globals, as other threads may be running the original."""
    function = getattr(wrapper, "__func__", wrapper)
    old = getattr(function, "__globals__", {})
    if "empty_strided_cpu" not in old:
        raise NotImplementedError("compiled code without a Python wrapper cannot be recorded")
    new = old | {"empty_strided_cpu": allocate}
    if "extern_kernels" in old:
        new["extern_kernels"] = _Products(old["extern_kernels"], product)
    for name, value in old.items():
        if name.startswith("cpp_") and callable(value):
            new[name] = functools.partial(launch, value)
        elif isinstance(value, types.FunctionType) and value.__globals__ is old:
            new[name] = types.FunctionType(value.__code__, new)
    copy = types.FunctionType(function.__code__, new)
    return copy if function is wrapper else types.MethodType(copy, wrapper.__self__)


@functools.lru_cache(4096)
def c_kernel(kernel: Callable[..., Any]) -> Any:
    """The C function behind the Python binding of a generated kernel, or None."""
    path = getattr(getattr(kernel, "__self__", None), "__file__", None)
    return path and getattr(ctypes.CDLL(path), "kernel", None)


@functools.lru_cache(4096)
def arguments_read(kernel: Any) -> bytes | None:
    """For a kernel with a C function, b"1" for each argument that it reads. None unless it may run on one thread."""
    function = getattr(ctypes.CDLL(kernel.__self__.__file__), READS, None)
    return function and ctypes.cast(function, ctypes.c_char_p).value


@functools.cache
def c_product(name: str) -> Any:
    """From the C interface that torch keeps stable for AOTInductor."""
    return getattr(ctypes.CDLL(torch._C.__file__), f"aoti_torch_cpu_{name}_out")


def tensor_handle(tensor: Tensor) -> int:
    """The one word of which a C++ `at::Tensor` consists."""
    return tensor._cdata
