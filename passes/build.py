"""Add a node to a trace, with its facts."""

from typing import Any

import torch
from torch import fx

from cgbackend import _torch
from cgbackend.ops import registry
from cgbackend.passes.probe import Call, Probe, Value
from cgbackend.passes.shapes import Spec
from cgbackend.passes.trace import Facts, Kind, Trace, facts


def insert(trace: Trace, before: fx.Node, target: Any, args: tuple[Any, ...], spec: Spec | None) -> fx.Node:
    """`target` is "clone" or one of our kernels. Either returns fresh memory."""
    assert spec is not None
    scope, where = facts(before).scope, facts(before).where
    with trace.graph.inserting_before(before):
        if target == "clone":
            node = trace.graph.call_method(target, args)
            source, result = Value(0, spec.shape, spec.dtype), Value(1, spec.shape, spec.dtype)
            call = Call(torch.ops.aten.clone.default, {"self": source}, (result,))
            node.meta["facts"] = Facts(node, spec, probe=Probe((call,), (result,), (None,), (), False), scope=scope)
        else:
            node = trace.graph.call_function(target, args)
            info = registry.OPS[_torch.op_name(target)]
            node.meta["facts"] = Facts(node, spec, Kind.DECLARED, info=info, where=where)
    return node
