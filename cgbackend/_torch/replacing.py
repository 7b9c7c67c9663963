"""Have Dynamo trace one function in place of another."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable

from cgbackend._torch.graphs import example, source_name

_KEEP_ONES = ("to", "bool", "contiguous")


def replacing_calls(
    function: Any, replacement: Callable[..., Any], if_first_is: str
) -> contextlib.AbstractContextManager[Any]:
    """For calls whose first argument is None, or else the unchanged input whose expression ends in `if_first_is`.

    The caller holds the compile lock.
    """
    original = UserFunctionVariable.call_function

    def call_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is function and args and _is_none_or_input(args[0].realize(), if_first_is):
            variable = UserFunctionVariable(replacement)  # type: ignore[arg-type]
        return original(variable, tx, args, kwargs)

    return mock.patch.object(UserFunctionVariable, "call_function", call_function)


def _is_none_or_input(variable: Any, ending: str) -> bool:
    if not isinstance(variable, TensorVariable):
        return isinstance(variable, ConstantVariable) and variable.value is None
    node: Any = variable.as_proxy().node
    while node.op == "call_method" and node.target in _KEEP_ONES and _is_only_read(node):
        node = node.args[0]
    return node.op == "placeholder" and _is_only_read(node) and source_name(node).endswith(ending)


def _is_only_read(node: Any) -> bool:
    """So far. A fake tensor counts its writes, also those through a view."""
    value = example(node)
    return not value.is_inference() and value._version == 0
