"""Notice that a split op gives a tensor other memory or another layout, as `tensor.data = other` does."""

from typing import Any

from torch import Tensor

from cgbackend import _torch


class Places:
    def __init__(self) -> None:
        self.before: list[tuple[Tensor, Tensor]] = []

    def note(self, value: Any) -> None:
        is_plain = isinstance(value, Tensor) and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        if is_plain and _torch.has_storage(value) and not value.is_nested:
            with _torch.unseen_by_modes():
                self.before.append((value, value.data))

    def undo(self) -> bool:
        """Put each tensor back where it was. Returns whether any had moved."""
        moved = [(tensor, old) for tensor, old in self.before if _place(tensor) != _place(old)]
        for tensor, old in moved:
            tensor.data = old
        return bool(moved)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
