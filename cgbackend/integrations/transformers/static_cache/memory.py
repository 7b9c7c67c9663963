"""The memory of a static cache. It is kept between calls, so that they replay the same graphs."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.scope import forking

ALWAYS_AMPLE = {"cpu": 2**28, "cuda": 2**23}
"""Bytes of static cache that any model may have to spare."""
SHARE_OF_WEIGHTS = 0.25
"""A larger cache is cut close to its need, and not kept, so that no call takes much more memory than in eager."""


def is_ample(nbytes: int, model: Any) -> bool:
    """It stops counting at enough weights, since a walk over all of them takes as long as a step on a GPU."""
    weights = itertools.chain(model.parameters(), model.buffers())
    totals = itertools.accumulate(weight.numel() * weight.element_size() for weight in weights)
    return nbytes <= ALWAYS_AMPLE.get(model.device.type, 0) or any(nbytes <= SHARE_OF_WEIGHTS * each for each in totals)


class Memory:
    """Flat blocks by name. Every shape that fits in a block has the same address."""

    def __init__(self) -> None:
        self.blocks: dict[Hashable, Tensor] = {}
        self.reserved: dict[Hashable, Tensor] = {}
        """The blocks that warmed-up graphs use. A larger request gets others, so that those graphs stay valid."""
        self.slots = 0
        """The most tokens, over all rows, that the blocks have had room for."""
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        """For each GPU with blocks, the stream that used them last."""

    @property
    def nbytes(self) -> int:
        """Without the reserved blocks."""
        return sum(block.nbytes for block in self.blocks.values())

    @property
    def reserved_bytes(self) -> int:
        return sum(block.nbytes for block in self.reserved.values())

    def reserve(self) -> None:
        self.reserved, self.blocks = self.reserved | self.blocks, {}

    def drop_unreserved(self) -> None:
        self.blocks, self.slots = {}, 0

    def give_up(self, tensors: Sequence[Tensor]) -> None:
        """Their blocks now belong to whoever has the tensors."""
        gone = {tensor.untyped_storage() for tensor in tensors}
        self.blocks, self.reserved = (
            {name: block for name, block in blocks.items() if block.untyped_storage() not in gone}
            for blocks in (self.blocks, self.reserved)
        )

    def is_on_current_streams(self) -> bool:
        return all(torch.cuda.current_stream(device) == last for device, last in self.streams.items())

    def use_current_streams(self) -> None:
        """Work on another stream may still be using the blocks. The allocator must know of each stream, too."""
        for device, last in self.streams.items():
            if (stream := torch.cuda.current_stream(device)) != last:
                stream.wait_stream(last)
                self.streams[device] = stream
                for block in (*self.blocks.values(), *self.reserved.values()):
                    if block.device == device:
                        block.record_stream(stream)

    def take(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """A tensor with any contents. Its first axis is the batch, and is marked dynamic."""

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
            if device.type == "cuda":
                self.streams.setdefault(device, torch.cuda.current_stream(device))
        tensor = _torch.over_storage(blocks[name], shape)
        _torch.mark_static_address(tensor)
        if shape:
            _torch.mark_dynamic(tensor, 0)
        return tensor

    def hold(self, name: Hashable, value: Tensor) -> Tensor:
        return self.take(name, value.shape, value.dtype, value.device).copy_(value)

    def copy_in(self, name: Hashable, states: Tensor, slots: int, at: int) -> Tensor:
        """`states` [batch, heads, length, size] from slot `at` on, with zeros around it."""
        batch, heads, length, size = states.shape
        result = self.take(name, (batch, heads, slots, size), states.dtype, states.device)
        _torch.mark_dynamic(result, 2)
        result[:, :, at : at + length] = states
        # A mask does not hide a NaN that an earlier call left.
        result[:, :, :at] = 0
        result[:, :, at + length :] = 0
        return result


class Shelf:
    """One model's memory between calls. A call takes a Memory out, so no two calls share one."""

    def __init__(self) -> None:
        self.size, self.lock = 1, forking.new_lock()
        self.spare: list[Memory] = []

    def take(self) -> Memory:
        with self.lock:
            return self.spare.pop() if self.spare else Memory()

    def put(self, memory: Memory) -> None:
        """Keep at most `size`. Drop the oldest first, and warmed-up memory last."""
        with self.lock:
            self.spare = sorted([*self.spare, memory], key=lambda each: bool(each.reserved))[-self.size :]

    def release(self) -> None:
        with self.lock:
            self.spare = []
