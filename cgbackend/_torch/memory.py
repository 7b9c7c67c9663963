"""Tensors over raw memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cgbackend._torch.ops import inference_mode, unseen_by_modes


def tensor_at(
    pointer: int, nbytes: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor over memory that it does not own."""
    with unseen_by_modes(), inference_mode(False):
        storage = torch._C._construct_storage_from_data_pointer(pointer, device, nbytes)
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def over_storage(memory: Tensor, shape: Sequence[int], strides: Sequence[int] = ()) -> Tensor:
    """A tensor at the start of `memory`, contiguous by default. It is no view, whose base Dynamo would trace too."""
    with inference_mode(False):
        return memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, strides)  # type: ignore[call-overload]


def part_of(memory: Tensor, start: int, nbytes: int, dtype: torch.dtype) -> Tensor:
    """Some bytes of `memory`, which they keep alive, under a storage of their own: to torch, no two parts alias."""
    with inference_mode(False):
        return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage()[start : start + nbytes])


profiler_enabled = torch.autograd._profiler_enabled
