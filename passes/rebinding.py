"""`tensor.data = other` gives a tensor other memory. That is work on the host, which no graph records."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from cgbackend import _torch


def idle_rebindings(graph: fx.Graph, example_inputs: Sequence[Any]) -> dict[fx.Node, tuple[int, int]]:
    """Those that give an input the memory which it has already, as bitsandbytes does, with both inputs' positions.

    Nothing else in the graph uses such an input, so the assignment can be made apart from the graph.
    """
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    idle = {}
    for node in filter(_torch.is_rebinding, graph.nodes):
        if len(node.args) == 2 and not node.kwargs and all(arg in positions for arg in node.args):
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            is_unused = len(target.users) == 1 and all(map(_torch.is_part_of_rebinding, node.users))
            pair = positions[target], positions[source]
            are_plain = all(_torch.is_plain(_torch.example(each)) for each in (target, source))
            first, second = (example_inputs[index] for index in pair)
            if is_unused and are_plain and first.device == second.device and first.is_set_to(second):
                idle[node] = pair
    return idle
