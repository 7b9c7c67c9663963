"""A digest of all that a value holds, which is the same in another process only if the contents are.

A trace may take anything out of a class or a function without a check: an attribute, a default, a closure's value. So
all of it is compared, however deep. A difference that the trace never read costs a miss, and nothing worse.
"""

import abc
import collections
import contextlib
import functools
import logging
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from cgbackend import _torch
from cgbackend.cache_dir.describe import BY_TEXT, NotPortable, describe, is_namespace, qualified_name
from cgbackend.cache_dir.folder import digest


class ReadByPath:
    """A base for our own objects that a trace can reach, and that lead on to all of a model's traces and graphs."""


_DESCRIBED = (types.ModuleType, types.CodeType, _torch.OpOverload, _torch.OpOverloadPacket, torch.library.CustomOpDef)
_BY_CLASS = (
    ReadByPath,
    torch.Tensor,
    torch.nn.Module,
    logging.Logger,
    weakref.ref,
    weakref.WeakKeyDictionary,
    weakref.WeakSet,
)
"""A trace can read these only by a path, and each path has a check."""
_FIELDS = {
    types.MethodType: ("__func__",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
}
"""What objects that are written in C hold outside their `__dict__`."""
_BOOKKEEPING = ("__slotnames__", "___needs_generation_tag_patch", "___needs_mutation_patch", "_torchdynamo_wrapper_id")
"""Python and Dynamo add these to a class or a function when they copy, trace or wrap it."""
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Contents:
    """Digests values one after another. What an earlier one held is only referred to, which also ends cycles."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, int]] = {}
        self.classes: list[type] = []
        """Those that were given, without those inside other values."""

    def digest(self, values: Iterable[Any]) -> str:
        found: list[Any] = []
        for value in values:
            if isinstance(value, type) and value not in self.classes:
                self.classes.append(value)
            pending = [value]
            while pending:
                label, parts = self._open(pending.pop())
                found.append((label, len(parts)))
                pending += parts
        return digest(found)

    def subclass_tests(self) -> list[Any]:
        """A class can be made a subclass from outside, as by `Sequence.register`, which leaves no sign in it."""
        found = []
        for base in self.classes:
            test = type(base).__instancecheck__
            package = getattr(test, "__module__", "builtins").partition(".")[0]
            if package not in ("torch", "typing_extensions", *sys.stdlib_module_names):
                raise NotPortable(f"{qualified_name(test)}, which runs without being traced")
            if isinstance(base, abc.ABCMeta):
                with contextlib.suppress(TypeError):  # most protocols refuse the test
                    found.append([issubclass(cls, base) for cls in self.classes])
        return found

    def _open(self, value: Any) -> tuple[Any, list[Any]]:
        """Plain data for the value itself, and the values inside it."""
        kind = type(value)
        if kind in BY_TEXT:
            return repr(value), []
        if kind is tuple:
            return "tuple", list(value)
        if id(value) in self.seen:
            return self.seen[id(value)][1], []
        self.seen[id(value)] = value, len(self.seen)
        if issubclass(kind, _DESCRIBED) or is_namespace(value):
            return describe(value), []
        if issubclass(kind, _BY_CLASS):
            return "an instance", [kind]
        if issubclass(kind, type):
            return _open_class(value)
        if kind is types.FunctionType:
            return _open_function(value)
        return _open_object(value)


def _open_class(cls: type) -> tuple[Any, list[Any]]:
    # Dynamo and FX patch Module while they work, and the trace's checks cover what it takes from there.
    if cls.__flags__ & _IMMUTABLE or cls is torch.nn.Module:
        return qualified_name(cls), []
    members = {"__annotations__": None} | _attributes(cls)  # asking for them gives a class empty ones
    members["__annotations__"] = members["__annotations__"] or None
    package = describe(sys.modules.get(str(cls.__module__).partition(".")[0]))
    names = sorted(members)
    return (qualified_name(cls), package, names), [type(cls), *cls.__bases__, *(members[name] for name in names)]


def _open_function(function: types.FunctionType) -> tuple[Any, list[Any]]:
    """Its globals are read by a path."""
    module, code = function.__globals__.get("__name__"), function.__code__
    if str(module).startswith("cgbackend."):  # our source is in the key
        return code.co_qualname, []
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty one
            cells.append(cell.cell_contents)
    label = module, function.__name__, describe(code)
    return label, [function.__defaults__, function.__kwdefaults__, _attributes(function), *cells]


def _attributes(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}


def _open_object(value: Any) -> tuple[Any, list[Any]]:
    kind = type(value)
    parts = [getattr(value, name) for base in kind.__mro__ for name in _FIELDS.get(base, ())]
    for base in kind.__mro__:
        slots = vars(base).values() if "__slots__" in vars(base) else ()
        parts += [getattr(value, slot.__name__, None) for slot in slots if type(slot) is types.MemberDescriptorType]
    with contextlib.suppress(AttributeError):
        parts.append(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, dict):
        parts += dict.items(value)
    elif issubclass(kind, types.MappingProxyType):
        parts += value.items()
    elif issubclass(kind, set | frozenset):
        parts += sorted(value, key=lambda item: Contents().digest([item]))
    elif issubclass(kind, list | tuple | collections.deque):
        parts += value
    else:
        return _text_from_c(value), [kind, *parts]
    return "a container", [kind, *parts]


def _text_from_c(value: Any) -> str | None:
    """The state of an object that is written in C, such as a pattern or a subclass of int, shows only in its text."""
    show = next(vars(base)["__repr__"] for base in type(value).__mro__ if _shows_from_c(base))
    text = show(value)
    return None if " at 0x" in text else text


def _shows_from_c(cls: type) -> bool:
    return "__repr__" in vars(cls) and not isinstance(vars(cls)["__repr__"], types.FunctionType)
