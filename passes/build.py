"""Add a node to a trace, with its facts."""

from typing import Any

from torch import fx

from cgbackend import _torch
from cgbackend.ops import registry
from cgbackend.passes.probe import Call, Probe, Value
from cgbackend.passes.shapes import Spec
from cgbackend.passes.trace import Facts, Kind, facts


def insert_op(before: fx.Node, target: Any, op: _torch.OpOverload, args: tuple[Any, ...], spec: Spec) -> fx.Node:
    """A call of `target`, which is one launch of `op` into fresh memory. A target that is text names a method."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args)
    specs = [facts(arg).spec or spec for arg in node.all_input_nodes]
    *operands, result = (Value(index, each.shape, each.dtype) for index, each in enumerate([*specs, spec]))
    probe = Probe((Call(op, {"tensors": operands}, (result,)),), (result,), (None,), (), False)
    node.meta["facts"] = Facts(node, spec, probe=probe, scope=facts(before).scope, where=facts(before).where)
    return node


def insert_kernel(before: fx.Node, kernel: Any, args: tuple[Any, ...], spec: Spec) -> fx.Node:
    """One of ours, which returns fresh memory."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(kernel, args)
    info = registry.OPS[_torch.op_name(kernel)]
    node.meta["facts"] = Facts(node, spec, Kind.DECLARED, info=info, where=facts(before).where)
    return node
