"""What stands between a call of a module and its forward: hooks, and what `module.compile()` has made."""

from collections.abc import Callable
from typing import Any

from torch import nn

COMPILED_CALL = "_compiled_call_impl"
"""The attribute in which `module.compile()` leaves the function that a call of the module then runs."""


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    """What a call of the module runs without that: its hooks and its forward."""
    return module._call_impl


def is_compiled(function: Any) -> bool:
    """Whether `torch.compile` has returned it."""
    is_dynamo_s = getattr(function, "_torchdynamo_wrapper_id", None) == id(function)
    return is_dynamo_s and not getattr(function, "_torchdynamo_disable", False)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def global_forward_hooks() -> list[Callable[..., Any]]:
    return [*nn.modules.module._global_forward_pre_hooks.values(), *nn.modules.module._global_forward_hooks.values()]
