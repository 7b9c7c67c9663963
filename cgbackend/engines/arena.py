"""The CPU engine's pool."""

import bisect
import functools
import mmap
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.engines.engine import data_ptr, span

ALIGNMENT = 64
SEGMENT_BYTES = 1 << 28
"""Address space only: a page takes memory once it is written."""


class Segment:
    def __init__(self, nbytes: int) -> None:
        with _torch.unseen_by_modes():
            self.memory = torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=torch.uint8)
        self.start, self.end = data_ptr(self.memory), data_ptr(self.memory) + nbytes
        self.high = self.start
        self.taken: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int | None:
        """The lowest gap that fits, so that graphs of all sizes use the same pages, in whatever order they come."""
        start = self.start
        for begin, end in self.taken:
            if begin - start >= nbytes:
                break
            start = end
        if start + nbytes > self.end:
            return None
        bisect.insort(self.taken, (start, start + nbytes))
        self.high = max(self.high, start + nbytes)
        return start


class Arena:
    """Hands out tensors, and takes a block back when the last tensor over it has died."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._watched: dict[int, tuple[weakref.ref[torch.UntypedStorage], Segment, int]] = {}
        self._dead: dict[int, object] = {}

    @property
    def nbytes(self) -> int:
        return sum(segment.high - segment.start for segment in self.segments)

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        needed = span(shape, strides) * dtype.itemsize
        nbytes = max(-(-needed // ALIGNMENT), 1) * ALIGNMENT
        for segment in self.segments:
            if (start := segment.take(nbytes)) is not None:
                break
        else:
            segment = Segment(max(nbytes, SEGMENT_BYTES))
            self.segments.append(segment)
            start = segment.take(nbytes)
        assert start is not None
        tensor = _torch.tensor_at(start, needed, shape, strides, dtype, torch.device("cpu"))
        note_death = functools.partial(self._dead.__setitem__, start)  # in Python code, a Ctrl-C would be swallowed
        self._watched[start] = weakref.ref(tensor.untyped_storage(), note_death), segment, nbytes
        return tensor

    def collect(self) -> list[tuple[int, int]]:
        """Free the blocks whose tensors have died, and return each one's address and length."""
        freed = []
        while self._dead:
            start, _ = self._dead.popitem()
            _, segment, nbytes = self._watched.pop(start)
            segment.taken.remove((start, start + nbytes))
            freed.append((start, nbytes))
        return freed
