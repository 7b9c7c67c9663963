"""C++ for the CPU: our kernels, and the loop that replays a graph in one call.

A launch here is a C function with its arguments as 64-bit words. Launches that follow each other join into one list.
Every use has a form in Python as well, for machines on which the library cannot be built.
"""

import array
import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.kernels.cpu.library import load

MAX_ARGUMENTS = 32
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_DTYPES = (*_FLOATS, torch.int32, torch.int64, torch.bool, torch.int8, torch.uint8, torch.float64)
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}
_ERRORS = (None, ValueError, IndexError, RuntimeError)
_ZEROS = [(0,) * count for count in range(11)]

Launch = Callable[[], Any]
ABSENT = _ZEROS[10]
"""In place of an optional tensor."""


class Launches:
    """Calling it makes them all, without Python in between. It holds addresses, and keeps no tensor's memory alive."""

    __slots__ = ("kept", "words")

    def __init__(self, words: Iterable[int], kept: Any = None) -> None:
        """`kept` is whatever else the words point into."""
        self.words, self.kept = array.array("q", words), kept

    def __call__(self) -> None:
        library: Any = load()
        if failure := _ERRORS[library.run_launches(*self.words.buffer_info())]:
            raise failure(library.last_error().decode(errors="replace"))


def join(launches: Iterable[Launch]) -> list[Launch]:
    """The same work, with each run of native launches as one."""
    joined: list[Launch] = []
    for kind, run in itertools.groupby(launches, type):
        if kind is Launches:
            parts: list[Any] = list(run)
            joined.append(Launches(itertools.chain.from_iterable(p.words for p in parts), [p.kept for p in parts]))
        else:
            joined += run
    return joined


def takes(*tensors: Tensor) -> bool:
    """Whether our kernels can work on these tensors of floats or bytes. They read each last axis as vectors."""
    plain = all(
        t.dtype in (*_FLOATS, torch.int8, torch.uint8) and (t.stride(-1) == 1 or t.size(-1) == 1) for t in tensors
    )
    return plain and load() is not None


def kernel(name: str, *fields: Tensor | float | tuple[int, ...], starts_threads: bool = False) -> Launches:
    """A launch of one of our kernels. `fields` are those of the struct that it takes."""
    block = array.array("q")
    for field in fields:
        if isinstance(field, Tensor):
            unused = _ZEROS[4 - field.ndim]
            block.extend(
                (field.data_ptr(), _DTYPE_NUMBERS[field.dtype], *field.shape, *unused, *field.stride(), *unused)
            )
        elif isinstance(field, float):
            block.frombytes(struct.pack("d", field))
        else:
            block.extend(field if isinstance(field, tuple) else (field,))
    return Launches((_kernel_address(name), starts_threads, 1, block.buffer_info()[0]), block)


@functools.cache
def _kernel_address(name: str) -> int:
    return address(getattr(load(), name))


def lanes() -> int:
    """The float32 values in one of the library's vectors."""
    library: Any = load()
    return library.vector_lanes()


def address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def call(function: int, words: Sequence[Any], starts_threads: bool = True) -> Launches | None:
    """A launch of any C function of pointers and integers. None if it is not one, or has too many arguments."""
    if len(words) > MAX_ARGUMENTS or set(map(type, words)) - {int} or load() is None:
        return None
    return Launches((function, starts_threads, len(words), *words))


def product(name: str, *operands: Tensor, out: Tensor, beta: float = 1, alpha: float = 1) -> Launch:
    """A launch of torch's "mm", "bmm" or "addmm" into `out`. It keeps the tensors alive."""
    if load() is None or isinstance(beta + alpha, complex):
        factors = {"beta": beta, "alpha": alpha} if name == "addmm" else {}
        return functools.partial(getattr(torch, name), *operands, **factors, out=out)
    *addend, first, second = map(_torch.tensor_handle, operands)
    function = address(_torch.c_product(name))
    fields = function, _torch.tensor_handle(out), first, second, sum(addend), float(beta), float(alpha)
    launch = kernel("product", *fields, starts_threads=True)
    launch.kept = launch.kept, operands, out
    return launch


def run(launches: Iterable[Launch]) -> None:
    for launch in launches:
        launch()
