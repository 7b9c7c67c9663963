"""What only older releases of torch need, and the check for names that a newer one lacks."""

import ast
import contextlib
import functools
import importlib
import inspect
import operator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import SuperVariable, UserDefinedObjectVariable, VariableTracker, nn_module

_LOOKED_UP_WHEN_NEEDED = ("torch._inductor", "torch._functorch", "torch._C._cuda", "torch.cuda")
"""A piece that fails to compile runs all the same, and a build for the CPU has no CUDA."""


@functools.cache
def look_up_late_names() -> None:
    """Raise now for a name of torch's that this folder's functions would miss only in the middle of a call."""
    for path in Path(__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and _must_exist(node.module or ""):
                for name in node.names:
                    getattr(importlib.__import__(node.module or "", fromlist=[name.name]), name.name)
            elif isinstance(node, ast.Attribute) and _must_exist(dotted := _dotted(node)):
                operator.attrgetter(dotted.removeprefix("torch."))(torch)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _must_exist(name: str) -> bool:
    is_path = name.startswith("torch.") and all(part.isidentifier() for part in name.split("."))
    return is_path and not name.startswith(_LOOKED_UP_WHEN_NEEDED)


def hooks_in_order() -> contextlib.AbstractContextManager[Any]:
    """Older releases mistake one hook for another after `prepend=True`. Inserting them afresh changes nothing else."""
    if hasattr(nn_module, "enumerate_items_with_dict_position"):
        return contextlib.nullcontext()
    variable: Any = nn_module.UnspecializedNNModuleVariable
    original = variable.var_getattr

    def var_getattr(module: Any, tx: Any, name: str) -> Any:
        hooks = getattr(module.value, name) if name in ("_forward_hooks", "_forward_pre_hooks") else {}
        for number in list(hooks) if list(hooks) != list(dict.keys(hooks)) else ():
            hooks[number] = hooks.pop(number)
        return original(module, tx, name)

    return mock.patch.object(variable, "var_getattr", var_getattr)


def properties_seeing_writes() -> contextlib.AbstractContextManager[Any]:
    """Under a class's own `__getattribute__`, as a transformers config has, older releases run a property on the real
    object. It then misses what the traced code has written to that object.
    """
    if hasattr(UserDefinedObjectVariable, "generic_getattr"):
        return contextlib.nullcontext()
    original = SuperVariable.call_method

    def call_method(parent: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        owner = parent.objvar
        is_read = name == "__getattribute__" and tx.output.side_effects.has_pending_mutation(owner)
        if is_read and parent._resolved_getattr_and_source(tx, name)[0] is object.__getattribute__:
            found = inspect.getattr_static(type(owner.value), args[0].value, None)
            if isinstance(found, property) and inspect.isfunction(found.fget):
                source = owner.source and AttrSource(owner.get_source_by_walking_mro(args[0].value), "fget")
                return VariableTracker.build(tx, found.fget, source).call_function(tx, [owner], {})
        return original(parent, tx, name, args, kwargs)

    return mock.patch.object(SuperVariable, "call_method", call_method)
