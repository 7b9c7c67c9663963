"""Find a piece's linear layers, also those that widen a quantised weight first, and give them to our kernels.

They are known by their ATen ops, so it does not matter which library wrote them, or how.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from cgbackend.kernels.checks import KERNEL_DTYPES
from cgbackend.kernels.linears import MOST_WEIGHTS, linears
from cgbackend.kernels.quantised import GROUP_STEP, quantised_linears
from cgbackend.passes.padding_rules import permutation
from cgbackend.passes.rewrites import spec_of
from cgbackend.passes.trace import facts, has_effect, is_view

_RESHAPES = {f"aten::{name}" for name in ("view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "detach", "slice")}
_TRANSPOSES = {"aten::t", "aten::transpose", "aten::permute"}
_PRODUCTS = ("aten::linear", "aten::matmul", "aten::mm", "aten::addmm")
_PACKED_PRODUCTS = ("aten::_weight_int4pack_mm_for_cpu", "aten::_weight_int8pack_mm")


class Linear(NamedTuple):
    """Each value is a node or None. A Piece has its number instead."""

    result: Any
    x: Any
    weight: Any
    bias: Any = None
    scales: Any = None
    zeros: Any = None
    is_quantised: bool = False

    @property
    def parameters(self) -> tuple[Any, ...]:
        return self.weight, self.bias, self.scales, self.zeros

    def map(self, function: Callable[[Any], Any]) -> "Linear":
        values: list[Any] = [None if value is None else function(value) for value in self[:-1]]
        return Linear._make([*values, self.is_quantised])


def find_linears(nodes: Sequence[fx.Node], device: torch.device) -> list[list[Linear]]:
    """In groups that can be computed together at the first: they have one input, and their weights exist by then."""
    inside = set(nodes)
    written = {facts(target).root for node in nodes for target in facts(node).writes}
    steady = {node for node in nodes if facts(node).root not in written}
    groups: list[list[Linear]] = []
    joinable: dict[tuple[Any, ...], list[Linear]] = {}
    for node in nodes:
        if roots := {facts(target).root for target in facts(node).writes}:
            joinable = {key: group for key, group in joinable.items() if facts(key[0]).root not in roots}
        elif layer := (device.type == "cpu" and _quantised(node, steady, written)) or _plain(node):
            key = _rows_of(layer.x), spec_of(layer.weight).dtype, layer.scales is None
            is_ready = not any(each in inside or facts(each).root in written for each in filter(None, layer.parameters))
            if key not in joinable or len(joinable[key]) == MOST_WEIGHTS or not is_ready:
                groups.append([])
                joinable[key] = groups[-1]
            joinable[key].append(layer)
    # On a GPU the gain is the saved launches, so a single linear stays with cuBLAS.
    return [group for group in groups if device.type == "cpu" or len(group) > 1]


def widening_nodes(nodes: Sequence[fx.Node], groups: Sequence[Sequence[Linear]]) -> list[fx.Node]:
    """Those that lie between the quantised layers' parameters and their products, in order."""
    layers = [layer for group in groups for layer in group if layer.is_quantised]
    kept = {value for layer in layers for value in (layer.x, *layer.parameters)}
    found = {arg for layer in layers for arg in layer.result.all_input_nodes} - kept
    for node in reversed(nodes):
        if node in found:
            found.update(set(node.all_input_nodes) - kept)
    return [node for node in nodes if node in found and not has_effect(node)]


def call_kernel(tracer: Any, layers: Sequence[Linear]) -> Any:
    """A proxy for the list of their results, each [rows, outputs]."""
    x: Any = fx.Proxy(layers[0].x, tracer)
    weights, biases, scales, zeros = map(list, zip(*(layer.parameters for layer in layers), strict=True))
    args = x.reshape(-1, x.size(-1)).contiguous().node, weights, biases
    kernel, more = (quantised_linears, (scales, zeros)) if layers[0].is_quantised else (linears, ())
    return fx.Proxy(tracer.graph.call_function(kernel, (*args, *more)), tracer)


def _plain(node: Any) -> Linear | None:
    if node.target is not F.linear or node.kwargs or facts(node).scope:
        return None
    layer = Linear(node, *node.args)
    return layer if spec_of(layer.weight).dtype == spec_of(layer.x).dtype and _suits(layer) else None


def _suits(layer: Linear) -> bool:
    x, weight = spec_of(layer.x), spec_of(layer.weight)
    bias = layer.bias and spec_of(layer.bias)
    return (
        len(weight.shape) == 2
        and all(isinstance(size, int) and size > 1 for size in weight.shape)
        and weight.strides[1] == 1
        and x.dtype in KERNEL_DTYPES
        and (bias is None or (bias.dtype, bias.shape) == (x.dtype, weight.shape[:1]))
    )


def _rows_of(x: Any) -> fx.Node:
    """The tensor whose rows these are."""
    while _is_reshape(x) and spec_of(x.args[0]).shape[-1:] == spec_of(x).shape[-1:]:
        x = x.args[0]
    return x


def _only_op(node: fx.Node) -> str | None:
    probe = facts(node).probe
    return probe.calls[0].name if probe and len(probe.calls) == 1 and not facts(node).scope else None


