"""Declare an engine's own attention, or any other op, as a place to cut the graph."""

import ctypes
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cgbackend import _torch
from cgbackend.config import Config, flag
from cgbackend.config.modes import AttentionSupport
from cgbackend.ops import registry
from cgbackend.ops.registry import SPLIT_OPS, OpInfo, SplitOp, call_split_op

_NUMBERS = itertools.count()


def split_op(
    target: Any = None,
    /,
    *,
    support: AttentionSupport | str = AttentionSupport.ALWAYS,
    filler_safe: bool = False,
    like: Callable[..., Any] | None = None,
    mutates: Sequence[str] | str | None = None,
    collective: bool = False,
) -> Any:
    """Returns what to call in place of `target`. Also a decorator, with or without arguments.

    `target` is a function, a custom op, or a module or module class, which is changed in place. Dynamo does not look
    inside it. PIECEWISE calls it between graphs. FULL records its launches and then skips its Python, for the batches
    that `support` allows.

    `filler_safe` promises that a Runner's filler rows reach no real row and no state, and that the op keeps no
    reference to its arguments. `collective` says that it talks to other ranks.

    `like` takes the op's arguments and returns empty tensors like its result; by default, like the first argument.
    `mutates` names the arguments that it writes; by default, any but the first that is state from outside the graph.
    A custom op's fake implementation and schema say both already.
    """
    if target is None:
        return functools.partial(
            split_op, support=support, filler_safe=filler_safe, like=like, mutates=mutates, collective=collective
        )
    info = OpInfo(_support(support), flag("filler_safe", filler_safe), flag("collective", collective))
    if _torch.is_custom_op(target) or isinstance(target, str):
        if like is not None or mutates is not None:
            raise ValueError(
                f"{target} is a custom op: its fake implementation and schema replace `like` and `mutates`"
            )
        names = Config(splitting_ops=target).splitting_ops
        registry.check_ops_exist(names)
        registry.OPS.update(dict.fromkeys(names, info))
        return target
    is_class = isinstance(target, type) and issubclass(target, nn.Module)
    if not callable(target) or (isinstance(target, type) and not is_class):
        raise TypeError(f"split_op takes a function, a module, a module class or a custom op; got {target!r}")
    if isinstance(target, nn.Module):
        if "forward" in vars(target):
            raise ValueError(f"this {type(target).__name__} has its own forward attribute; declare that function")
        cls = type(target)
        target.__class__ = type(cls.__name__, (cls,), {"__module__": cls.__module__, "__qualname__": cls.__qualname__})
        _declare_class(type(target), info, like, mutates)
        return target
    if is_class:
        return _declare_class(target, info, like, mutates)
    return _declare_function(target, info, like, mutates)


def _support(value: AttentionSupport | str) -> AttentionSupport:
    name = value.name if isinstance(value, AttentionSupport) else str(value).strip().upper()
    if name not in AttentionSupport.__members__:
        raise ValueError(f"unknown support {value!r}; choose from {', '.join(AttentionSupport.__members__)}")
    return AttentionSupport[name]


def _like_first(*args: Any, **kwargs: Any) -> Tensor:
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return first.new_empty(first.shape)


def _parameters(name: str, names: Sequence[str], mutates: Sequence[str] | str | None) -> tuple[Any, ...]:
    written = (mutates,) if isinstance(mutates, str) else mutates and tuple(mutates)
    for argument in written or ():
        if argument not in names:
            raise ValueError(f"mutates names {argument!r}, but {name} takes {', '.join(names)}")
    return tuple(names), written


def _qualified_name(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    return f"{named.__module__}.{named.__qualname__}"


def _declare_function(function: Callable[..., Any], info: OpInfo, like: Any, mutates: Any) -> Callable[..., Any]:
    name = getattr(function, "__name__", type(function).__name__)
    key = f"{name} {next(_NUMBERS)}"
    parameters = _parameters(name, list(inspect.signature(function).parameters), mutates)
    op = SplitOp(name, _qualified_name(function), lambda: function, like or _like_first, info, *parameters)
    SPLIT_OPS[key] = op
    torch.compiler.allow_in_graph(call_split_op)

    @functools.wraps(function)
    def declared(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_split_op(key, *args, **kwargs)
        return function(*args, **kwargs)

    declared.__split_op__ = key, op  # type: ignore[attr-defined]
    return declared


def _declare_class(cls: type[nn.Module], info: OpInfo, like: Any, mutates: Any) -> type[nn.Module]:
    original = inspect.unwrap(cls.forward, stop=lambda function: not hasattr(function, "__split_key__"))
    name, qualified_name, number = cls.__name__, _qualified_name(cls), next(_NUMBERS)
    names, written = _parameters(name, list(inspect.signature(original).parameters)[1:], mutates)
    ops: dict[str, SplitOp] = {}
    torch.compiler.allow_in_graph(call_split_op)

    @torch.compiler.assume_constant_result
    def register(identity: int) -> str:
        """Runs while Dynamo traces. Having taken `id(module)`, Dynamo guards on it, so a copy gets its own key."""
        # Torch 2.11 cannot pass a module to this function. It is alive, since its forward is being traced.
        module = ctypes.cast(identity, ctypes.py_object).value
        key = f"{name} {number} {identity}"
        if key not in ops:
            reference = weakref.ref(module, lambda _: ops.pop(key))

            def target() -> Any:
                return original.__get__(reference())

            op = SplitOp(name, qualified_name, target, like or _like_first, info, names, written, identity)
            SPLIT_OPS[key] = ops[key] = op
        return key

    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_split_op(register(id(self)), *args, **kwargs)
        return original(self, *args, **kwargs)

    forward.__split_key__ = register  # type: ignore[attr-defined]
    cls.forward = forward
    return cls


def split_op_key(declared: Any) -> str | None:
    """This process's key for a declared module, or for a function that `split_op` returned. None for all else."""
    if isinstance(declared, nn.Module):
        register = getattr(type(declared).forward, "__split_key__", None)
        return register(id(declared)) if register else None
    key, _ = getattr(declared, "__split_op__", (None, None))
    return key


def describe_split_op(key: str) -> dict[str, Any]:
    """The declaration as plain data. Only `module_id`, which is None for a function, differs between processes."""
    op = SPLIT_OPS[key]
    return {
        "name": op.qualified_name,
        "support": op.info.support.name,
        "filler_safe": op.info.filler_safe,
        "collective": op.info.collective,
        "like": _qualified_name(op.like),
        "parameters": op.parameters,
        "mutates": op.mutates,
        "module_id": op.module_id,
    }
