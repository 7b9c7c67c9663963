"""Replace tensor subclasses, such as quantised weights and DTensors, by the plain tensors inside them.

A subclass says what is inside it through `__tensor_flatten__`. Each node that touches one runs again on Dynamo's fake
tensors, and the ops that reach the plain tensors take its place. All other nodes stay as they are.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.ops import registry
from cgbackend.passes.probe import Unsupported, call_target
from cgbackend.scope.reasons import Reason


class Opened(NamedTuple):
    graph: fx.Graph
    """Its inputs are the old ones, and after them the inner tensors. Nothing uses an input that is a subclass."""
    example_inputs: list[Any]
    inner: list[tuple[int, str]]
    """For each inner tensor, the position of its input and the attributes that lead to it, such as `.qdata`."""


def open_subclasses(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Opened:
    if not any(_has_subclass(_torch.example(node)) for node in gm.graph.nodes):
        return Opened(gm.graph, list(example_inputs), [])
    if any(node.args[2] for node in gm.graph.find_nodes(op="call_function", target=_torch.AUTOCAST_ENTER)):
        raise Unsupported(Reason.SUBCLASS, "the graph turns autocast on")
    return _Opener(gm).run(example_inputs)


def _has_subclass(value: Any) -> bool:
    return any(map(_torch.is_wrapper_subclass, _torch.tree_leaves(value)))


def _inner_tensors(tensor: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if _torch.is_wrapper_subclass(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _inner_tensors(getattr(tensor, name), f"{path}.{name}")
    elif isinstance(tensor, Tensor):
        yield path, tensor


def _contents(values: Any) -> list[Any]:
    """What the subclasses among `values` hold, in a form that can be compared. No graph could repeat a change to it."""
    return [
        (repr(tensor.__tensor_flatten__()[1]), [_torch.identity(inner) for _, inner in _inner_tensors(tensor)])
        for tensor in _torch.tree_leaves(values)
        if _torch.is_wrapper_subclass(tensor) and not _torch.is_pending_collective(tensor)
    ]


def _size() -> int:
    raise AssertionError("a node that stands for a size is replaced by that size, and never runs")


class _Opener(_torch.OpMode):
    def __init__(self, gm: fx.GraphModule) -> None:
        super().__init__()
        self.gm, self.graph = gm, fx.Graph()
        self.new: dict[fx.Node, fx.Node] = {}
        """For the old nodes whose values are plain."""
        self.values: dict[fx.Node, Any] = {}
        """For the others."""
        self.makers: dict[int, fx.Node] = {}
        """By the id of a plain fake tensor, the new node that gives it."""
        self.without_effect: set[fx.Node] = set()
        """Added nodes that go again if nothing uses them. A DTensor runs many ops only to learn a shape."""
        self.stack_trace: str | None = None

    def run(self, example_inputs: Sequence[Any]) -> Opened:
        placeholders = self.gm.graph.find_nodes(op="placeholder")
        opened = Opened(self.graph, list(example_inputs), [])
        for old in placeholders:
            self.new[old] = self.graph.node_copy(old)
        for index, old in enumerate(placeholders):
            if _torch.is_wrapper_subclass(value := _torch.example(old)):
                self.values[old], self.new.pop(old).meta["example_value"] = value, None
                self.add_inner_inputs(old, index, opened)
        for old in self.gm.graph.nodes:
            if old.op == "placeholder":
                continue
            if self.values.keys().isdisjoint(old.all_input_nodes) and not _has_subclass(_torch.example(old)):
                self.new[old] = self.graph.node_copy(old, self.new.__getitem__)
            else:
                self.open(old)
        for node in reversed(self.graph.nodes):
            is_meta = node.op != "placeholder" and getattr(_torch.example(node), "is_meta", False)
            if not node.users and (node in self.without_effect or node.op == "get_attr" or is_meta):
                self.graph.erase_node(node)
        return opened

    def add_inner_inputs(self, old: fx.Node, index: int, opened: Opened) -> None:
        real = opened.example_inputs[index]
        if _torch.is_pending_collective(real):
            raise Unsupported(Reason.SUBCLASS, "an input is the result of a collective that nobody has waited for")
        for path, fake in _inner_tensors(self.values[old]):
            node = self.graph.placeholder(old.name + path.replace(".", "_"))
            node.meta["example_value"], self.makers[id(fake)] = fake, node
            _torch.describe_inner_input(node, _torch.source_name(old) + path, _torch.is_static_input(old, real))
            opened.example_inputs.append(operator.attrgetter(path[1:])(real))
            opened.inner.append((index, path))

    def open(self, old: fx.Node) -> None:
        target: Any = old.target
        if old.op not in ("call_function", "call_method"):
            raise Unsupported(Reason.SUBCLASS, "the graph returns or holds one")
        if target is registry.call_split_op or isinstance(target, _torch.HigherOrderOperator):
            raise Unsupported(Reason.SUBCLASS, "a split op or a higher-order op takes one")
        args: Any
        args, kwargs = fx.node.map_arg((old.args, old.kwargs), self.value_of)
        self.stack_trace, before = old.meta.get("stack_trace"), _contents((args, kwargs))
        with _torch.running_again(_torch.fake_mode_of(self.graph)), self:
            result = call_target(old, args, kwargs)
        if _contents((args, kwargs)) != before:
            raise Unsupported(Reason.SUBCLASS_CHANGES, f"`{getattr(target, '__name__', target)}`")
        if _torch.is_fake(result) or isinstance(result, torch.SymInt):
            self.new[old] = self.node_for(result)
        else:
            self.values[old] = result

    def value_of(self, old: fx.Node) -> Any:
        if old in self.values:
            return self.values[old]
        value = _torch.example(self.new[old])
        if isinstance(value, Tensor):
            self.makers[id(value)] = self.new[old]
        return _torch.real_object(value)

    def node_for(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt) and _torch.hint(value) is not None:
            return self.add(_size, (), {}, value)
        if isinstance(value, Tensor) and id(value) in self.makers:
            return self.makers[id(value)]
        if isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            raise Unsupported(Reason.SUBCLASS, "it uses a value that is neither inside it nor an argument")
        return _torch.real_object(value)

    def add(self, target: Any, args: Any, kwargs: Any, value: Any, has_effect: bool = False) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        if not has_effect:
            self.without_effect.add(node)
        node.meta.update(example_value=value, stack_trace=self.stack_trace)
        if isinstance(value, Tensor):
            self.makers[id(value)] = node
        for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
            self.add(operator.getitem, (node, index), {}, item)
        return node

    def on_op(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _has_subclass((args, kwargs)):
            return NotImplemented  # so the subclass takes the op, and its own ops come back here
        if op is torch.ops.aten.lift_fresh.default and args[0].ndim == 0 and not _torch.is_fake(args[0]):
            number = args[0]  # a Python number that indexing has made a tensor
            with _torch.outside_modes():
                args, kwargs = ([], number.item()), {"dtype": number.dtype, "device": number.device}
            op = torch.ops.aten.full.default
        result = op(*args, **kwargs)
        taken, given = ([t for t in _torch.tree_leaves(v) if isinstance(t, Tensor)] for v in ((args, kwargs), result))
        writes = any(id(t) in self.makers and not t.is_meta for t in _torch.written_tensors(op, args, kwargs))
        # A subclass may also work on tensors of its own. If one of those reaches a result, `node_for` raises.
        is_ours = all(id(tensor) in self.makers for tensor in taken) and all(map(_torch.is_fake, given))
        if writes or (given and is_ours):
            has_effect = writes or op.namespace in registry.COLLECTIVE_NAMESPACES
            new_args, new_kwargs = fx.node.map_aggregate((args, kwargs), self.node_for)
            self.add(op, new_args, new_kwargs, result, has_effect)
        return result
