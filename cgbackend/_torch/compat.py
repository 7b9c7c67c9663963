"""What only older releases of torch need, and the check for names that a newer one lacks."""

import ast
import contextlib
import functools
import importlib
import operator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables import nn_module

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
