"""The contract that both engines keep.

1. Capture runs Python once and changes nothing: no state, no RNG, no collective. Outputs are undefined until replay.
2. Replay runs none of that Python. Addresses, scalars and branches are frozen. An op from `kernels/` is one launch.
3. Reading a tensor's value on the host during capture raises CaptureError, and leaves the engine usable.
4. Graphs share one pool. A block is taken for as long as a tensor from `capture` refers to it, and free for later
   captures after that. So any replay may overwrite another's outputs, and memory does not grow with the graphs' number.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.scope import forking


class CaptureError(RuntimeError):
    """The function does something that a replay would not repeat."""


class Buffer(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


@dataclass
class Captured:
    replay: Callable[[], None]
    buffers: list[Tensor]
    """To be filled before each replay."""
    result: Any
    hidden: dict[torch.UntypedStorage, bool]
    """What `tracked` calls used besides their arguments, each with whether they may have written it."""


class Engine(abc.ABC):
    needs_warm_up = True
    """Libraries tune and allocate on their first use at a size, which they cannot do during a capture."""
    unfit_allocator: str | None = None
    """The name of an allocator under which nothing can be captured."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = forking.new_lock()
        """Hold it from the first write to a buffer until the last output has been copied out."""
        self.user: int | None = None
        """The thread that is between those two points."""

    @abc.abstractmethod
    def capture(self, fn: Callable[..., Any], buffers: Sequence[Buffer] = (), collectives: bool = False) -> Captured:
        """Record `fn(*buffers)`, with the buffers allocated in the pool. Graphs do not keep other tensors alive."""

    @abc.abstractmethod
    def pool_bytes(self) -> int: ...

    @abc.abstractmethod
    def release(self) -> None:
        """Give the pool's memory back. No graph may be replayed afterwards."""

    @abc.abstractmethod
    def before_use(self) -> None:
        """Order the work that follows after the last use of the pool."""

    @abc.abstractmethod
    def unavailable(self) -> bool:
        """This thread is inside a capture, or in the middle of a step that has live values in the pool."""


def alias(tensor: Tensor) -> Tensor:
    """The same memory, without keeping it allocated."""
    if tensor.numel() == 0:
        with _torch.unseen_by_modes(), _torch.inference_mode(False):
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    nbytes = span(tensor.shape, tensor.stride()) * tensor.element_size()
    result = _torch.tensor_at(data_ptr(tensor), nbytes, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    if tensor.is_conj() or tensor.is_neg():
        raise CaptureError("a lazily conjugated tensor cannot be held by address")
    return result


def copy_results(outputs: Any, result: Any) -> None:
    """Put what an op has just returned into the tensors that stood for it during the capture."""
    if isinstance(outputs, Tensor):
        if outputs.numel():
            outputs.copy_(result)
    elif isinstance(outputs, list | tuple):
        for output, item in zip(outputs, result, strict=True):
            copy_results(output, item)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


data_ptr: Callable[[Tensor], int] = Tensor.data_ptr
"""Taken before any capture, which replaces the method for a while. A torch function mode still finds the new one."""
