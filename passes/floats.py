"""Make ops take the Python floats that Dynamo left symbolic as tensors, which a replay reads anew.

Such a float comes in as a 0-d tensor and is read with `item()`, so neither it nor its users could be captured. One that
has had a single value, as each norm's epsilon under `dynamic=True`, becomes a constant. Any other, and each number that
follows from it, is put in a 0-d tensor where it meets a tensor. `host_numbers.py` then moves all before that point out
of the step.
"""

import operator
from typing import Any

import torch
from torch import fx

from cgbackend import _torch
from cgbackend.passes.operators import mend_operators
from cgbackend.passes.probe import call_target

_SEEN: dict[tuple[Any, str], float] = {}
_KINDS = {torch.SymFloat: (torch.float64, 1.0), torch.SymInt: (torch.int64, 1), torch.SymBool: (torch.bool, True)}
"""For each kind of symbolic number: the dtype that holds it, and a plain number that is promoted as it is."""
_NUMBER_MODULES = ("_operator", "builtins", "math", "torch")
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod, operator.itruediv, operator.ifloordiv, operator.imod)
_CATCHERS = {"ZeroDivisionError", "ArithmeticError", "Exception"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "multiply", "divide", "pow"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_IN_PLACE = {f"i{name}": name for name in ("add", "sub", "mul", "truediv")}
_IN_PLACE |= {f"{name}_": name for name in ("add", "sub", "mul", "div")}


def replace_floats(gm: fx.GraphModule) -> None:
    """In place. The graph still gives the same results."""
    items = gm.graph.find_nodes(op="call_method", target="item")
    floats = [node for node in items if isinstance(_torch.example(node), torch.SymFloat)]
    floats = [node for node in floats if _torch.wraps_scalar(node.all_input_nodes[0])]
    if not floats:
        return
    constants: dict[fx.Node, Any] = {node: _torch.hint(_torch.example(node)) for node in floats if _make_constant(node)}
    changing = set(floats).difference(constants)
    for node in list(gm.graph.nodes):
        sources, value = node.all_input_nodes, _torch.example(node)
        if changing.isdisjoint(sources) and constants.keys().isdisjoint(sources):
            continue
        node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: constants.get(arg, arg))
        is_arithmetic = _is_pure(node) and all(is_number(_torch.example(each)) for each in (node, *sources))
        if is_arithmetic and type(value) not in _KINDS:  # Dynamo has a guard on what decides it, as for `math.exp`
            constants[node] = value
        elif is_arithmetic and not node.all_input_nodes:
            constants[node] = call_target(node, node.args, node.kwargs)
        elif is_arithmetic and not changing.isdisjoint(sources):
            changing.add(node)
            _guard_caught_division(node)
        elif not changing.isdisjoint(sources):
            with gm.graph.inserting_before(node):
                _use_tensor(node, changing)
    for node in [*constants, *changing.intersection(floats)]:
        if not node.users:
            gm.graph.erase_node(node)
    mend_operators(gm.graph)
    gm.recompile()


def is_number(value: Any) -> bool:
    return type(value) in (*_KINDS, float, int, bool)


def _is_pure(node: fx.Node) -> bool:
    """One of Python's functions on numbers or torch's symbolic form of it, and not an op of the user's."""
    return node.op == "call_method" or getattr(node.target, "__module__", None) in _NUMBER_MODULES


def _make_constant(item: fx.Node) -> bool:
    """Whether the float has had only this value. If so, Dynamo gets a guard on it."""
    frame, value = _torch.frame_being_compiled(), _torch.example(item)
    hint = _torch.hint(value)
    if frame is None or hint is None:
        return False
    first = _SEEN.setdefault((frame, _torch.source_name(item.all_input_nodes[0])), hint)
    if hint != first and _torch.sympy_expr(value).free_symbols:
        return False
    float(value)
    return True


def _guard_caught_division(node: fx.Node) -> None:
    """A graph has no `except`. So where the model may catch a division by zero, that call must be traced anew."""
    divisor = node.args[-1] if node.target in _DIVISIONS else None
    if isinstance(divisor, fx.Node) and not _CATCHERS.isdisjoint(_torch.names_in_traced_code()):
        bool(_torch.example(divisor) != 0)


def _use_tensor(node: fx.Node, changing: set[fx.Node]) -> None:
    """For an op of a tensor and a number: in the precision in which eager would take the number."""
    written = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")
    name, result = _IN_PLACE.get(written, written), _torch.example(node)
    operands = [arg for arg in node.args if isinstance(arg, fx.Node)]
    is_torch_s = node.op == "call_method" or node.target in (
        getattr(torch, written, None),
        getattr(operator, written, None),
    )
    if not is_torch_s or name not in _ARITHMETIC | _COMPARISONS or node.kwargs:
        return
    if len(node.args) != 2 or len(operands) != 2:
        return
    number, other = operands if operands[0] in changing else reversed(operands)
    if not (_torch.is_fake(result) and _torch.is_fake(_torch.example(other))):
        return
    is_whole = not (result.dtype.is_floating_point or result.dtype.is_complex)
    if is_whole and name == "pow":  # eager refuses a negative exponent only if it is a Python number
        return
    holder, sample = _KINDS[type(_torch.example(number))]
    if is_whole or (name in ("add", "sub") and result.device.type == "cpu"):
        dtype = torch.result_type(_torch.example(other), sample)
    else:
        dtype = torch.promote_types(result.dtype, torch.float32)

    def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """A node with its example value. A target that is text names a method."""
        new = node.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )
        with _torch.running_again(result.fake_mode):
            value = call_target(new, fx.node.map_arg(args, _torch.example), kwargs)
        new.meta.update(example_value=value, stack_trace=node.meta.get("stack_trace"))
        return new

    if number.target == "item":
        scalar = number.all_input_nodes[0]
    else:
        scalar = add(torch.scalar_tensor, number, dtype=holder, device="cpu")
    function = getattr(torch, name, None) or getattr(operator, name)
    new = add(function, *(add("to", other if operand is other else scalar, dtype) for operand in operands))
    in_place = name != written and node.args[0] is other
    node.replace_all_uses_with(add("copy_", other, new) if in_place else add("to", new, result.dtype))
    node.graph.erase_node(node)
