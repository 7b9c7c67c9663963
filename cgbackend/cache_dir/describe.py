"""Plain data that stands for a value, and is equal in another process only if the value is the same there."""

import enum
import functools
import inspect
import logging
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from cgbackend import _torch
from cgbackend.cache_dir.folder import digest

BY_TEXT = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, slice),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)


class NotPortable(Exception):
    """Nothing tells whether another process has the same value."""


def describe(value: Any) -> Any:
    if type(value) in BY_TEXT:
        return repr(value)
    if type(value) in (tuple, list, _torch.Draws):
        return [type(value).__name__, *map(describe, value)]
    if type(value) in (set, frozenset):
        return sorted(repr(describe(item)) for item in value)
    if is_namespace(value):  # what a trace reads from one has checks of its own
        module = sys.modules.get(value.get("__name__"))
        return "the globals of", value.get("__name__"), getattr(module, "__dict__", None) is value
    if type(value) is dict:
        return describe(list(value.items()))
    if isinstance(value, type):
        return list(map(qualified_name, value.__mro__))  # what a trace takes from a class has checks of its own
    if isinstance(value, types.CodeType):
        return _code_digest(value, value.co_qualname)
    if isinstance(value, types.ModuleType):
        package = sys.modules.get(value.__name__.partition(".")[0])
        return value.__name__, str(getattr(package, "__version__", ""))
    return _describe_object(value)


def is_namespace(value: Any) -> bool:
    """Whether it is a function's globals."""
    return type(value) is dict and "__builtins__" in value


def _describe_object(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return qualified_name(type(value)), value.name, describe(value.value)
    if isinstance(value, _torch.OpOverload):
        return describe(_torch.op_schema(value))
    if isinstance(value, _torch.OpOverloadPacket | torch.library.CustomOpDef):
        return str(value)
    if isinstance(value, types.MethodType):
        return describe(value.__func__), describe(value.__self__)
    if callable(value) and not isinstance(value, torch.nn.Module) and hasattr(value, "__qualname__"):
        functions = (value, inspect.unwrap(value))
        return qualified_name(value), [describe(getattr(function, "__code__", None)) for function in functions]
    # What a trace reads from a module has checks of its own, and the others hold nothing that it could read.
    if isinstance(value, torch.nn.Module | logging.Logger) or type(value) is object:
        return describe(type(value))
    if type(value).__module__ in ("typing", "types") and " at 0x" not in repr(value):
        return repr(value)
    raise NotPortable(f"a {qualified_name(type(value))}")


def qualified_name(value: Any) -> str:
    return f"{getattr(value, '__module__', None)}.{value.__qualname__}"


@functools.lru_cache(4096)
def _code_digest(code: types.CodeType, qualname: str) -> str:
    """Code objects with different qualified names may be equal, so that is part of the key."""
    names = code.co_names, code.co_varnames, code.co_freevars, qualname
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags
    return digest((code.co_code, code.co_exceptiontable, describe(code.co_consts), names, arguments))


def describe_target(target: Any) -> Any:
    """For what a graph's node calls. A user's function may call anything, so only torch's and ours are known."""
    if target is None or isinstance(target, str):
        return target
    module = getattr(target, "__module__", None) or "torch"
    if module.partition(".")[0] not in ("torch", "cgbackend", "builtins", "math", "operator", "_operator"):
        raise NotPortable(f"a call of {qualified_name(target)}")
    return target.name() if isinstance(target, _torch.HigherOrderOperator) else describe(target)


def check_targets(targets: Iterable[Any], bodies: Iterable[Any]) -> None:
    """Raises NotPortable for a call that stands for Python code, in a graph or in its higher-order ops' bodies."""
    inner = (node.target for body in bodies for module in body.modules() for node in module.graph.nodes)
    for target in {*targets, *inner}:
        describe_target(target)
        if _torch.is_traced_through(target):
            raise NotPortable(f"a call of {target}, whose Python code the compiler looks into")


def outline(model: Any) -> Any:
    """Tells most models apart: the name of a module, a method or a function, and the shapes of its weights."""
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module):
        return qualified_name(type(owner)), [tuple(weight.shape) for weight in owner.parameters()]
    return qualified_name(model if hasattr(model, "__qualname__") else type(model))