def _is_reshape(node: Any) -> bool:
    """It has all the elements of its first argument, in their order."""
    probe, source = facts(node).probe, node.args[0] if node.args else None
    if not (probe and is_view(node) and probe.names <= _RESHAPES and isinstance(source, fx.Node)):
        return False
    before, after = spec_of(source), spec_of(node)
    return before.dtype == after.dtype and math.prod(before.shape) == math.prod(after.shape)


def _quantised(node: Any, steady: set[fx.Node], written: set[fx.Node]) -> Linear | None:
    op, args = _only_op(node), node.args
    if node.kwargs or op not in (*_PRODUCTS, *_PACKED_PRODUCTS):
        return None
    if op in _PACKED_PRODUCTS:
        layer = Linear(node, args[0], args[1], scales=args[-1], is_quantised=True)
        return layer if _suits(layer) else None
    if op == "aten::addmm":
        args = *args[1:], args[0]
    if not all(isinstance(arg, fx.Node) for arg in args[:2]) or len(args) > 3:
        return None
    found = _widened(args[1], spec_of(args[0]).dtype, steady)
    if found is None or found.is_transposed == (op == "aten::linear") or (found.zeros and not found.scales):
        return None
    layer = Linear(node, args[0], found.values, args[2] if len(args) > 2 else None, found.scales, found.zeros, True)
    is_whole = found.has_shape_of_values(args[1]) and spec_of(args[1]).dtype == spec_of(args[0]).dtype
    is_changed = any(facts(each).root in written for each in (found.values, found.scales, found.zeros) if each)
    return layer if is_whole and not is_changed and _suits(layer) else None


class _Widened(NamedTuple):
    """`(values - zeros) * scales`, for int8 values [outputs, width]."""

    values: fx.Node
    is_transposed: bool = False
    scales: fx.Node | None = None
    zeros: fx.Node | None = None
    groups: int = 0

    def has_shape_of_values(self, node: fx.Node) -> bool:
        return spec_of(node).shape == spec_of(self.values).shape[:: -1 if self.is_transposed else 1]

    def groups_of(self, weight: fx.Node, factor: fx.Node) -> int:
        """For how many groups of each output `factor` has a number, if the kernel can take that. Otherwise 0."""
        (outputs, width), shape, found = spec_of(self.values).shape, spec_of(weight).shape, spec_of(factor).shape
        if self.is_transposed:
            groups = int(found in ((outputs,), (1, outputs)))
        else:
            groups = width // shape[-1] if shape[0] == outputs and found == (*shape[:-1], 1) else 0
        is_fit = groups == 1 or shape[-1] % GROUP_STEP == 0
        return groups if is_fit and self.groups in (0, groups) else 0


def _widened(node: Any, dtype: torch.dtype, steady: set[fx.Node]) -> _Widened | None:
    """`steady` has the piece's nodes that nothing writes to. The kernel rounds nothing, so no type may be below x's."""
    spec, op = spec_of(node), _only_op(node)
    if spec.dtype not in (torch.int8, dtype, torch.float32) or not all(isinstance(size, int) for size in spec.shape):
        return None
    if node in steady and node.args and isinstance(node.args[0], fx.Node):
        if op in ("aten::mul", "aten::sub") and spec.dtype != torch.int8:
            return _scaled(node, dtype, steady)
        if found := _widened(node.args[0], dtype, steady):
            if _is_reshape(node):
                return found if not found.is_transposed or found.has_shape_of_values(node) else None
            if op == "aten::_to_copy" and spec.dtype != torch.int8:
                return found
            if op in _TRANSPOSES and found.has_shape_of_values(node.args[0]):
                ((_, order),) = permutation(facts(node).probe.calls[0])  # type: ignore[union-attr]
                return found._replace(is_transposed=found.is_transposed != (order[0] == 1))
    return _Widened(node) if spec.dtype == torch.int8 and len(spec.shape) == 2 else None


def _scaled(node: Any, dtype: torch.dtype, steady: set[fx.Node]) -> _Widened | None:
    if node.kwargs or len(node.args) != 2 or not isinstance(node.args[1], fx.Node):
        return None
    is_scale = _only_op(node) == "aten::mul"
    for weight, factor in (node.args, node.args[::-1])[: 1 + is_scale]:
        found = _widened(weight, dtype, steady)
        if found is None or found.scales or (found.zeros and not is_scale):
            continue
        if (groups := found.groups_of(weight, factor)) and spec_of(factor).dtype in (*KERNEL_DTYPES, torch.int8):
            found, stored = found._replace(groups=groups), _stored(factor, steady)
            return found._replace(scales=stored) if is_scale else found._replace(zeros=stored)
    return None


def _stored(node: Any, steady: set[fx.Node]) -> fx.Node:
    """The same numbers, before they were reshaped or widened."""
    while node in steady and (_is_reshape(node) or _is_exact_cast(node)):
        node = node.args[0]
    return node


def _is_exact_cast(node: Any) -> bool:
    if _only_op(node) != "aten::_to_copy":
        return False
    before, after = spec_of(node.args[0]).dtype, spec_of(node).dtype
    return (before == torch.int8 and after in KERNEL_DTYPES) or (before in KERNEL_DTYPES and after == torch.float32)
