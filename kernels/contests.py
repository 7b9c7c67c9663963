"""Where one of our Triton kernels has been timed faster than the library call that it stands in for.

The backend puts these kernels into models that never asked for them, so each runs only where it has won.
`graphs/timing.py` holds the contests.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Contest(NamedTuple):
    """One op on one device, for a class of shapes that `sizes` stands for."""

    op: str
    device: torch.device
    dtype: torch.dtype
    sizes: tuple[tuple[str, int | tuple[int, ...]], ...]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {size}" for name, size in self.sizes)
        return f"{self.op} in {str(self.dtype).removeprefix('torch.')} ({sizes})"

    def sample(self, *shape: int) -> Tensor:
        """Values to time on. They leave torch's own generator alone."""
        generator = torch.Generator(self.device).manual_seed(sum(shape))
        return torch.randn(shape, generator=generator, dtype=self.dtype, device=self.device)


class Rivals(NamedTuple):
    """Two ways to compute the same tensors from the same samples."""

    ours: Callable[[], Sequence[Tensor]]
    library: Callable[[], Sequence[Tensor]]


WON: set[Contest] = set()


def is_won(contest: Contest) -> bool:
    return contest in WON


def is_ever_won(op: str, device: torch.device) -> bool:
    return any((contest.op, contest.device) == (op, device) for contest in list(WON))


def class_of(size: int) -> int:
    """The next power of four. Sizes of one class are timed at that one."""
    return 4 ** -(-(size - 1).bit_length() // 2)
