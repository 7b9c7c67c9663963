"""Keep in-place writes from tying distant nodes together, and account for inputs that share storage."""

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import fx

from cgbackend.passes.build import insert_op
from cgbackend.passes.trace import BOUNDARIES, Kind, Trace, facts, redirect, update


def merge_inputs(trace: Trace, groups: Sequence[Sequence[int]]) -> None:
    """Treat each group of inputs as one storage. Dynamo has no guard on that, so it is found at run time."""
    first = {trace.inputs[index].node: trace.inputs[group[0]].node for group in groups for index in group}
    for node in trace.graph.nodes:
        if facts(node).root in first:
            update(node, root=first[facts(node).root])


def localize_writes(trace: Trace) -> None:
    """Let a write to an intermediate tensor go to a copy made just before it, where no view could tell.

    A tensor and all its writes must share one captured piece. Without this, `hidden += ...` in each layer would keep
    every layer's sum out of the graphs. The compiler removes the copies.
    """
    order = {node: position for position, node in enumerate(trace.graph.nodes)}
    outputs = set(trace.output_nodes())
    views: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    last_boundary = -1
    for node in list(trace.nodes):
        about = facts(node)
        if about.kind in BOUNDARIES:
            last_boundary = order[node]
        for target in dict.fromkeys(about.writes):
            root = facts(target).root
            probe = facts(root).probe
            if root.op == "placeholder" or facts(root).spec is None or not root.all_input_nodes:
                continue
            if probe is None and facts(root).kind in (Kind.DECLARED, Kind.UNDECLARED):
                continue  # with no schema to say otherwise, the op may have returned its own state
            # A copy such as `contiguous()` might be skipped on a piece's buffers, and the write would reach its source.
            may_alias = probe is not None and "aten::clone" in probe.names and root.target != "clone"
            unseen = target is root and not any(
                view in outputs or any(order[user] >= order[node] for user in view.users) for view in views[root]
            )
            if unseen and (may_alias or order[root] <= last_boundary):
                _copy_before(trace, root, node, order, outputs)
            elif may_alias:
                producer = root.next
                while producer.target is operator.getitem and facts(producer.all_input_nodes[0]).spec is None:
                    producer = producer.next
                views[_copy_before(trace, root, producer, order, outputs)] = views[root]
        if facts(node).root is not node:
            views[facts(node).root].append(node)


def _copy_before(
    trace: Trace, root: fx.Node, first: fx.Node, order: dict[fx.Node, int], outputs: set[fx.Node]
) -> fx.Node:
    """From `first` on, use a copy of `root`."""
    spec = facts(root).spec
    assert spec is not None
    copy = insert_op(first, "clone", torch.ops.aten.clone.default, (root,), spec)
    order[copy] = order[first]
    for node in trace.nodes:
        if node is not copy and order[node] >= order[first]:
            about = facts(node)
            node.replace_input_with(root, copy)
            if about.root is root or root in about.writes:
                writes = tuple(copy if target is root else target for target in about.writes)
                update(node, root=copy if about.root is root else about.root, writes=writes)
    if root in outputs:
        trace.outputs = redirect(trace.outputs, {root: copy})
        outputs.add(copy)
    return copy
