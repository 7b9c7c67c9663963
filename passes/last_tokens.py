"""Keep `hidden[offsets[1:] - 1]` off the filler rows.

While the first requests have no tokens their index is -1. That is the last real row in eager code, and a filler row
once the tokens are padded. The index's own largest entry is always the last real row, so it takes their place. This is
done in the graph, since offsets on a GPU cannot be looked at without waiting.
"""

import dataclasses
import operator
from collections.abc import Collection

import torch
from torch import fx

from cgbackend.passes.build import insert_op
from cgbackend.passes.padding import lookup_of
from cgbackend.passes.trace import Trace, facts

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
        last = insert_op(node, torch.amax, aten.amax.default, (index,), scalar)
        is_negative = insert_op(node, operator.lt, aten.lt.Scalar, (index, 0), mask)
        node.replace_input_with(index, insert_op(node, torch.where, aten.where.self, (is_negative, last, index), spec))
    return wrapped
