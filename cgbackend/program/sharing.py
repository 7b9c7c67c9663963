"""Check what compiled code returns against the trace: a result that eager code makes afresh shares no memory.

`_torch/aliasing.py` puts back the copies that it sees Inductor remove. This check does not depend on how one was lost.
It runs when the code is called, as in a capture, and so costs a replay nothing but the copies that it adds.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from cgbackend import _torch

Groups = tuple[tuple[int, ...], ...]
"""For each storage that eager code makes and returns, the positions of the outputs that live in it."""


def fresh_groups(owners: Sequence[Any]) -> Groups:
    """`owners` tells the outputs' storages apart. It has None for an output that is no tensor, or lives in an input."""
    groups: dict[Any, list[int]] = {}
    for position, owner in enumerate(owners):
        if owner is not None:
            groups.setdefault(owner, []).append(position)
    return tuple(map(tuple, groups.values()))


def call_keeping_apart(function: Callable[..., Sequence[Any]], fresh: Groups, *inputs: Any) -> Sequence[Any]:
    outputs = list(function(*inputs))
    taken = {value.untyped_storage() for value in inputs if isinstance(value, Tensor) and _torch.has_storage(value)}
    for positions in fresh:
        storages = {outputs[position].untyped_storage() for position in positions}
        for storage in storages & taken:
            members = [position for position in positions if outputs[position].untyped_storage() is storage]
            for position, copy in zip(members, _copy_together([outputs[member] for member in members]), strict=True):
                outputs[position] = copy
        taken |= storages
    return outputs


def _copy_together(views: Sequence[Tensor]) -> list[Tensor]:
    """The same views, of one copy of the memory that they span."""
    filled = [view for view in views if view.numel()]
    if not filled:
        return [view.clone() for view in views]
    widest = max(filled, key=lambda view: view.itemsize)
    unit = widest.itemsize
    start = min(_first_byte(view) for view in filled) // unit
    end = -(-max(_end_byte(view) for view in filled) // unit)
    memory = widest.as_strided((end - start,), (1,), start).clone()

    def moved(view: Tensor) -> Tensor:
        offset = (_first_byte(view) - start * unit) // view.itemsize
        return memory.view(view.dtype).as_strided(view.shape, view.stride(), offset)

    return [moved(view) if view.numel() else view.clone() for view in views]


def _first_byte(view: Tensor) -> int:
    return int(view.storage_offset()) * view.itemsize


def _end_byte(view: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return _first_byte(view) + (last + 1) * view.itemsize
