"""Watch the tensors that a split op finds for itself, such as a cache on its module or lengths in a global.

A FULL graph freezes their addresses, and Dynamo has no guard on them. So each is looked for along the names that the
op's code uses, and read again along the same path before every replay.
"""

import contextvars
import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch, registry
from cgbackend.passes.trace import Kind, Trace, describe, facts
from cgbackend.replay.engine import data_ptr

MAX_DEPTH = 8
MAX_OBJECTS = 20_000
_LIBRARIES = ("torch", "cgbackend", "numpy", "triton", "builtins")

Path = tuple[Callable[[Any], Any], ...]


class Unwatchable(Exception):
    pass


class Watch:
    def __init__(self, trace: Trace, hidden: Mapping[torch.UntypedStorage, bool]) -> None:
        self.watched: list[tuple[Path, Any, bool]] = []
        self.storages = [weakref.ref(storage) for storage in hidden]
        missing = set(hidden)
        for path, tensor in _reachable(trace) if hidden else ():
            storage = tensor.untyped_storage()
            if storage in hidden:
                missing.discard(storage)
                self.watched.append((path, _identity(tensor), hidden[storage]))
        if missing:
            ops = dict.fromkeys(describe(node) for node in trace.nodes if _roots(node))
            raise Unwatchable(f"{missing.pop().nbytes()} bytes, in {' or '.join(list(ops)[:3])}")

    def changed(self) -> bool:
        try:
            return any(_identity(_follow(path)) != identity for path, identity, _ in self.watched)
        except (AttributeError, LookupError, TypeError, ValueError):  # the path leads to no tensor now
            return True

    def written(self) -> list[Tensor]:
        return [_follow(path) for path, _, written in self.watched if written]


def _identity(tensor: Tensor) -> Any:
    return data_ptr(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _follow(path: Path) -> Any:
    value = None
    for step in path:
        value = step(value)
    return value


def _roots(node: torch.fx.Node) -> list[Callable[[], Any]]:
    about = facts(node)
    if about.kind is not Kind.DECLARED or about.info is None or about.info.plain:
        return []
    if node.target is registry.call_split_op:
        return [registry.SPLIT_OPS[str(node.args[0])].target]
    bodies = [body for name in (about.probe.names if about.probe else ()) for body in _torch.python_kernels(name)]
    return [functools.partial(lambda body: body, body) for body in bodies]


def _reachable(trace: Trace) -> Iterator[tuple[Path, Tensor]]:
    """Breadth first. Names pile up along a path, since a function's caller names the attributes of what it returns."""
    roots = {root: None for node in trace.nodes for root in _roots(node)}
    queue: deque[tuple[Path, Any, frozenset[str]]] = deque(((_constant(root),), root(), frozenset()) for root in roots)
    seen: dict[int, tuple[Any, frozenset[str]]] = {}
    while queue and len(seen) < MAX_OBJECTS:
        path, value, names = queue.popleft()
        if isinstance(value, Tensor):
            yield path, value
        elif len(path) <= MAX_DEPTH and not (id(value) in seen and names <= seen[id(value)][1]):
            names |= _names(value) | seen.get(id(value), (None, frozenset()))[1]
            seen[id(value)] = value, names
            for step in _steps(value, names):
                try:
                    queue.append(((*path, step), step(value), names))
                except (AttributeError, LookupError, ValueError):
                    continue


def _constant(root: Callable[[], Any]) -> Callable[[Any], Any]:
    return lambda _: root()


def _names(value: Any) -> frozenset[str]:
    """The names in a function's code, or in the methods of an object's own classes."""
    if isinstance(value, types.MethodType):
        return _names(value.__func__)
    if isinstance(value, types.FunctionType):
        return _code_names(value.__code__)
    classes = [cls for cls in type(value).__mro__ if cls.__module__.split(".")[0] not in _LIBRARIES]
    methods = (getattr(m, "fget", m) for cls in classes for name, m in vars(cls).items() if name != "__init__")
    return frozenset().union(*(_code_names(m.__code__) for m in methods if isinstance(m, types.FunctionType)))


@functools.lru_cache(4096)
def _code_names(code: types.CodeType) -> frozenset[str]:
    inner = (_code_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def _steps(value: Any, names: frozenset[str]) -> list[Callable[[Any], Any]]:
    if isinstance(value, types.MethodType):
        return [operator.attrgetter("__self__"), operator.attrgetter("__func__")]
    if isinstance(value, functools.partial):
        return [operator.attrgetter(name) for name in ("func", "args", "keywords")]
    if isinstance(value, types.FunctionType):
        if (value.__module__ or "").split(".")[0] in _LIBRARIES:
            return []
        cells = [
            functools.partial(lambda i, f: f.__closure__[i].cell_contents, i)
            for i in range(len(value.__closure__ or ()))
        ]
        used = _code_names(value.__code__) & value.__globals__.keys()
        return [*cells, *(functools.partial(lambda name, f: f.__globals__[name], name) for name in used)]
    if isinstance(value, contextvars.ContextVar):
        return [operator.methodcaller("get")]
    if isinstance(value, dict | list | tuple):
        return [operator.itemgetter(key) for key in (value if isinstance(value, dict) else range(len(value)))]
    if isinstance(value, types.ModuleType) and value.__name__.split(".")[0] in _LIBRARIES:
        return []
    stored = {*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())} & names
    if isinstance(value, torch.nn.Module):  # a library layer's code is not searched, so all that it holds counts
        stored |= {name for name, _ in value.named_children()}
        stored |= {name for name, _ in (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))}
    if type(value).__module__.split(".")[0] not in _LIBRARIES:
        stored |= {name for name in names if isinstance(getattr(type(value), name, None), types.FunctionType | Tensor)}
    return [operator.attrgetter(name) for name in stored]
