"""What Dynamo notes on the graphs that it hands over."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import sympy
import torch
import torch.utils.weak
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from cgbackend._torch.ops import tree_leaves

AUTOCAST_ENTER, AUTOCAST_EXIT = torch.amp._enter_autocast, torch.amp._exit_autocast
INFERENCE_ENTER = torch.autograd.grad_mode._enter_inference_mode
INFERENCE_EXIT = torch.autograd.grad_mode._exit_inference_mode
SET_GRAD = torch._C._set_grad_enabled
NO_EFFECT = (torch._C._log_api_usage_once, torch._C._functorch.set_inplace_requires_grad_allowed)


def host_calls() -> tuple[Any, ...]:
    """Calls that touch no tensor and are harmless to run between pieces."""
    from torch.nn import attention

    checks = (torch._check, torch._check_is_size, torch.ops.aten._assert_scalar.default)
    return (attention._sdpa_kernel, attention._backend_from_string, *checks)


def is_rebinding(node: fx.Node) -> bool:
    """What `tensor.data = other` becomes in a graph, on torch 2.11 and on 2.14."""
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    return node.op in ("call_function", "call_method") and name in ("set_", "shallow_copy_data_")


def is_part_of_rebinding(node: fx.Node) -> bool:
    """Torch 2.11 follows its `set_` with this, which takes back the count of that write."""
    return getattr(node.target, "__name__", None) == "_lower_version_count_by_1"


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def is_plain(value: Tensor) -> bool:
    """An ordinary dense tensor, as Dynamo saw it."""
    return (
        type(value) is FakeTensor
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_conj() or value.is_neg())
    )


def is_wrapper_subclass(value: Any) -> bool:
    """It holds other tensors, and follows torch's protocol for saying which."""
    return not is_fake(value) and torch.utils._python_dispatch.is_traceable_wrapper_subclass(value)


identity = torch.utils.weak.WeakIdRef
"""Compares tensors by identity, and is not fooled by an id that is used again."""


def is_pending_collective(value: Any) -> bool:
    return type(value).__name__ == "AsyncCollectiveTensor"


def real_object(value: Any) -> Any:
    """Dynamo stands in for objects that graphs take whole, such as a device mesh."""
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def describe_inner_input(node: fx.Node, source: str, is_static: bool) -> None:
    """Give a placeholder of ours what `source_name` and `is_static_input` read."""
    node.meta["grapharg"] = types.SimpleNamespace(source=types.SimpleNamespace(name=source))
    node.meta["tensor_dict"] = {"_dynamo_static_input_type": is_static}


def is_static_input(node: fx.Node, value: Any) -> bool:
    marks = node.meta.get("tensor_dict", {})
    marked = marks.get("_dynamo_static_input_type") or getattr(value, "_dynamo_static_input_type", None)
    return isinstance(value, torch.nn.Parameter) or bool(marked)


def source_name(node: fx.Node) -> str:
    """Python text that reads a placeholder's value from the frame's locals `L` and globals `G`."""
    source = getattr(node.meta.get("grapharg"), "source", None)
    return node.name if source is None else source.name


def wraps_scalar(node: fx.Node) -> bool:
    """Dynamo makes this input afresh for each call, from a Python number."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def sympy_expr(value: Any) -> sympy.Basic:
    return value.node.expr


def hint(value: Any) -> Any:
    """A symbolic number's value in the traced call. Asking adds no guard."""
    return value.node.hint


def fake_mode_of(graph: fx.Graph) -> FakeTensorMode | None:
    leaves = (leaf for node in graph.nodes for leaf in tree_leaves(example(node)))
    return next((leaf.fake_mode for leaf in leaves if is_fake(leaf)), None)


@contextlib.contextmanager
def keeping_no_guards(mode: FakeTensorMode) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextlib.contextmanager
def running_again(mode: Any) -> Iterator[None]:
    """Run ops on Dynamo's fake tensors and leave no guard or symbol behind."""
    with keeping_no_guards(mode), mode, enable_python_dispatcher(), torch.no_grad():
        yield


@contextlib.contextmanager
def probing(mode: FakeTensorMode) -> Iterator[None]:
    """As `running_again`, and composite ops arrive whole."""
    with running_again(mode), torch._C._AutoDispatchBelowAutograd():
        yield


def size_facts(mode: FakeTensorMode) -> tuple[list[sympy.Basic], dict[sympy.Symbol, Any]]:
    """The conditions on sizes under which the trace is valid, and each symbol's value when it was made."""
    env = mode.shape_env
    if env is None:
        return [], {}
    conditions = [env.replace(guard.expr) for guard in env.guards]
    hints = dict(env.backed_var_to_val)
    for symbol, bounds in env.var_to_range.items():
        if symbol in hints and symbol not in env.replacements and isinstance(bounds.upper, sympy.Integer):
            conditions.append(sympy.Le(symbol, bounds.upper))
        if symbol in hints and symbol not in env.replacements and bounds.lower == 2:  # assumed without a guard
            conditions.append(sympy.Ge(symbol, 2))
    return conditions, hints
