"""Work out the numbers that follow from a call's Python floats on the host, before the step.

A node belongs to that work if it takes only such floats, sizes and other such nodes, whatever its operator. Those nodes
become one Python function, so they give Python's own values and errors. What the step needs of them, a 0-d tensor or a
number that it returns, becomes an input of the trace.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from cgbackend.passes.operators import mend_operators
from cgbackend.passes.shapes import Sym, evaluator, symbols_in
from cgbackend.passes.trace import Facts, HostNumbers, Input, Trace, facts, has_effect, leaves, redirect, update


def move_numbers_to_host(trace: Trace, floats: Collection[fx.Node], numbers: Collection[fx.Node]) -> None:
    """`floats` are the inputs that Dynamo makes of Python floats. `numbers` are the nodes that give a Python number."""
    work = _find_work(trace, floats, numbers)
    returned = set(trace.output_nodes())
    results = [node for node in work if node in returned or node not in numbers]
    # Arithmetic that nothing uses must still raise its error. The mere reading of a float has none.
    if results or any(node.target != "item" for node in work):
        sizes = symbols_in(leaf.expr for node in work for leaf in leaves(node) if isinstance(leaf, Sym))
        positions = range(len(trace.inputs), len(trace.inputs) + len(results))
        trace.numbers = HostNumbers(_function(trace, work, results), positions, frozenset(sizes))
    inputs = {node: _add_input(trace, node) for node in results}
    trace.outputs = redirect(trace.outputs, inputs)
    for node in trace.nodes:
        update(node, root=inputs.get(facts(node).root, facts(node).root))
    for node in reversed(work):
        if node not in numbers:
            node.replace_all_uses_with(inputs[node])
        if not node.users:  # else an op needs the Python number itself, and the step works that out again
            trace.graph.erase_node(node)


def _find_work(trace: Trace, floats: Collection[fx.Node], numbers: Collection[fx.Node]) -> list[fx.Node]:
    written, returned = trace.written_roots(), set(trace.output_nodes())
    readable = set(floats) - written
    known: set[fx.Node] = set()
    """The nodes that the host can run, such as the square root of a size."""
    work: set[fx.Node] = set()
    for node in trace.nodes:
        sources, spec = node.all_input_nodes, facts(node).spec
        if node in numbers and node.target == "item" and sources[0] in readable:
            known.add(node)
            work.add(node)
        elif known.issuperset(sources) and not has_effect(node):
            is_host_scalar = spec is not None and not spec.shape and spec.device.type == "cpu" and node not in written
            if node in numbers:
                known.add(node)
            follows_a_float = not work.isdisjoint(sources) and (node in numbers or is_host_scalar)
            # Dynamo returns a float as such a tensor, also one that has turned out to be a constant.
            if follows_a_float or (is_host_scalar and node in returned):
                work.add(node)
    for node in reversed(list(trace.nodes)):
        if node in work:
            work.update(known.intersection(node.all_input_nodes))
    return [node for node in trace.nodes if node in work]


def _function(trace: Trace, work: list[fx.Node], results: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    args: Any = fx.Proxy(graph.placeholder("args"), tracer)
    sizes: Any = fx.Proxy(graph.placeholder("sizes"), tracer)
    positions = {item.node: index for index, item in enumerate(trace.inputs)}
    symbols = list(trace.symbols)
    new: dict[fx.Node, fx.Node] = {}

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, Sym):
            used = symbols_in([leaf.expr])
            return evaluator(used, leaf.expr, symbolic=True)(*(sizes[symbols.index(each)] for each in used)).node
        if isinstance(leaf, fx.Node):
            return new[leaf] if leaf in new else args[positions[leaf]].node
        return leaf

    for node in work:
        operands: Any = fx.node.map_aggregate((node.args, node.kwargs), operand)
        new[node] = graph.create_node(node.op, node.target, *operands)
    graph.output(tuple(new[node] for node in results))
    mend_operators(graph)
    return fx.GraphModule(torch.nn.Module(), graph)


def _add_input(trace: Trace, result: fx.Node) -> fx.Node:
    with trace.graph.inserting_after(trace.inputs[-1].node):
        node = trace.graph.placeholder(f"{result.name}_from_host")
    node.meta["facts"] = Facts(node, facts(result).spec)
    trace.inputs.append(Input(node, f"the number from {facts(result).where}", static=False))
    return node
