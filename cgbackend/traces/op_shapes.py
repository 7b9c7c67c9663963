"""What the ops in a trace say that they return.

A split op's `like` and a custom op's fake form run without being traced, so nothing knows what they read. That of an
all-gather may ask for the number of ranks. So they are asked again, at the sizes for which the trace was made.
"""

from typing import Any

import torch
from torch import Tensor, fx

from cgbackend import _torch
from cgbackend.cache_dir.describe import NotPortable
from cgbackend.passes.shapes import Sym, substitute
from cgbackend.passes.trace import Kind, Trace, describe, facts


def op_shapes(trace: Trace) -> list[Any]:
    """Plain data, for each op whose result somebody's Python code describes."""
    nodes = [node for node in trace.nodes if facts(node).kind in (Kind.DECLARED, Kind.UNDECLARED)]
    nodes = [node for node in nodes if not isinstance(node.target, str | _torch.HigherOrderOperator)]
    if not nodes:
        return []
    with _torch.without_data():
        return [_result(node, trace) for node in nodes]


def _result(node: Any, trace: Trace) -> list[Any]:
    def example(argument: Any) -> Any:
        if isinstance(argument, Sym):
            return substitute(argument.expr, trace.hints)
        if not isinstance(argument, fx.Node):
            return argument
        spec = facts(argument).spec
        if spec is None:
            raise NotPortable(f"the shape that {describe(node)} gives for a value that is computed at run time")
        sized: Any = spec.replace(trace.hints)
        return torch.empty_strided(sized.shape, sized.strides, dtype=spec.dtype, device=spec.device)

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), example)
    results = _torch.tree_leaves(node.target(*args, **kwargs))
    return [(r.shape, r.stride(), r.dtype, r.device) if isinstance(r, Tensor) else r for r in results]
