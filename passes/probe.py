"""Learn what a node does by running it on fake tensors and watching its ATen calls.

Dynamo's nodes are Python-level calls, of which there are thousands. The ATen calls below them are few and have schemas.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.ops.registry import is_random, reads_host
from cgbackend.passes.shapes import Size, Sym
from cgbackend.scope.reasons import Reason

SDPA = "aten::scaled_dot_product_attention"
_KEPT_WHOLE = {SDPA, "aten::linear", "aten::matmul", "aten::rms_norm"}
_ALLOCATIONS = {"aten::empty", "aten::empty_like", "aten::new_empty", "aten::empty_strided", "aten::_unsafe_view"}
_ABSOLUTE = {"aten::as_strided", "aten::as_strided_scatter", "aten::as_strided_copy", "aten::sym_storage_offset"}
_QUERIES = {"prim", "profiler"}


class Unsupported(Exception):
    """The graph cannot be cut into pieces. The message is a Reason, and `detail` says where."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.detail = detail


@dataclass(frozen=True)
class Value:
    """A tensor inside one node. The node's own tensor arguments have the first ids."""

    id: int
    shape: tuple[Size, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    op: _torch.OpOverload
    args: dict[str, Any]
    """By name, with a `Value` for each tensor and a `Sym` for each symbolic number."""
    outputs: tuple[Value, ...]

    @property
    def name(self) -> str:
        return _torch.op_name(self.op)


@dataclass(frozen=True, eq=False)
class Probe:
    """Nodes that differ only in which tensors they take share one."""

    calls: tuple[Call, ...]
    results: tuple[Value | None, ...]
    """One for each leaf of the result. An id of an argument means that very tensor."""
    aliases: tuple[int | None, ...]
    """For each leaf of the result, the argument whose storage it shares."""
    writes: tuple[int, ...]
    reads_host: bool

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(call.name for call in self.calls)

    @functools.cached_property
    def launches(self) -> int:
        return sum(not call.op.is_view and call.name not in _ALLOCATIONS for call in self.calls)

    @functools.cached_property
    def random(self) -> bool:
        return any(is_random(call.op, call.args) for call in self.calls)

    @functools.cached_property
    def has_effect(self) -> bool:
        return self.random or any(not call.outputs for call in self.calls)  # such as an assertion


def call_target(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Call the node's function or method on other arguments, such as fake tensors."""
    target: Any = node.target
    return getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)


def probe(run: Callable[[], Any], tensors: Sequence[Tensor], size: Callable[[Any], Size], fake_mode: Any) -> Probe:
    """Watch `run`, whose tensor arguments are `tensors`. `size` gives a SymInt's expression."""
    watcher = _Watcher(tensors, size)
    with _torch.probing(fake_mode), watcher:
        result = run()
    leaves = _torch.tree_leaves(result)
    results = tuple(watcher.value(leaf) if isinstance(leaf, Tensor) else None for leaf in leaves)
    aliases = tuple(next(iter(watcher.sharing(leaf)), None) if isinstance(leaf, Tensor) else None for leaf in leaves)
    return Probe(tuple(watcher.calls), results, aliases, tuple(sorted(watcher.writes)), watcher.reads_host)


class _Watcher(_torch.OpMode):
    def __init__(self, tensors: Sequence[Tensor], size: Callable[[Any], Size]) -> None:
        super().__init__()
        self.arguments, self.seen, self.size = list(tensors), list(tensors), size
        self.calls: list[Call] = []
        self.writes: set[int] = set()
        self.reads_host = False

    def value(self, tensor: Tensor) -> Value:
        index = next((i for i, seen in enumerate(self.seen) if seen is tensor), len(self.seen))
        self.seen[index : index + 1] = [tensor]
        return Value(index, tuple(map(self.size, tensor.shape)), tensor.dtype)

    def sharing(self, tensor: Tensor) -> list[int]:
        storage = tensor.untyped_storage()
        return [i for i, argument in enumerate(self.arguments) if argument.untyped_storage() is storage]

    def convert(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self.convert(item) for item in arg]
        if isinstance(arg, torch.SymInt | torch.SymFloat | torch.SymBool):
            expr = self.size(arg)
            return expr if isinstance(expr, int) else Sym(expr)
        return self.value(arg) if isinstance(arg, Tensor) else arg

    def on_op(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _torch.op_name(op)
        if op.namespace in _QUERIES or (name.startswith("aten::sym_") and name not in _ABSOLUTE):
            return op(*args, **kwargs)
        if op.namespace == "aten" and name not in _KEPT_WHOLE and _torch.is_composite(op):
            with self:
                return _torch.expand_composite(op, args, kwargs, symbolic=True)
        written = _torch.written_tensors(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags and any(args[0] is argument for argument in self.arguments):
            raise Unsupported(Reason.RESHAPED)
        if name in _ABSOLUTE and self.sharing(args[0]):
            raise Unsupported(Reason.RAW_STORAGE)
        self.writes.update(index for tensor in written for index in self.sharing(tensor))
        self.reads_host |= reads_host(op, args, kwargs)
        named = {key: self.convert(arg) for key, arg in _torch.named_args(op, args, kwargs).items()}
        result = op(*args, **kwargs)
        outputs = tuple(self.value(leaf) for leaf in _torch.tree_leaves(result) if isinstance(leaf, Tensor))
        self.calls.append(Call(op, named, outputs))
        return result
