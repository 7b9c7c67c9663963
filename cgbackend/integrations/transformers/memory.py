"""The memory of a static cache. It is kept between calls, so that they replay the same graphs."""

import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cgbackend import _torch, statistics
from cgbackend._torch import is_unwritten, watch_writes


@dataclass(frozen=True)
class _Copy:
    """A tensor that a caller was given, and that equals the start of a block."""

    tensor: "weakref.ref[Tensor]"
    shape: torch.Size
    block_shape: torch.Size


class Memory:
    """Flat blocks by name. Every shape that fits in a block has the same address."""

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Tensor] = {}
        self.reserved: dict[Hashable, Tensor] = {}
        """The blocks that warmed-up graphs use. A larger request gets others, so that those graphs stay valid."""
        self.copies: dict[Hashable, _Copy] = {}
        self.streams: list[torch.cuda.Stream] = []

    @property
    def nbytes(self) -> int:
        """Without the reserved blocks."""
        return sum(block.nbytes for block in self.blocks.values())

    def reserve(self) -> None:
        self.reserved, self.blocks, self.copies = self.reserved | self.blocks, {}, {}

    def drop_unreserved(self) -> None:
        self.blocks, self.copies = {}, {}

    def use_current_streams(self, devices: set[torch.device]) -> None:
        """Work on another stream may still be using the blocks, so a change of stream starts afresh."""
        streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]
        if streams != self.streams:
            self.blocks, self.reserved, self.copies, self.streams = {}, {}, {}, streams

    def take(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor with any contents. Its first axis is the batch, and is marked dynamic."""
        self.copies.pop(name, None)

        def fits(block: Tensor | None) -> bool:
            return (
                block is not None
                and block.numel() >= math.prod(shape)
                and (block.dtype, block.device) == (dtype, device)
            )

        blocks = self.reserved if fits(self.reserved.get(name)) else self.blocks
        if not fits(blocks.get(name)):
            blocks.pop(name, None)  # freed before its successor is made
            with torch.inference_mode(False):
                blocks[name] = torch.empty(math.prod(shape), dtype=dtype, device=device)
        tensor = _torch.over_storage(blocks[name], shape)
        _torch.mark_static_address(tensor)
        if shape:
            _torch.mark_dynamic(tensor, 0)
        return tensor

    def hold(self, name: Hashable, value: Tensor) -> Tensor:
        return self.take(name, value.shape, value.dtype, value.device).copy_(value)

    def copy_in(self, name: Hashable, states: Tensor, slots: int, at: int, known: int) -> Tensor:
        """`states` [batch, heads, length, size] from slot `at` on, with zeros around it.

        Its first `known` tokens are those that `copy_out` last gave, so they may be in place already.
        """
        batch, heads, length, size = states.shape
        copy = self.copies.get(name)
        result = self.take(name, (batch, heads, slots, size), states.dtype, states.device)
        _torch.mark_dynamic(result, 2)
        if copy is None or copy.block_shape != result.shape or copy.shape[2] != known or at:
            known = 0
        result[:, :, at + known : at + length] = states[:, :, known:]
        # A mask does not hide a NaN that an earlier call left.
        result[:, :, :at] = 0
        result[:, :, at + length :] = 0
        return result

    def copy_out(self, name: Hashable, states: Tensor, begin: int, end: int) -> Tensor:
        result = states[:, :, begin:end].clone(memory_format=torch.contiguous_format)
        if begin == 0:
            watch_writes(result)
            self.copies[name] = _Copy(weakref.ref(result), result.shape, states.shape)
        return result

    def forget_copies_but(self, tensors: Sequence[Tensor]) -> bool:
        """Keep track only of the copies that are among `tensors` and unchanged. Returns whether there is one."""
        present = {id(tensor): tensor.shape for tensor in tensors if tensor.is_contiguous() and is_unwritten(tensor)}
        self.copies = {name: copy for name, copy in self.copies.items() if present.get(id(copy.tensor())) == copy.shape}
        return bool(self.copies)


class Shelf:
    """One model's memory between calls. A call takes a Memory out, so no two calls share one."""

    def __init__(self) -> None:
        self.size, self.lock = 1, threading.Lock()
        self.spare: list[Memory] = []
        statistics.KEEPERS.add(self)

    def take(self) -> Memory:
        with self.lock:
            return self.spare.pop() if self.spare else Memory()

    def put(self, memory: Memory) -> None:
        """The latest are kept, and those of a warm-up before any other."""
        with self.lock:
            self.spare = sorted([*self.spare, memory], key=lambda each: bool(each.reserved))[-self.size :]

    def release(self) -> None:
        with self.lock:
            self.spare = []
