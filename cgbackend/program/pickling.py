"""Pickle what a trace holds and `pickle` cannot: code, modules, ops and long graphs."""

import builtins
import importlib
import io
import marshal
import operator
import pickle
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from cgbackend import _torch
from cgbackend.cache_dir.describe import NotPortable, describe_target
from cgbackend.ops import registry
from cgbackend.passes.trace import Trace


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, nodes: Mapping[fx.Node, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.nodes = nodes

    def persistent_id(self, value: Any) -> int | None:
        if value is vars(builtins):
            return -1
        return self.nodes[value] if isinstance(value, fx.Node) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.CodeType):  # Dynamo's code has constants that `marshal` refuses
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket):
            return _op, (str(value),)
        if isinstance(value, _torch.HigherOrderOperator):
            return _op, (f"higher_order.{value.name()}",)
        if isinstance(value, fx.GraphModule):
            return _body, (dumps_graph(value.graph, dict(value.named_children()), keep=()),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, nodes: list[fx.Node]) -> None:
        super().__init__(io.BytesIO(data))
        self.nodes = nodes

    def persistent_load(self, index: int) -> Any:
        return vars(builtins) if index < 0 else self.nodes[index]


def _code(data: bytes, constants: tuple[Any, ...]) -> types.CodeType:
    return marshal.loads(data).replace(co_consts=constants)


def _op(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def _body(data: bytes) -> fx.GraphModule:
    graph, children = loads_graph(data)
    return fx.GraphModule(children, graph)


def dumps(value: Any, nodes: Mapping[fx.Node, int] | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, nodes or {}).dump(value)
    return file.getvalue()


def loads(data: bytes, nodes: list[fx.Node] | None = None) -> Any:
    return _Unpickler(data, nodes or []).load()


def dumps_graph(graph: fx.Graph, extra: Any, keep: tuple[str, ...]) -> bytes:
    """With `extra`, which may refer to the nodes, and the entries of their `meta` that are in `keep`.

    Nodes are linked to each other, and pickling them as they are would overflow the stack. So each becomes a number.
    """
    nodes = {node: index for index, node in enumerate(graph.nodes)}
    heads = [(node.op, node.target, node.name) for node in nodes]
    rest = [(node.args, node.kwargs, {key: node.meta[key] for key in keep if key in node.meta}) for node in nodes]
    return dumps((heads, dumps((rest, extra), nodes)))


def loads_graph(data: bytes) -> tuple[fx.Graph, Any]:
    (heads, linked), graph = loads(data), fx.Graph()
    nodes = [graph.create_node(op, target, name=name) for op, target, name in heads]
    rest, extra = loads(linked, nodes)
    for node, (args, kwargs, meta) in zip(nodes, rest, strict=True):
        node.args, node.kwargs, node.meta = args, kwargs, meta
    return graph, extra


def dumps_trace(trace: Trace) -> bytes:
    for target in {node.target for node in trace.nodes}:
        describe_target(target)
        if _torch.is_triton_launch(target):
            raise NotPortable("a Triton kernel of the model's own, which the graph knows only by a number")
    return dumps_graph(trace.graph, vars(trace) | {"graph": None}, keep=("facts", "label"))


def loads_trace(data: bytes, split_ops: Mapping[str, str]) -> Trace:
    """`split_ops` gives this process's key for each split op's key in the trace."""
    graph, fields = loads_graph(data)
    for node in graph.find_nodes(op="call_function", target=registry.call_split_op):
        node.update_arg(0, split_ops[node.args[0]])
    return Trace(**fields | {"graph": graph})


def split_op_keys(trace: Trace) -> set[str]:
    return {str(node.args[0]) for node in trace.nodes if node.target is registry.call_split_op}
