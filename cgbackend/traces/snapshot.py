"""What a check read, kept so that a later change in place makes it unequal."""

import contextlib
import copy
import enum
import types
from typing import Any

from torch import Tensor

_UNCHANGING = (type, types.ModuleType, types.FunctionType, types.CodeType, enum.Enum, Tensor, str, int, float)
"""Or else whatever a trace reads from one has a check of its own."""


def snapshot(value: Any, inside: frozenset[int] = frozenset()) -> Any:
    """Equal to `value` until something in it changes, at any depth. `inside` has the ids of the values around it."""
    if isinstance(value, _UNCHANGING) or id(value) in inside:
        return value
    inside |= {id(value)}
    if type(value) in (list, tuple):
        return type(value)(snapshot(item, inside) for item in value)
    if type(value) is dict:
        return {key: snapshot(item, inside) for key, item in value.items()}
    if type(value).__eq__ is object.__eq__:
        return _same_object(value, inside)
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it cannot be copied, or holds arrays
        copied = copy.deepcopy(value)
        if (copied == value) is True:
            return copied
    return _same_object(value, inside)


def _same_object(value: Any, inside: frozenset[int]) -> Any:
    return _SameObject(value, snapshot(vars(value), inside)) if hasattr(value, "__dict__") else value


class _SameObject:
    """For an object that is equal only to itself, whatever becomes of its attributes."""

    def __init__(self, value: Any, attributes: dict[str, Any]) -> None:
        self.value = value
        self.attributes = attributes

    def __eq__(self, other: object) -> bool:
        return other is self.value and self.attributes == vars(other)

    def __repr__(self) -> str:
        return f"{type(self.value).__name__}({self.attributes})"
