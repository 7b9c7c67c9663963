"""An Inductor pass that puts back the copies which its other passes should not have removed.

Inductor drops work that changes no value: `x * 1`, `x + 0`, a cast there and back, most clones. An output that eager
code made in fresh memory can then be an input, or another output, and a later write to either changes both.

Importing this module imports Inductor, so it is imported only when something is compiled.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.schemas import OutputType
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
    aten.index_put.default: None,
    aten._unsafe_index_put.default: None,
}
"""Ops that Inductor may run in place on their first argument, each with the view of it that they write."""


def keep_copies(graph: fx.Graph, storages: Sequence[int]) -> None:
    """`storages` has a number for each output. Outputs with the same number share memory in eager code."""
    _copy_after_patterns(graph)
    _refresh_views(graph)
    _separate_scatters(graph)
    # The graph is functional, but for one `copy_` at its end for each input that it writes.
    writes: list[Any] = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {_lineage(write.args[0])[-1] for write in writes}
    for write in writes:
        if _lineage(write.args[1])[-1] in written:
            write.update_arg(1, _clone(write.args[1]))

    # What is written to an input may be computed in that input's own memory.
    taken = {_lineage(write.args[1])[-1] for write in writes} | _possible_copies(graph, written)
    output: Any = graph.output_node()
    results = list(output.args[0])
    for positions in _fresh_outputs(results, storages):
        lineages = [_lineage(results[position]) for position in positions]
        roots = {lineage[-1] for lineage in lineages}
        if roots & taken or any(root.op != "call_function" for root in roots):
            for position, copy in zip(positions, _clone_together(lineages), strict=True):
                results[position] = copy
        taken |= roots
    output.update_arg(0, tuple(results))


def _fresh_outputs(results: Sequence[Any], storages: Sequence[int]) -> list[list[int]]:
    """The outputs' positions, grouped by storage. Views of inputs are left out: AOTAutograd rebuilds them."""
    context = torch._guards.TracingContext.try_get()
    if context is None or context.fw_metadata is None:
        return []
    first = context.fw_metadata.num_mutated_inp_runtime_indices
    groups: dict[int, list[int]] = {}
    outputs = zip(results[first:], storages, context.fw_metadata.output_info, strict=False)
    for position, (result, storage, info) in enumerate(outputs, first):
        if _is_tensor(result) and info.output_type not in (OutputType.alias_of_input, OutputType.is_input):
            groups.setdefault(storage, []).append(position)
    return list(groups.values())


def _copy_after_patterns(graph: fx.Graph) -> None:
    """A matched pattern has become a function that may return its own argument, as for a `cat` of a `split`."""
    for node in list(graph.nodes):
        if getattr(node.target, "_inductor_lowering_function", False):
            for result in filter(_is_tensor, [node] if _is_tensor(node) else list(node.users)):
                users, copy = list(result.users), _clone(result)
                for user in users:
                    user.replace_input_with(result, copy)


def _possible_copies(graph: fx.Graph, sources: set[fx.Node]) -> set[fx.Node]:
    """The nodes that lowering might still reduce to one of `sources`, going by their types and sizes.

    Other lost copies can be made after the call. For a source that the graph overwrites, that would be too late.
    """
    found = set(sources)
    for node in filter(_is_tensor, graph.nodes):
        result = node.meta["val"]
        given = [arg.meta["val"] for arg in node.all_input_nodes if _is_tensor(arg) and _lineage(arg)[-1] in found]
        if any(arg.dtype == result.dtype and statically_known_true(arg.numel() == result.numel()) for arg in given):
            found.add(node)
    return found


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def _lineage(node: Any) -> list[fx.Node]:
    """The node, what it is a view of, and so on to the node that owns the memory."""
    nodes = [node]
    while _is_view(nodes[-1]):
        nodes.append(nodes[-1].args[0])
    return nodes


def _evaluate(node: Any) -> fx.Node:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    with V.fake_mode:
        node.meta["val"] = node.target(*args, **kwargs)
    return node


def _refresh_views(graph: fx.Graph) -> None:
    """A view that replaced a copy keeps the copy's fake storage, so Inductor would feel free to overwrite it."""
    for node in graph.nodes:
        if _is_view(node) and _is_tensor(node):
            lineage = _lineage(node)
            ours, root = node.meta["val"], lineage[-1].meta.get("val")
            if isinstance(root, Tensor) and ours.untyped_storage() is not root.untyped_storage():
                for view in reversed(lineage[:-1]):
                    _evaluate(view)


def _separate_scatters(graph: fx.Graph) -> None:
    """Without its clone, `x[1:] = x[:-1].clone()` would read rows that it has already written."""
    for node in graph.nodes:
        if node.target in _SCATTERS:
            target, *operands = node.args
            for operand in torch.utils._pytree.tree_leaves(operands):
                shared = _is_tensor(operand) and _lineage(operand)[-1] is _lineage(target)[-1]
                if shared and not _writes_back(node):
                    node.args = (target, *fx.node.map_arg(node.args[1:], _replacing({operand: _clone(operand)})))


def _writes_back(scatter: Any) -> bool:
    """Each element is written to where it was read, as in the last step of `x[1:] += 1`."""
    target, source, *where = scatter.args
    return isinstance(source, fx.Node) and (source.target, *source.args) == (_SCATTERS[scatter.target], target, *where)


def _replacing(new: dict[fx.Node, fx.Node]) -> Callable[[fx.Node], fx.Node]:
    return lambda node: new.get(node, node)


def _clone(node: Any) -> fx.Node:
    """A copy that is made before any input is written."""
    place = node.next
    while place.op == "placeholder":
        place = place.next
    with node.graph.inserting_before(place):
        return _evaluate(node.graph.call_function(aten.clone.default, (node,)))


def _clone_together(lineages: list[list[fx.Node]]) -> list[fx.Node]:
    """Copies of several views that still share memory: the same views, of one copy of their nearest common base."""
    common = [node for node in lineages[0] if _is_tensor(node) and all(node in lineage for lineage in lineages)]
    if not common:
        return [_clone(lineage[0]) for lineage in lineages]
    base, graph = common[0], common[0].graph
    copies = {base: _clone(base)}
    with graph.inserting_before(graph.output_node()):
        for lineage in lineages:
            for view in reversed(lineage[: lineage.index(base)]):
                copies[view] = _evaluate(graph.node_copy(view, _replacing(copies)))
    return [copies[lineage[0]] for lineage in lineages]
