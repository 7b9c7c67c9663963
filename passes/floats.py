"""Turn Python floats that Dynamo left symbolic back into constants, unless they keep changing.

A symbolic float is read with `item()`, so neither it nor its users can be captured. `dynamic=True` makes every float
symbolic, such as each norm's epsilon.
"""

from typing import Any

import torch
from torch import fx

from cgbackend import _torch

_SEEN: dict[tuple[Any, str], float] = {}


def specialize_floats(gm: fx.GraphModule) -> dict[fx.Node, Any]:
    """The values of the nodes that have become constants. Dynamo gets a guard on each float."""
    frame, values = _torch.frame_being_compiled(), {}
    for node in gm.graph.find_nodes(op="call_method", target="item"):
        source, value = node.all_input_nodes[0], _torch.example(node)
        if frame is not None and isinstance(value, torch.SymFloat) and _torch.wraps_scalar(source):
            hint, symbol = _torch.hint(value), _torch.sympy_expr(value)
            if hint is not None and _SEEN.setdefault((frame, _torch.source_name(source)), hint) == hint:
                values[symbol] = float(value)
    constants = {}
    for node in gm.graph.nodes if values else ():
        value = _torch.example(node)
        if isinstance(value, torch.SymFloat) and _torch.sympy_expr(value).free_symbols <= values.keys():
            constants[node] = _torch.hint(value)
    return constants
