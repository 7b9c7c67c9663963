"""Keep `hidden[offsets[1:] - 1]` off the filler rows.

While the first requests have no tokens their index is -1. That is the last real row in eager code, and a filler row
once the tokens are padded. The index's own largest entry is always the last real row, so it takes their place. This is
done in the graph, since offsets on a GPU cannot be looked at without waiting.
"""

import dataclasses
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from cgbackend.passes.padding import lookup_of
from cgbackend.passes.probe import Call, Probe, Value
from cgbackend.passes.shapes import Spec
from cgbackend.passes.trace import Facts, Trace, facts

aten = torch.ops.aten


def wrap_last_tokens(trace: Trace, lookups: Collection[fx.Node]) -> Trace:
    """A trace in which none of these lookups gets a negative index. The given one stays as it is."""
    if not lookups:
        return trace
    wrapped = trace.copy()
    pairs = zip(trace.nodes, wrapped.nodes, strict=True)
    for node in [new for old, new in pairs if old in lookups]:
        lookup = lookup_of(node)
        assert lookup is not None
        index, spec = lookup[0], facts(lookup[0]).spec
        assert spec is not None
        scalar, mask = dataclasses.replace(spec, shape=(), strides=()), dataclasses.replace(spec, dtype=torch.bool)
        last = _insert(node, torch.amax, aten.amax.default, (index,), scalar)
        is_negative = _insert(node, operator.lt, aten.lt.Scalar, (index, 0), mask)
        node.replace_input_with(index, _insert(node, torch.where, aten.where.self, (is_negative, last, index), spec))
    return wrapped


def _insert(before: fx.Node, target: Any, op: Any, args: tuple[Any, ...], spec: Spec) -> fx.Node:
    """A call of `target`, which is one launch of `op` into fresh memory."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    result = Value(len(node.all_input_nodes), spec.shape, spec.dtype)
    probe = Probe((Call(op, {}, (result,)),), (result,), (None,), (), False)
    node.meta["facts"] = Facts(node, spec, probe=probe, scope=facts(before).scope, where=facts(before).where)
    return node
