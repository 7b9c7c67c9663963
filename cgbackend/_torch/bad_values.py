"""Compiled code refuses the indices and divisors that eager code refuses, and with the same kind of error."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten, prims = torch.ops.aten, torch.ops.prims
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod, prims.div, prims.remainder, prims.fmod)


class CompiledIndexError(IndexError, RuntimeError):
    """Eager code raises an IndexError from most ops, and a RuntimeError from `gather` and `scatter`.

    A fused kernel does not say which op's check failed, so this is both.
    """


def raise_if_bad_index(error: RuntimeError) -> None:
    """For an error from compiled code, which has one type for all."""
    if type(error) is RuntimeError and "index out of bounds: " in str(error):
        raise CompiledIndexError(*error.args) from None


def refusing_negative_indices() -> contextlib.AbstractContextManager[Any]:
    """The caller holds the compile lock. A table that is passed to `compile_fx` would turn Inductor's caches off."""
    return mock.patch.object(importlib.import_module("torch._inductor.compile_fx"), "select_decomp_table", _table)


def _table() -> dict[Any, Callable[..., Any]]:
    """Inductor's table for its current options. It turns some ops into `x[index]`, which accepts a negative index."""
    from torch._inductor.decomposition import select_decomp_table

    table: dict[Any, Any] = dict(select_decomp_table())
    table[aten.embedding.default] = _embedding
    table[aten.gather.default] = _gather
    for op in (aten.index_select.default, aten.index_copy.default, aten.index_add.default):
        table[op] = functools.partial(_refusing_negatives, table[op])
    for op in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor):  # these do accept one, but call `index_copy`
        table[op] = functools.partial(_wrapping_negatives, table[op])
    return table


def _beyond_wrapping(index: Tensor) -> Tensor:
    """Negative entries become so low that they are out of range even when counted from the end."""
    return torch.where(index < 0, -torch.iinfo(index.dtype).max, index)


def _embedding(weight: Tensor, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return aten.index.Tensor(weight, [_beyond_wrapping(index)]).contiguous()


def _gather(x: Tensor, dim: int, index: Tensor, **kwargs: Any) -> Any:
    """Torch 2.11 counts a negative index from the end. The op is kept, so this is called a second time for it."""
    if hasattr(index, "is_beyond_wrapping"):
        return NotImplemented
    marked: Any = _beyond_wrapping(index)
    marked.is_beyond_wrapping = True
    return aten.gather.default(x, dim, marked, **kwargs)


def _refusing_negatives(op: Callable[..., Any], x: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(x, dim, _beyond_wrapping(index), *args, **kwargs)


def _wrapping_negatives(op: Callable[..., Any], x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    return op(x, dim, torch.where(index < 0, index + (x.size(dim) if x.ndim else 1), index), value)


def leave_divisions_to_aten(graph: fx.Graph) -> None:
    """On the CPU, Inductor's integer division by zero ends the process or gives a number. ATen's raises an error."""
    for node in graph.nodes:
        result = node.meta.get("val")
        if getattr(node.target, "overloadpacket", None) in _DIVISIONS and isinstance(result, Tensor):
            is_integer = not (result.is_floating_point() or result.is_complex())
            if is_integer and result.device.type == "cpu" and _may_be_zero(node.args[1]):
                node.meta["should_fallback"] = True


def _may_be_zero(divisor: Any) -> bool:
    value = divisor.meta["val"] if isinstance(divisor, fx.Node) else divisor
    return isinstance(value, Tensor) or not statically_known_true(value != 0)
